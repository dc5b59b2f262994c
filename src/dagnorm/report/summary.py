"""A fit for a reader who has never heard of λ: in a terminal, in a notebook, or as a page."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import pandas as pd

from dagnorm._common.document import Block, Document, Folded, Items, Paragraph, Table, format_count
from dagnorm._common.wording import argument, format_number, percent, quote_text
from dagnorm.bounds.rounding import text_above
from dagnorm.certificates.display import describe
from dagnorm.io.disk import PathLike
from dagnorm.report.fit_results import ColumnFacts, FitResults
from dagnorm.report.loss_wording import WORDING, Metric
from dagnorm.report.verdict import in_short

_MOST_COLUMNS = 8
_PREDICTORS = {"network": "this model", "linear": "a linear model", "constant": "a constant"}
_WEIGHTED_LOSS = Metric(
    "weighted loss",
    "{:.1%}".format,
    "The verdict goes by the weighted loss, which weighs the rows as training did.",
)
_STEPS = {"numeric": "per unit", "date": "between dates", "categorical": "between categories"}


class FitReport(FitResults):
    """What `evaluate` found. It prints, and shows in a notebook.

    Attributes:
        scores: Those of the ``"network"``, the ``"linear"`` model and the ``"constant"``. For
            numbers each has ``mae``, ``rmse`` and ``r2``. A log link adds ``deviance`` and
            ``predicted_over_actual``, and a quantile ``pinball_loss`` and ``share_below``. For
            classes each has ``accuracy`` and ``log_loss``, and for two of them also ``auc``,
            ``recall`` and ``precision``.
    """

    def save(self, path: PathLike) -> None:
        """Write one HTML page with pictures, which works offline."""
        from dagnorm.report.page import write_page

        write_page(self.document(), path)

    def __repr__(self) -> str:
        return str(self.document())

    def _repr_html_(self) -> str:
        return self.document()._repr_html_()

    def document(self, source: str = "", notices: Sequence[str] = ()) -> Document:
        """Give the verdict first and the details last.

        Only the HTML page has the pictures, and the ``notices`` together with the fit's own.
        """
        certificate = describe(self.estimator.certificate_)
        remarks = [block for block in certificate.blocks if isinstance(block, Items)]
        if not self.estimator.certificate_.guaranteed:  # so there is nothing to set conditions on
            remarks = [block for block in remarks if block.title != "Conditions"]
        claim = certificate.verdict
        if self._is_certificate_beside_the_point:
            claim, remarks = "", []
        proof = [block for block in certificate.unfolded().blocks if block not in remarks]
        proof = [Paragraph("", f"{certificate.title}."), *proof]
        if self.ordered:  # every bound supposes independent rows, and the notes are about those
            remarks = []
            folded, workings = "How the network was fitted", [*self._workings()]
        else:
            folded, workings = "The bounds and the network", [*proof, *self._workings()]

        def page() -> list[Block]:
            from dagnorm.report import fit_pictures  # loads Matplotlib

            return [
                self._accuracy(),
                *fit_pictures.of_accuracy(self),
                self._columns(),
                *fit_pictures.of_effects(self),
                Items("How the table was read", list(dict.fromkeys([*notices, *self.notices]))),
                *remarks,
                Folded(folded, [*workings, *fit_pictures.of_workings(self)]),
            ]

        verdict = [
            self.outlier,
            in_short(self),
            f"On {self._rows}, {WORDING[self.loss].headline(self)}",
            claim,
            self._monotone(),
            *self._next_steps(),
        ]
        title = f"Model of {self.target_name}"
        return Document(
            f"{title} from {source}" if source else title,
            "\n".join(filter(None, verdict)),
            [self._accuracy(), self._columns(), *remarks, Folded(folded, workings)],
            page=page,
        )

    @property
    def _is_certificate_beside_the_point(self) -> bool:
        """Whether it bounds only 9 in 10 errors, which a prediction of 0 would keep small too."""
        certificate = self.estimator.certificate_
        return self.has_rare_events and certificate.guaranteed and certificate.y_range is None

    @property
    def _rows(self) -> str:
        if self.holdout_rows:
            return f"{format_count(self.holdout_rows, 'row')} that it was not trained on"
        return f"the {format_count(self.training_rows, 'row')} that it was trained on"

    def _monotone(self) -> str:
        """State the constraints that were asked for, where the weights prove them."""
        proved = self.network["monotone"]
        claims = [
            f"never {'falls' if sign > 0 else 'rises'} as {name} rises"
            for name, sign in self.constraints.items()
            if sign and proved.get(name) == sign
        ]
        if not claims:
            return ""
        subject = "the prediction"
        if self.classes:
            subject = f"the probability of {quote_text(self.classes[-1])}"
        return f"Proved from the weights, for every row: {subject} {'; '.join(claims)}."

    def _horizon(self) -> str:
        """Say how far past the last date the hold-out has tested the model."""
        if self.timeline is None or self.timeline.times.dtype.kind != "M":
            return ""
        times = pd.Series(self.timeline.times)
        end = times.max() + (times.max() - times[~self.timeline.held].max())
        return f"Use it for dates up to {end.date()}, which is as far ahead as it was tested."

    def _next_steps(self) -> Iterator[str]:
        times = self.time_columns
        if self.ordered and self.holdout_rows:
            rows = format_count(self.training_rows + self.holdout_rows, "row")
            yield f"Those were the latest rows. The model was then fitted again, on all {rows}."
            yield self._horizon()
        elif times and not self.ordered:
            yield (
                "This says nothing about later dates, which get unbounded intervals. To see how "
                f"well the model predicts ahead, fit with {argument('order')} set to {times[0]!r}."
            )
        yield self.advice

    def _accuracy(self) -> Table:
        scores = {name: vars(self.scores[name]) for name in _PREDICTORS}
        metrics = {
            key: metric
            for key, metric in WORDING[self.loss].metrics.items()
            if any(own[key] is not None for own in scores.values())
        }
        if self.has_weighted_loss:
            metrics["weighted_loss"] = _WEIGHTED_LOSS
            scores = {
                name: own
                | {"weighted_loss": self.losses[name].sum() / self.losses["constant"].sum()}
                for name, own in scores.items()
            }
        rows = []
        for name, own in scores.items():
            cells = [
                "-" if own[key] is None else metric.write(own[key])
                for key, metric in metrics.items()
            ]
            rows.append((_PREDICTORS[name], *cells))
        header = "", *(metric.title for metric in metrics.values())
        caption = " ".join(filter(None, (metric.meaning for metric in metrics.values())))
        return Table(f"Accuracy on {self._rows}", rows, header, caption=caption)

    def _columns(self) -> Table | Paragraph:
        title = "The columns that matter"
        used = [column for column in self.features if column["importance"]]
        if not used:
            same = "the same" if self.exposure_name is None else "the same rate"
            return Paragraph(title, f"None. The model predicts {same} for every row.")
        all_columns = format_count(len(self.features), "column")
        if self.exposure_name is not None:
            all_columns = (
                f"{format_count(len(self.features) - 1, 'column')}, and multiplies the rate by "
                f"{quote_text(self.exposure_name)}"
            )
        rows = [(column["name"], column["importance"]) for column in used[:_MOST_COLUMNS]]
        if rest := used[_MOST_COLUMNS:]:
            rows.append(
                (format_count(len(rest), "other column"), sum(it["importance"] for it in rest))
            )
        return Table(
            title,
            [(name, percent(share)) for name, share in rows],
            ("column", "share of the effect"),
            bars=[share for _, share in rows],
            caption=f"The model reads {len(used):,} of {all_columns}.",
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
        moved = WORDING[self.loss].lipschitz_of
        yield Table("Its paths", rows, ("column", "share of the mass", f"moves {moved} by at most"))


def _slope(feature: ColumnFacts) -> str:
    if feature["lipschitz_bound"] is None:
        return "-"
    step = _STEPS[feature["type"]]
    return f"{format_number(float(text_above(feature['lipschitz_bound'], 3)))} {step}"
