"""The result of certification: findings that print, and that pass through JSON."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from dataclasses import replace
from typing import Any

from dagnorm._common.errors import DagnormError, first_line
from dagnorm.bounds.formula import to_plain
from dagnorm.certificates.display import bound_blocks
from dagnorm.certificates.monitoring import describe_review
from dagnorm.certificates.projection import rows_to_beat_a_constant
from dagnorm.certificates.records import Findings, from_plain, level_text

_DERIVED = "rows_to_beat_a_constant", "failed", "has_too_few_rows"


class Certificate(Findings):
    """What holds with probability ``1 − delta``, all at once. `Findings` lists the attributes."""

    segments: Mapping[Hashable, Certificate]

    @property
    def rows_to_beat_a_constant(self) -> int | None:
        """About how many rows like these would make it informative, if it is not and any would."""
        return rows_to_beat_a_constant(self)

    def details(self) -> str:
        """Return what it prints, and then each bound with its terms."""
        return str(describe_review(self, details=True))

    def to_json(self) -> dict[str, Any]:
        """Return the whole certificate as plain values that strict JSON can hold."""
        segments = {level_text(level): part.to_json() for level, part in self.segments.items()}
        derived = {name: getattr(self, name) for name in _DERIVED}
        return to_plain(replace(self, segments={})) | {"segments": segments} | derived

    @classmethod
    def from_json(cls, document: dict[str, Any]) -> Certificate:
        """Undo `to_json`. The levels of ``segments`` come back as text."""
        try:
            stored = {k: v for k, v in document.items() if k not in _DERIVED}
            parts = stored.pop("segments", {})
            segments = {level: cls.from_json(part) for level, part in parts.items()}
            return replace(from_plain(stored, cls), segments=segments)
        except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
            raise DagnormError(
                f"This is not a certificate's JSON ({first_line(error)}). "
                "Pass what Certificate.to_json returned, or certify the model again."
            ) from None

    def __repr__(self) -> str:
        document = describe_review(self)
        # Those who certify on the training sample came for the bounds, so these are listed.
        listed = bound_blocks(self, terms=False) if self.sample == "training" else []
        return str(replace(document, blocks=[*document.blocks, *listed]))

    def _repr_html_(self) -> str:
        return describe_review(self)._repr_html_()
