"""``dagnorm fit``: from a table to a saved model, its accuracy and its certificate."""

from __future__ import annotations

from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import dagnorm as dn
from dagnorm.bounds.rounding import text_above, text_below
from dagnorm.cli.output import JsonFlag, ReportOption, check_is_new, deliver
from dagnorm.cli.table_options import (
    DecimalOption,
    DeltaOption,
    EncodingOption,
    SheetOption,
    TableArgument,
)
from dagnorm.document import Document, Picture, Table
from dagnorm.errors import DagnormError

if TYPE_CHECKING:
    import pandas as pd

    from dagnorm.certificates import Certificate
    from dagnorm.estimators.baselines import Score
    from dagnorm.estimators.regressor import PathNormRegressor

_FEWEST_ROWS = 10
_TOP_FEATURES = 8
_TYPES = (
    "Which columns are numbers, categories or left out was read from the whole file, and is taken "
    "as known beforehand."
)


def _columns(help: str) -> Any:
    return typer.Option(metavar="COLUMN", help=f"{help} Repeat for several.")


def _range(help: str) -> Any:
    return typer.Option(metavar="LOW HIGH", help=f"{help} Default: that of the training rows.")


def fit(
    table: TableArgument,
    target: Annotated[str, typer.Option(metavar="COLUMN", help="The numbers to predict.")],
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="MODEL", help="The model file to write.")
    ],
    holdout: Annotated[
        float,
        typer.Option(
            metavar="SHARE",
            help="The rows set aside to score and certify the model. With 0, a small model is "
            "chosen for its certificate on the training rows.",
        ),
    ] = 0.2,
    architecture: Annotated[
        str, typer.Option(metavar="NAME", help="two_layer, fully_connected, resnet or densenet.")
    ] = "two_layer",
    lam: Annotated[
        str, typer.Option(metavar="LAMBDA", help="The penalty: a number, auto or theory.")
    ] = "auto",
    base: Annotated[float, typer.Option(help="The factor for each ReLU on a path.")] = 3,
    width: Annotated[int, typer.Option(help="The ReLUs of each network that is trained.")] = 64,
    depth: Annotated[int, typer.Option(help="The layers or blocks, but for two_layer.")] = 2,
    delta: DeltaOption = 0.05,
    seed: Annotated[int, typer.Option(min=0, max=2**32 - 1, help="Fixes the split and model.")] = 0,
    x_range: Annotated[tuple[float, float] | None, _range("Clip numeric columns to this.")] = None,
    y_range: Annotated[tuple[float, float] | None, _range("Clip the labels to this.")] = None,
    numeric: Annotated[list[str] | None, _columns("Read it as numbers.")] = None,
    categorical: Annotated[list[str] | None, _columns("Read it as categories.")] = None,
    ignore: Annotated[list[str] | None, _columns("Leave it out.")] = None,
    decimal: DecimalOption = None,
    encoding: EncodingOption = None,
    sheet: SheetOption = None,
    jobs: Annotated[int, typer.Option(help="Processes for the folds; -1 uses every core.")] = 1,
    device: Annotated[str, typer.Option(metavar="NAME", help="Where to train.")] = "cpu",
    as_json: JsonFlag = False,
    report: ReportOption = None,
) -> None:
    """Train a small network on a table, save it, and certify it."""
    from dagnorm.estimators.settings import Settings
    from dagnorm.tables.reading import read_table

    if not 0 <= holdout < 1:
        raise DagnormError(f"--holdout is a share, from 0 to below 1, not {holdout:g}. Try 0.2.")
    check_is_new(output, table)
    check_is_new(report, table, output)
    regressor = dn.PathNormRegressor(
        architecture,
        lam=_number_or_word(lam),
        select="accuracy" if holdout else "certificate",
        base=base,
        width=width,
        depth=depth,
        x_range=x_range,
        y_range=y_range,
        delta=delta,
        device=device,
        n_jobs=jobs,
        random_state=seed,
    )
    Settings(**regressor.get_params())  # refuse a bad option before a large table is read
    rows = read_table(
        table,
        target=target,
        numeric=numeric or (),
        categorical=categorical or (),
        ignore=ignore or (),
        decimal=decimal,
        encoding=encoding,
        sheet=sheet,
    )
    result = _fitted(regressor, *_split(rows, holdout, seed), table, output)
    regressor.save(output)
    deliver(result.document(), result, as_json=as_json, report=report)


def _number_or_word(text: str) -> float | str:
    try:
        return float(text)
    except ValueError:
        return text


