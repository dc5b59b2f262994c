"""A fit for a reader who has never heard of λ: in a terminal, in a notebook, or as a page."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from dagnorm.bounds.rounding import text_above
from dagnorm.certificates.display import describe
from dagnorm.document import Block, Document, Folded, Items, Paragraph, Table, counted
from dagnorm.errors import DagnormError
from dagnorm.estimators.base import PathNormEstimator
from dagnorm.estimators.evaluation import Evaluation
from dagnorm.files.disk import PathLike
from dagnorm.wording import percent, plain

_MOST_COLUMNS = 8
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
    estimator.fit(X, y, sample_weight, groups, order=order)
    return FitReport.of(estimator, X, y, sample_weight)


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
        """Tell the story top down. Only the page has pictures, and repeats the ``notices``."""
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
                Items("How the table was read", list(dict.fromkeys(notices))),
                *remarks,
                Folded(_WORKINGS, [*workings, *fit_pictures.of_workings(self)]),
            ]

        return Document(
            f"Model of {self._target}{f' from {source}' * bool(source)}",
            f"{self._measured()}\n{certificate.verdict}",
            [self._accuracy(), self._columns(), *remarks, Folded(_WORKINGS, workings)],
            page=page,
        )

    @property
    def _target(self) -> str:
        return self.estimator.target_name_ or "the label"

    @property
    def _rows(self) -> str:
        if self.holdout_rows:
            return f"{counted(self.holdout_rows, 'row')} that it was not trained on"
        return f"the {counted(self.training_rows, 'row')} that it was trained on"

    def _measured(self) -> str:
        ours, linear, constant = self.scores.values()
        if self.classes:
            common = self.classes[self.predictions["constant"][0].argmax()]
            right = percent(ours.accuracy), percent(linear.accuracy), percent(constant.accuracy)
            return (
                f"On {self._rows}, the model gets {self._target} right {right[0]} of the time. "
                f"A linear model scores {right[1]}, and always answering {common!r} scores "
                f"{right[2]}."
            )
        return (
            f"On {self._rows}, the model's predictions of {self._target} are off by "
            f"{plain(ours.mae)} on average. A linear model is off by {plain(linear.mae)}, and "
            f"always guessing the mean by {plain(constant.mae)}."
        )

    def _accuracy(self) -> Table:
        if self.classes:
            header = ["right", "log loss", *["AUC"] * (self.scores["network"].auc is not None)]
            cells = [
                (percent(it.accuracy), f"{it.log_loss:.3f}", _decimals(it.auc))[: len(header)]
                for it in self.scores.values()
            ]
            caption = "A lower log loss means better probabilities." + (
                " AUC is 1 if every row is ranked right, and 0.5 by chance." * ("AUC" in header)
            )
        else:
            header = ["mean absolute error", "RMSE", "R²"]
            cells = [
                (plain(it.mae), plain(it.rmse), _decimals(it.r2)) for it in self.scores.values()
            ]
            caption = "RMSE stresses large errors. R² is 1 if perfect, and about 0 for a constant."
        rows = [(name, *row) for name, row in zip(_PREDICTORS.values(), cells, strict=True)]
        return Table(f"Accuracy on {self._rows}", rows, ("", *header), caption=caption)

    def _columns(self) -> Table | Paragraph:
        title, used = "The columns that matter", [it for it in self.features if it["importance"]]
        if not used:
            return Paragraph(title, "None. The model predicts the same for every row.")
        shares = {it["name"]: it["importance"] for it in used[:_MOST_COLUMNS]}
        rows = [*shares.items()]
        if rest := used[_MOST_COLUMNS:]:
            rows.append((counted(len(rest), "other column"), sum(it["importance"] for it in rest)))
        return Table(
            title,
            [(name, percent(share)) for name, share in rows],
            ("column", "share of the effect"),
            bars=[share for _, share in rows],
            caption=f"The model reads {len(used):,} of {counted(len(self.features), 'column')}.",
        )

    def _workings(self) -> Iterator[Block]:
        size = self.network
        code = "" if size["bits"] is None else f", in a code of {size['bits']:,} bits"
        facts = [
            ("trained on", f"{self.training_rows:,} rows, at λ = {plain(size['lam'])}"),
            ("architecture", size["architecture"]),
            ("ReLUs", f"{size['relus']:,}"),
            ("non-zero weights", f"{size['weights']:,}{code}"),
            (f"weighted path norm (base {size['base']:g})", f"{size['weighted_path_norm']:.4g}"),
        ]
        yield Table("The network", facts)
        top = [it for it in self.features[:_MOST_COLUMNS] if it["importance"]]
        rows = [(it["name"], percent(it["path_share"]), _slope(it)) for it in top]
        moved = "a probability" if self.classes else "the prediction"
        yield Table("Its paths", rows, ("column", "share of the mass", f"moves {moved} by at most"))


def _decimals(value: float | None) -> str:
    return "-" if value is None else f"{round(value, 3) + 0:,.3f}"


def _slope(feature: dict[str, Any]) -> str:
    if feature["lipschitz_bound"] is None:
        return "-"
    step = {"numeric": "per unit", "date": "between dates"}.get(
        feature["type"], "between categories"
    )
    return f"{plain(float(text_above(feature['lipschitz_bound'], 3)))} {step}"
