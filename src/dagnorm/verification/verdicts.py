"""The answer of `verify`, and how it is put into words."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from dagnorm._common.document import Block, Document, Table

Verdict = Literal["holds", "violated", "unknown"]
Values = NDArray[np.floating] | tuple[NDArray[np.floating], ...]

_SHOWN = 20  # inputs or outputs of a counterexample


@dataclass(frozen=True, eq=False, repr=False)
class Verification:
    """Whether a property holds.

    Attributes:
        verdict: ``"holds"``, ``"violated"`` or ``"unknown"``.
        headline: What was proved or found, or why nothing was.
        seconds: The time that the search took.
        counterexample: If it is violated, an input in the box, without a batch axis and in the
            model's number type. A model with several inputs gets a tuple. Otherwise None.
        outputs: The model's own outputs at the counterexample, or None.
        timed_out: Whether the verdict is unknown because the time ran out.
    """

    verdict: Verdict
    headline: str
    seconds: float
    counterexample: Values | None = None
    outputs: NDArray[np.floating] | None = None
    timed_out: bool = False

    def flat_values(self) -> tuple[list[float], list[float]]:
        """Return the counterexample's inputs and outputs, as VNN-LIB numbers them."""
        if self.counterexample is None or self.outputs is None:
            return [], []
        found = self.counterexample
        parts = found if isinstance(found, tuple) else (found,)
        return np.concatenate(parts, axis=None).tolist(), self.outputs.ravel().tolist()

    def to_json(self) -> dict[str, object]:
        """The counterexample and its outputs are flat lists, or null."""
        inputs, outputs = self.flat_values()
        return {
            "verdict": self.verdict,
            "headline": self.headline,
            "seconds": self.seconds,
            "counterexample": inputs or None,
            "outputs": outputs or None,
        }

    def document(self, title: str = "Verification") -> Document:
        blocks: list[Block] = []
        for name, letter, values in zip(
            ("Counterexample", "Outputs"), "XY", self.flat_values(), strict=True
        ):
            rows = [(f"{letter}_{at}", f"{value:.9g}") for at, value in enumerate(values[:_SHOWN])]
            caption = f"The first {_SHOWN} of {len(values):,}." if len(values) > _SHOWN else ""
            blocks.append(Table(name, rows, caption=caption))
        return Document(title, self.headline, blocks)

    def __repr__(self) -> str:
        return str(self.document())

    def _repr_html_(self) -> str:
        return self.document()._repr_html_()