def _split(rows: pd.DataFrame, share: float, seed: int) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return the training rows and the hold-out, each in the order of the file."""
    import numpy as np

    held = max(round(share * len(rows)), 2) if share else 0
    if len(rows) - held < _FEWEST_ROWS:
        raise DagnormError(
            f"Training needs {_FEWEST_ROWS} rows, and the table has {len(rows):,} with a target, "
            f"of which the hold-out takes {held:,}. Add rows{' or lower --holdout' * bool(held)}."
        )
    aside = np.random.default_rng(seed).permutation(len(rows)) < held
    return rows[~aside], rows[aside]


def _fitted(
    regressor: PathNormRegressor, train: pd.DataFrame, held: pd.DataFrame, table: Path, output: Path
) -> _Result:
    from dagnorm.estimators.baselines import Score, baselines

    X, y = train.iloc[:, :-1], train.iloc[:, -1]
    regressor.fit(X, y)
    scored = held if len(held) else train
    X_new, y_new = scored.iloc[:, :-1], scored.iloc[:, -1].to_numpy()
    predictions = {"network": regressor.predict(X_new), **baselines(X, y.to_numpy(), X_new)}
    scores = {name: Score.of(predicted, y_new) for name, predicted in predictions.items()}
    certificate = regressor.certify(X_new, y_new) if len(held) else regressor.certificate_
    certificate = replace(certificate, conditions=(*certificate.conditions, _TYPES))
    return _Result(table, output, regressor, len(train), len(held), scores, certificate)


@dataclass(frozen=True)
class _Result:
    table: Path
    output: Path
    regressor: PathNormRegressor
    training_rows: int
    holdout_rows: int
    scores: dict[str, Score]
    """On the hold-out, or on the training rows if there is none."""
    certificate: Certificate

    def to_json(self) -> dict[str, Any]:
        regressor = self.regressor
        return {
            "table": str(self.table),
            "target": regressor.target_name_,
            "model": str(self.output),
            "training_rows": self.training_rows,
            "holdout_rows": self.holdout_rows,
            "holdout_r2": self.scores["network"].r2 if self.holdout_rows else None,
            "scores": {name: asdict(score) for name, score in self.scores.items()},
            **self._size(),
            "features": self._features(),
            "certificate": self.certificate,
        }

    def document(self) -> Document:
        from dagnorm.certificates.display import describe

        regressor = self.regressor
        where = f"{self.training_rows:,} training rows"
        where = f"{self.holdout_rows:,} hold-out rows" if self.holdout_rows else where
        scores = [
            (name, "-" if score.r2 is None else f"{score.r2:.4f}", f"{score.rmse:.5g}")
            for name, score in self.scores.items()
        ]
        blocks = [
            Table(f"Accuracy on {where}", scores, ("model", "R²", "RMSE")),
            Table("Model", self._facts()),
            self._feature_table(),
            *describe(self.certificate).section,
        ]
        pictures = [
            Picture("The columns that matter.", lambda: dn.plots.importances(regressor)),
            Picture("How λ was chosen.", lambda: dn.plots.lambda_path(regressor)),
            Picture("How each bound falls with n.", lambda: dn.plots.bounds(self.certificate)),
        ]
        title = f"Model of {regressor.target_name_} from {self.table}"
        return Document(title, self._verdict(where), blocks, pictures)

    def _verdict(self, where: str) -> str:
        r2, certificate = self.scores["network"].r2, self.certificate
        if r2 is None:
            return f"The {where} all have the same label, so there is no R²."
        measured = f"R² is {r2:.3f} on {where}"
        if not certificate.informative or certificate.r2 is None:
            return f"{measured}, which does not certify that the model beats a constant."
        floor = text_below(certificate.r2, 3)
        return f"{measured}, and certified to be at least {floor} at delta = {certificate.delta:g}."

    def _size(self) -> dict[str, Any]:
        regressor, path = self.regressor, self.regressor.lambda_path_
        return {
            "architecture": regressor.architecture,
            "lam": regressor.lam_,
            "base": regressor.base,
            "relus": regressor.n_relus_,
            "weights": sum(int(p.count_nonzero()) for p in regressor.network_.parameters()),
            "bits": None if regressor.code_ is None else len(regressor.code_),
            "weighted_path_norm": dn.weighted_path_norm(regressor.network_, base=regressor.base),
            "lambda_path": path,
        }

    def _facts(self) -> list[tuple[str, object]]:
        size = self._size()
        code = "" if size["bits"] is None else f", in a code of {size['bits']:,} bits"
        return [
            ("written to", self.output),
            ("trained on", f"{self.training_rows:,} rows, at λ = {size['lam']:.4g}"),
            ("architecture", size["architecture"]),
            ("ReLUs", f"{size['relus']:,}"),
            ("non-zero weights", f"{size['weights']:,}{code}"),
            (f"weighted path norm (base {size['base']:g})", f"{size['weighted_path_norm']:.4g}"),
        ]

    def _features(self) -> list[dict[str, Any]]:
        from dagnorm.bounds.formula import finite

        regressor = self.regressor
        features = [
            {
                "name": name,
                "type": "categorical" if name in regressor.categories_ else "numeric",
                "importance": float(regressor.feature_importances_[j]),
                "lipschitz_bound": finite(float(regressor.lipschitz_bounds_[j])),
            }
            for j, name in enumerate(regressor.feature_names_in_)
        ]
        return sorted(features, key=lambda feature: -feature["importance"])

    def _feature_table(self) -> Table:
        features = self._features()
        used = [feature for feature in features if feature["importance"]]
        rows = [(it["name"], f"{it['importance']:.1%}", _slope(it)) for it in used[:_TOP_FEATURES]]
        header = "column", "share of the path mass", "moves the prediction by at most"
        return Table(f"Top features ({len(used):,} of {len(features):,} are used)", rows, header)


def _slope(feature: dict[str, Any]) -> str:
    if feature["lipschitz_bound"] is None:
        return "-"
    step = "per unit" if feature["type"] == "numeric" else "between categories"
    return f"{text_above(feature['lipschitz_bound'], 3)} {step}"
