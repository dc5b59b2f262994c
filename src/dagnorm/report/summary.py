"""A fit for a reader who has never heard of λ: in a terminal, in a notebook, or as a page."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from dagnorm._common.document import Block, Document, Folded, Items, Paragraph, Table, format_count
from dagnorm._common.errors import DagnormError
from dagnorm._common.wording import argument, format_number, percent, quote_text
from dagnorm.bounds.rounding import text_above
from dagnorm.certificates.display import describe
from dagnorm.io.disk import PathLike
from dagnorm.tabular.estimators.base import PathNormEstimator
from dagnorm.tabular.estimators.evaluation import Evaluation
from dagnorm.tabular.estimators.scope import is_time
from dagnorm.tabular.losses import TwoClasses
from dagnorm.tabular.training.monotone import read_constraints

_MOST_COLUMNS = 8
_MINORITY, _FEWEST_ROWS_FOR_TENTHS = 0.25, 100
_WORKINGS = "The bounds and the network"
_EFFECTS = (
    "Each chart shows how far a column moves the prediction away from that for an average row. "
    "Lines and bars are means. This is what the model does, which need not be cause and effect."
)
_PREDICTORS = {"network": "this model", "linear": "a linear model", "constant": "a constant"}


def evaluate(
    estimator: PathNormEstimator,
    X: Any,
    y: Any,
    sample_weight: Any = None,
    groups: Any = None,
    *,
    order: Any = None,
) -> FitReport:
    """Fit an estimator in place, as ``dagnorm fit`` does, and report how good it is.

    It is scored on its ``holdout`` beside a linear model and a constant, or on the training rows
    if it has none. The other arguments are those of ``fit``.
    """
    if not isinstance(estimator, PathNormEstimator):
        raise DagnormError(
            f"evaluate takes a PathNormRegressor or PathNormClassifier, not a "
            f"{type(estimator).__name__}. For any other model, use dn.certify."
        )
    return FitReport.fit(estimator, X, y, sample_weight, groups, order)


class FitReport(Evaluation):
    """What `evaluate` found. It prints, shows in a notebook, and has ``scores`` and ``to_json``."""

    def save(self, path: PathLike) -> None:
        """Write one HTML page with pictures, which works offline."""
        from dagnorm.report.page import write_page

        write_page(self.document(), path)

    def __repr__(self) -> str:
        return str(self.document())

    def _repr_html_(self) -> str:
        return self.document()._repr_html_()

    def document(self, source: str = "", notices: Sequence[str] = ()) -> Document:
        """Tell the story top down. Only the page has pictures, and notices: these and the fit's."""
        certificate = describe(self.estimator.certificate_)
        remarks = [block for block in certificate.blocks if isinstance(block, Items)]
        if not self.estimator.certificate_.guaranteed:  # so there is nothing to set conditions on
            remarks = [block for block in remarks if block.title != "Conditions"]
        proof = [block for block in certificate.unfolded().blocks if block not in remarks]
        workings = [Paragraph("", f"{certificate.title}."), *proof, *self._workings()]

        def page() -> list[Block]:
            from dagnorm.report import fit_pictures  # loads Matplotlib

            effects = fit_pictures.of_effects(self)
            return [
                self._accuracy(),
                *fit_pictures.of_accuracy(self),
                self._columns(),
                *[Paragraph("What each column does", _EFFECTS)] * bool(effects),
                *effects,
                Items("How the table was read", list(dict.fromkeys([*notices, *self.notices]))),
                *remarks,
                Folded(_WORKINGS, [*workings, *fit_pictures.of_workings(self)]),
            ]

        verdict = [self.outlier, self._in_short(), self._measured(), certificate.verdict]
        verdict += [self._monotone(), *self._next_steps()]
        return Document(
            f"Model of {self._target}{f' from {source}' * bool(source)}",
            "\n".join(filter(None, verdict)),
            [self._accuracy(), self._columns(), *remarks, Folded(_WORKINGS, workings)],
            page=page,
        )

    @property
    def _target(self) -> str:
        return self.estimator.target_name_ or "the label"

    @property
    def _rows(self) -> str:
        if self.holdout_rows:
            return f"{format_count(self.holdout_rows, 'row')} that it was not trained on"
        return f"the {format_count(self.training_rows, 'row')} that it was trained on"

    def _monotone(self) -> str:
        """State the constraints that were asked for, as the sweep of the weights proves them."""
        names = [*self.estimator.column_kinds_]
        asked = read_constraints(self.estimator.monotonic_cst, names)
        proved = self.network["monotone"]
        claims = [
            f"never {'falls' if sign > 0 else 'rises'} as {name} rises"
            for name, sign in zip(names, asked, strict=True)
            if sign and proved.get(name) == sign
        ]
        classes = self.task.class_texts
        subject = f"the probability of {quote_text(classes[-1])}" if classes else "the prediction"
        return f"Proved from the weights, for every row: {subject} {'; '.join(claims)}." * bool(
            claims
        )

    def _in_short(self) -> str:
        """Say whether the model is of use, for a reader who stops after one line."""
        if not self.holdout_rows:
            return ""
        if self.lead_over("constant") <= 0:
            return "In short: the model is not shown to predict better than a constant guess."
        linear = {
            1: "and better than a linear model",
            0: "and about as well as a linear model",
        }.get(self.lead_over("linear"), "but worse than a linear model")
        verdict = f"In short: the model predicts clearly better than a constant guess, {linear}."
        return f"{verdict} {self._top_tenth()}".strip()

    def _top_tenth(self) -> str:
        """Say how much of a rare class, a count or a cost the highest predictions point to."""
        predictions, y = self.predictions["network"], self.y
        if isinstance(self.task, TwoClasses) and self.task.shares[self.task.rarer] < _MINORITY:
            rarer = self.task.rarer
            predictions, y, what = (
                predictions[:, rarer],
                y == rarer,
                f"the {self.task.class_texts[rarer]!r} rows",
            )
        elif self.task.takes_exposure:
            predictions, what = predictions[:, 0], f"the total of {self._target}"
        else:
            return ""
        if len(y) < _FEWEST_ROWS_FOR_TENTHS or not y.any():
            return ""
        top = np.argsort(-predictions, kind="stable")[: round(len(y) / 10)]
        share = y[top].sum() / y.sum()
        return f"The tenth of the rows that it ranks highest holds {share:.0%} of {what}."

    def _measured(self) -> str:
        scores = [vars(score) for score in self.scores.values()]
        return f"On {self._rows}, {self.task.headline(self._target, *scores)}"

    def _next_steps(self) -> Iterator[str]:
        fitted = self.estimator._fitted
        times = [column.name for column in fitted.model.encoding.columns if is_time(column)]
        if fitted.ordered and self.holdout_rows:
            rows = format_count(self.training_rows + self.holdout_rows, "row")
            yield f"Those were the latest rows. The model was then fitted again, on all {rows}."
        elif times and not fitted.ordered:
            yield (
                "This says nothing about later dates, which get unbounded intervals. To see how "
                f"well the model predicts ahead, fit with {argument('order')} set to {times[0]!r}."
            )
        yield self.advice

    def _accuracy(self) -> Table:
        scores = [vars(score) for score in self.scores.values()]
        metrics = {
            key: metric
            for key, metric in self.task.metrics.items()
            if any(score[key] is not None for score in scores)
        }
        rows = [
            (name, *("-" if it[key] is None else m.write(it[key]) for key, m in metrics.items()))
            for name, it in zip(_PREDICTORS.values(), scores, strict=True)
        ]
        header = "", *(metric.title for metric in metrics.values())
        caption = " ".join(filter(None, (metric.meaning for metric in metrics.values())))
        return Table(f"Accuracy on {self._rows}", rows, header, caption=caption)

    def _columns(self) -> Table | Paragraph:
        title, used = "The columns that matter", [it for it in self.features if it["importance"]]
        if not used:
            return Paragraph(title, "None. The model predicts the same for every row.")
        shares = {it["name"]: it["importance"] for it in used[:_MOST_COLUMNS]}
        rows = [*shares.items()]
        if rest := used[_MOST_COLUMNS:]:
            rows.append(
                (format_count(len(rest), "other column"), sum(it["importance"] for it in rest))
            )
        return Table(
            title,
            [(name, percent(share)) for name, share in rows],
            ("column", "share of the effect"),
            bars=[share for _, share in rows],
            caption=f"The model reads {len(used):,} of {format_count(len(self.features), 'column')}.",
        )

    def _workings(self) -> Iterator[Block]:
        size = self.network
        code = "" if size["bits"] is None else f", in a code of {size['bits']:,} bits"
        facts = [
            ("trained on", f"{self.training_rows:,} rows, at λ = {format_number(size['lam'])}"),
            ("architecture", size["architecture"]),
            ("ReLUs", f"{size['relus']:,}"),
            ("non-zero weights", f"{size['weights']:,}{code}"),
            (f"weighted path norm (base {size['base']:g})", f"{size['weighted_path_norm']:.4g}"),
        ]
        yield Table("The network", facts)
        top = [it for it in self.features[:_MOST_COLUMNS] if it["importance"]]
        rows = [(it["name"], percent(it["path_share"]), _slope(it)) for it in top]
        moved = self.task.lipschitz_of
        yield Table("Its paths", rows, ("column", "share of the mass", f"moves {moved} by at most"))


def _slope(feature: dict[str, Any]) -> str:
    if feature["lipschitz_bound"] is None:
        return "-"
    step = {"numeric": "per unit", "date": "between dates"}.get(
        feature["type"], "between categories"
    )
    return f"{format_number(float(text_above(feature['lipschitz_bound'], 3)))} {step}"
