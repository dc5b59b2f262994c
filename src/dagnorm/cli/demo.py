"""``dagnorm demo``: train, measure and certify on a target whose true risk can be found."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import dagnorm as dn
from dagnorm._common.document import Document, Folded, Paragraph, Picture, Table
from dagnorm._common.magnitude import Magnitude
from dagnorm._common.wording import format_number
from dagnorm.bounds.rounding import text_above, text_below
from dagnorm.cli.output import JsonFlag, ReportOption, deliver
from dagnorm.cli.table_options import DetailsFlag

if TYPE_CHECKING:
    from dagnorm._common.arrays import Floats
    from dagnorm.certificates import Certificate
    from dagnorm.tabular.estimators.regressor import PathNormRegressor

_INPUTS, _ROWS, _HELD_ROWS, _FRESH_ROWS = 100, 100_000, 20_000, 50_000
_RELUS, _LAMBDA, _STEPS = 24, 0.003, 300
_NAMES = {"densenet": "DenseNet", "two_layer": "two layers"}
_NORM_BOUNDS = {
    "a_posteriori": ("Theorem 2", "the paper's"),
    "base_aware": ("base-aware bound", "ours"),
    "depth_aware": ("depth-aware bound", "ours"),
}


def demo(
    details: DetailsFlag = False, as_json: JsonFlag = False, report: ReportOption = None
) -> None:
    """Train a DenseNet beside two layers, and set their true risks beside each bound."""
    import numpy as np

    rng = np.random.default_rng(0)
    sizes = _ROWS, _HELD_ROWS, _FRESH_ROWS
    tables: list[Any] = [rng.random((rows, _INPUTS), np.float32) for rows in sizes]
    result = _Result(*(_trial(architecture, *tables) for architecture in _NAMES))
    document = result.document()
    deliver(document.unfolded() if details else document, result, as_json=as_json, report=report)


def _target(X: Floats) -> Floats:
    """Two hidden layers compute this exactly, and one can only approximate it."""
    return X[:, :4].reshape(-1, 2, 2).max(axis=2).min(axis=1)


class _Trial(NamedTuple):
    regressor: PathNormRegressor
    on_holdout: Certificate
    true_risk: float

    @property
    def norm(self) -> Magnitude:
        return Magnitude.of(self.regressor.certificate_.bounds["a_posteriori"].given["norm"])

    @property
    def widths(self) -> tuple[int, ...]:
        return self.regressor.layer_widths_

    @property
    def bounds(self) -> list[float]:
        """The bounds from the norm, and then that from the hold-out."""
        found = self.regressor.certificate_.bounds
        return [*(found[name].value for name in _NORM_BOUNDS), self.on_holdout.risk]

    def to_json(self) -> dict[str, Any]:
        return {
            "relus": self.regressor.n_relus_,
            "relus_by_layer": list(self.widths),
            "weighted_path_norm": self.norm,
            "true_risk": self.true_risk,
            "certificate": self.regressor.certificate_,
            "holdout_certificate": self.on_holdout,
        }


def _trial(architecture: str, training: Floats, held: Floats, fresh: Floats) -> _Trial:
    regressor = dn.PathNormRegressor(
        architecture, lam=_LAMBDA, width=_RELUS, steps=_STEPS, x_range=(0, 1), y_range=(0, 1)
    )
    regressor.fit(training, _target(training))
    true_risk = float(((regressor.predict(fresh) - _target(fresh)) ** 2).mean() / 2)
    return _Trial(regressor, regressor.certify(held, _target(held)), true_risk)


@dataclass(frozen=True)
class _Result:
    deep: _Trial
    shallow: _Trial

    def to_json(self) -> dict[str, Any]:
        return {"inputs": _INPUTS, **self.deep.to_json(), "two_layer": self.shallow.to_json()}

    def document(self) -> Document:
        from dagnorm.certificates.display import describe

        deep, shallow = both = self.deep, self.shallow
        certificate, constant = deep.regressor.certificate_, deep.regressor.certificate_.baseline
        models = [
            ("ReLUs kept, by layer", *(" + ".join(map(str, it.widths)) for it in both)),
            ("weighted path norm", *(f"{it.norm:.4g}" for it in both)),
            (
                f"true risk, from {_FRESH_ROWS:,} fresh rows",
                *(format_number(it.true_risk) for it in both),
            ),
        ]
        names = [*_NORM_BOUNDS.values(), ("hold-out bound", "ours")]
        bounds = [
            (name, whose, *(_beside_a_constant(bound, constant) for bound in pair))
            for (name, whose), *pair in zip(names, deep.bounds, shallow.bounds, strict=True)
        ]
        curves = Picture(
            "The DenseNet's bounds from its norm, against the number of rows.",
            lambda: dn.plots.bounds(certificate, true_risk=deep.true_risk),
        )
        return Document(
            "Train, measure, certify",
            f"Two networks learn min(max(x0, x1), max(x2, x3)) from {_ROWS:,} rows of {_INPUTS} "
            f"inputs. Both start with {_RELUS} ReLUs, and pay the same price for their path norm.\n"
            f"The DenseNet's risk (half the mean squared error) is "
            f"{format_number(deep.true_risk)}, and that of two layers is "
            f"{format_number(shallow.true_risk)}.",
            [
                Table("The networks", models, ("", *_NAMES.values())),
                Picture("The inputs that it found.", lambda: dn.plots.importances(deep.regressor)),
                Table(
                    f"What is proved of the risk, each with {1 - certificate.delta:.0%} confidence",
                    bounds,
                    ("bound", "whose", *_NAMES.values()),
                    caption=f"The hold-out bound needs {_HELD_ROWS:,} more rows. The others use "
                    "only the training rows and the path norm. The best constant has a risk of at "
                    f"least {text_below(constant)}, and no risk is above 0.5.",
                ),
                curves,
                Folded("The DenseNet's certificate", describe(certificate).unfolded().section),
                Paragraph("Verdict", self._verdict(names, constant)),
            ],
        )

    def _verdict(self, names: list[tuple[str, str]], constant: float) -> str:
        labels = [f"{name} ({whose})" for name, whose in names]
        beats = dict(zip(labels, (bound < constant for bound in self.deep.bounds), strict=True))
        useful = ", ".join(label for label in labels if beats[label])
        useless = ", ".join(label for label in labels if not beats[label])
        ratio = format_number(self.shallow.true_risk / self.deep.true_risk, 2)
        return (
            f"Two layers have {ratio} times the DenseNet's risk. "
            "Bounds that prove the DenseNet better than a constant: "
            f"{useful or 'none'}. Bounds that hold, but are too loose: {useless or 'none'}."
        )


def _beside_a_constant(bound: float, constant: float) -> str:
    if bound >= 0.5:
        return f"{text_above(bound)}, vacuous"
    return f"{text_above(bound)}, {'beats' if bound < constant else 'above'} a constant"
