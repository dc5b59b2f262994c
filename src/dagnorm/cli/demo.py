"""``dagnorm demo``: train, measure and certify on a target whose true risk can be found."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import dagnorm as dn
from dagnorm.bounds.rounding import text_above, text_below
from dagnorm.cli.output import JsonFlag, ReportOption, deliver
from dagnorm.document import Document, Picture, Table
from dagnorm.magnitude import Magnitude

if TYPE_CHECKING:
    from dagnorm.estimators.regressor import PathNormRegressor

_INPUTS, _ROWS, _FRESH_ROWS = 100, 200_000, 100_000


def demo(as_json: JsonFlag = False, report: ReportOption = None) -> None:
    """Train a DenseNet, and set its true risk beside each bound."""
    import numpy as np

    target, rng = dn.barron.block_ratio(_INPUTS), np.random.default_rng(0)
    regressor = dn.PathNormRegressor(
        "densenet",
        lam=0.03,
        select="certificate",
        width=12,
        steps=200,
        x_range=(0, 1),
        y_range=(0, 1),
    )
    X = rng.random((_ROWS, _INPUTS), np.float32)
    regressor.fit(X, target(X))
    X = rng.random((_FRESH_ROWS, _INPUTS), np.float32)
    losses = (regressor.predict(X) - target(X)) ** 2 / 2
    result = _Result(
        regressor,
        target.norm,
        dn.weighted_path_norm(regressor.network_),
        float(losses.mean()),
        float(losses.std() / _FRESH_ROWS**0.5),
    )
    deliver(result.document(), result, as_json=as_json, report=report)


@dataclass(frozen=True)
class _Result:
    regressor: PathNormRegressor
    barron_norm: float
    norm: Magnitude
    true_risk: float
    standard_error: float

    def to_json(self) -> dict[str, Any]:
        return {
            "inputs": _INPUTS,
            "barron_norm": self.barron_norm,
            "relus": self.regressor.n_relus_,
            "weighted_path_norm": self.norm,
            "true_risk": self.true_risk,
            "true_risk_standard_error": self.standard_error,
            "certificate": self.regressor.certificate_,
        }

    def document(self) -> Document:
        from dagnorm.certificates.display import describe

        regressor, certificate = self.regressor, self.regressor.certificate_
        bounds = {name: text_above(bound.value) for name, bound in certificate.bounds.items()}
        used = [str(j) for j, share in enumerate(regressor.feature_importances_) if share]
        story = [
            ("target", f"a function of 2 of {_INPUTS} inputs, of Barron norm {self.barron_norm:g}"),
            ("trained", f"a DenseNet, on {_ROWS:,} rows, at λ = {regressor.lam_:g}"),
            ("ReLUs kept", regressor.n_relus_),
            ("inputs that it reads", ", ".join(used)),
            ("weighted path norm", f"{self.norm:.4g}"),
        ]
        risks = [
            ("Theorem 2, the paper's bound", f"at most {bounds['a_posteriori']}"),
            ("base-aware bound, ours", f"at most {bounds['base_aware']}"),
            ("depth-aware bound, ours", f"at most {bounds['depth_aware']}"),
            ("compression bound", f"at most {bounds['compression']}"),
            (
                f"true risk, from {_FRESH_ROWS:,} fresh rows",
                f"{self.true_risk:.3g} ± {self.standard_error:.1g}",
            ),
            ("the best constant's, to compare", f"at least {text_below(certificate.baseline)}"),
        ]
        r2 = (
            "" if certificate.r2 is None else f", an R² of at least {text_below(certificate.r2, 3)}"
        )
        return Document(
            "Train, measure, certify",
            f"With no hold-out set, the risk is certified to be at most "
            f"{text_above(certificate.risk, 3)}{r2}. The true risk is {self.true_risk:.2g}.",
            [
                Table("The model", story),
                Table("Its risk (half the MSE)", risks),
                *describe(certificate).section,
            ],
            [
                Picture(
                    "Each bound against the number of rows, above the true risk.",
                    lambda: dn.plots.bounds(certificate, true_risk=self.true_risk),
                ),
                Picture("The inputs that it found.", lambda: dn.plots.importances(regressor)),
            ],
        )
