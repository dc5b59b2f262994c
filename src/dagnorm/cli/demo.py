"""``dagnorm demo``: train, measure and certify on a target whose true risk can be found."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import dagnorm as dn
from dagnorm.bounds.rounding import text_above, text_below
from dagnorm.cli.output import JsonFlag, ReportOption, deliver
from dagnorm.cli.table_options import DetailsFlag
from dagnorm.document import Document, Folded, Paragraph, Picture, Table
from dagnorm.magnitude import Magnitude
from dagnorm.wording import percent, plain

if TYPE_CHECKING:
    from dagnorm.certificates import Bound
    from dagnorm.estimators.regressor import PathNormRegressor

_INPUTS, _ROWS, _FRESH_ROWS = 100, 200_000, 100_000
_BOUNDS = {
    "a_posteriori": "Theorem 2, the paper's bound",
    "base_aware": "base-aware bound, ours",
    "depth_aware": "depth-aware bound, ours",
    "compression": "compression bound",
}


def demo(
    details: DetailsFlag = False, as_json: JsonFlag = False, report: ReportOption = None
) -> None:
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
    y = target(X)
    losses = (regressor.predict(X) - y) ** 2 / 2
    result = _Result(
        regressor,
        target.norm,
        dn.weighted_path_norm(regressor.network_),
        float(losses.mean()),
        float(losses.std() / _FRESH_ROWS**0.5),
        float(1 - 2 * losses.mean() / y.var()),
    )
    document = result.document()
    deliver(document.unfolded() if details else document, result, as_json=as_json, report=report)


@dataclass(frozen=True)
class _Result:
    regressor: PathNormRegressor
    barron_norm: float
    norm: Magnitude
    true_risk: float
    standard_error: float
    true_r2: float

    def to_json(self) -> dict[str, Any]:
        return {
            "inputs": _INPUTS,
            "barron_norm": self.barron_norm,
            "relus": self.regressor.n_relus_,
            "weighted_path_norm": self.norm,
            "true_risk": self.true_risk,
            "true_risk_standard_error": self.standard_error,
            "true_r2": self.true_r2,
            "certificate": self.regressor.certificate_,
        }

    def document(self) -> Document:
        from dagnorm.certificates.display import describe

        regressor, certificate = self.regressor, self.regressor.certificate_
        used = [str(j) for j, share in enumerate(regressor.feature_importances_) if share]
        story = [
            ("target", f"a function of 2 of {_INPUTS} inputs, of Barron norm {self.barron_norm:g}"),
            ("trained", f"a DenseNet, on {_ROWS:,} rows, at λ = {regressor.lam_:g}"),
            ("ReLUs kept", regressor.n_relus_),
            ("inputs that it reads", ", ".join(used)),
            ("weighted path norm", f"{self.norm:.4g}"),
        ]
        risks = [
            *((label, _at_most(certificate.bounds[name])) for name, label in _BOUNDS.items()),
            (
                f"true risk, from {_FRESH_ROWS:,} fresh rows",
                f"{plain(self.true_risk)} ± {percent(self.standard_error / self.true_risk)}",
            ),
            ("the best constant's, to compare", f"at least {text_below(certificate.baseline)}"),
        ]
        curves = Picture(
            "Each bound against the number of rows, above the true risk.",
            lambda: dn.plots.bounds(certificate, true_risk=self.true_risk),
        )
        return Document(
            "Train, measure, certify",
            f"A network learns a known function from {_ROWS:,} rows. Its error on new rows is then "
            "bounded from the training rows alone, and checked on fresh ones.\n"
            f"The risk is certified to be at most {text_above(certificate.risk)}, and is truly "
            f"{plain(self.true_risk)}.",
            [
                Table("The model", story),
                Picture("The inputs that it found.", lambda: dn.plots.importances(regressor)),
                Table("Its risk (half the mean squared error)", risks),
                curves,
                Folded("The certificate", describe(certificate).unfolded().section),
                Paragraph("Verdict", self._verdict(len(used))),
            ],
        )

    def _verdict(self, used: int) -> str:
        certificate = self.regressor.certificate_
        found = f"The network reads {used} of the {_INPUTS} inputs, and the function depends on 2."
        checked = f"On {_FRESH_ROWS:,} fresh rows it explains {percent(self.true_r2)}"
        if not certificate.informative or certificate.r2 is None:
            return f"{found} Nothing useful was proved about it. {checked} of the variation."
        held = "held" if self.true_r2 >= certificate.r2 else "failed"
        return (
            f"{found} Without any test set, dagnorm proved with {1 - certificate.delta:.0%} "
            f"confidence that it explains at least {math.floor(1000 * certificate.r2) / 10:g}% of "
            f"the variation in new labels, which lie from 0 to 1. {checked}, so the guarantee "
            f"{held}."
        )


def _at_most(bound: Bound) -> str:
    return f"at most {text_above(bound.value)}{' (vacuous)' * bound.vacuous}"
