"""The result of certification: findings that print, and that pass through JSON."""

from __future__ import annotations

from typing import Any

from dagnorm.certificates.display import describe
from dagnorm.certificates.records import Bound, Findings, Sample as Sample, plain
from dagnorm.errors import DagnormError, first_line


class Certificate(Findings):
    """What holds with probability ``1 − delta``, all at once. `Findings` lists the attributes."""

    def to_json(self) -> dict[str, Any]:
        """Return the whole certificate as plain values that strict JSON can hold."""
        return plain(self)

    @classmethod
    def from_json(cls, document: dict[str, Any]) -> Certificate:
        """Undo `to_json`."""
        try:
            bounds = {name: Bound.from_json(bound) for name, bound in document["bounds"].items()}
            restored: dict[str, Any] = {"bounds": bounds, "conditions": (*document["conditions"],)}
            certificate = cls(**document | restored)
            str(certificate)  # Printing reads every field, so a wrong type surfaces here.
        except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
            raise DagnormError(
                f"This is not a certificate's JSON ({first_line(error)}). "
                "Pass what Certificate.to_json returned, or certify the model again."
            ) from None
        return certificate

    def __repr__(self) -> str:
        return str(describe(self))

    def _repr_html_(self) -> str:
        return describe(self)._repr_html_()
