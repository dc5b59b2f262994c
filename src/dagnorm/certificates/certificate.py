"""The result of certification: findings that print, and that pass through JSON."""

from __future__ import annotations

import re
from dataclasses import replace
from typing import Any

from dagnorm.certificates.display import bound_blocks, describe
from dagnorm.certificates.projection import rows_to_beat_a_constant
from dagnorm.certificates.records import (
    Bound,
    Findings,
    Measured,
    SampleMeans,
    extended,
    plain,
)
from dagnorm.errors import DagnormError, first_line

_CLIPPING = re.compile(r"Labels and predictions are clipped to \[(\S+), (\S+)\]")


class Certificate(Findings):
    """What holds with probability ``1 − delta``, all at once. `Findings` lists the attributes."""

    @property
    def rows_to_beat_a_constant(self) -> int | None:
        """About how many rows like these would make it informative, if it is not and any would."""
        return rows_to_beat_a_constant(self)

    def details(self) -> str:
        """Return what it prints, and then each bound with its terms."""
        return str(describe(self, details=True))

    def to_json(self) -> dict[str, Any]:
        """Return the whole certificate as plain values that strict JSON can hold."""
        return plain(self) | {"rows_to_beat_a_constant": self.rows_to_beat_a_constant}

    @classmethod
    def from_json(cls, document: dict[str, Any]) -> Certificate:
        """Undo `to_json`, of this release or an earlier one."""
        try:
            certificate = cls(**_restored(document))
            # Describing reads every field, so a wrong type surfaces here.
            describe(certificate, details=True)
        except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
            raise DagnormError(
                f"This is not a certificate's JSON ({first_line(error)}). "
                "Pass what Certificate.to_json returned, or certify the model again."
            ) from None
        return certificate

    def __repr__(self) -> str:
        document = describe(self)
        # Those who certify on the training sample came for the bounds, so these are listed.
        listed = bound_blocks(self, terms=False) if self.sample == "training" else []
        return str(replace(document, blocks=[*document.blocks, *listed]))

    def _repr_html_(self) -> str:
        return describe(self)._repr_html_()


def _restored(document: dict[str, Any]) -> dict[str, Any]:
    given = {name: value for name, value in document.items() if name != "rows_to_beat_a_constant"}
    given |= {name: extended(given[name]) for name in ("risk", "empirical_risk")}
    given["bounds"] = {name: Bound.from_json(bound) for name, bound in given["bounds"].items()}
    given["conditions"] = tuple(given["conditions"])
    if "y_range" not in given:  # Version 1 files name it only in a condition.
        named = next(filter(None, map(_CLIPPING.match, given["conditions"])), None)
        given["y_range"] = named and named.groups()
    given["y_range"] = given["y_range"] and tuple(map(float, given["y_range"]))
    if measured := given.get("measured"):
        given["measured"] = Measured(
            **measured | {k: extended(measured[k]) for k in ("mae", "rmse")}
        )
    if means := given.get("means"):
        given["means"] = SampleMeans(**means | {"bet_costs": tuple(map(float, means["bet_costs"]))})
    return given
