"""An output range in words, and as JSON."""

import json
import math
from dataclasses import dataclass
from typing import Self

from dagnorm._common.document import Document, Table
from dagnorm.bounds.rounding import text_above, text_below
from dagnorm.verification.ranges import OutputRange

_DIGITS, _MOST_SHOWN = 6, 20
_MOST_LISTED = 10**5  # numbers, in the inputs that JSON lists
_ENDS = "low", "seen_low", "seen_high", "high"
_WIDE, _VACUOUS = 1.01, 1000  # the proved width over the width that was reached


@dataclass(frozen=True)
class RangeReport:
    """A range with the names of its outputs.

    Attributes:
        box: The box, in words that follow "for all inputs with".
        places: The inputs at which the ends were reached, unless they are too large to list.
        first_in_headline: The first output that the headline speaks of. Of two classes'
            probabilities, the second says it all.
    """

    found: OutputRange
    names: list[str]
    box: str
    places: dict[str, object]
    first_in_headline: int = 0
    is_exact: bool = False

    @classmethod
    def of_table(
        cls, found: OutputRange, label: str, classes: list[object], where: list[str]
    ) -> Self:
        rest = f"every {'other column' if where else 'column'} within what training saw"
        places = {
            key: json.loads(rows.to_json(orient="records", date_format="iso", double_precision=15))
            for key, rows in (("argmin", found.argmin), ("argmax", found.argmax))
        }
        names = [f"P({label} = {each})" for each in classes] or [f"predicted {label}"]
        return cls(found, names, " and ".join([*where, rest]), places, int(len(classes) == 2))

    @classmethod
    def of_network(
        cls,
        found: OutputRange,
        names: list[str],
        shapes: list[tuple[int, ...]],
        box: str,
        *,
        is_exact: bool,
    ) -> Self:
        places: dict[str, object] = {}
        if len(shapes) == 1 and found.low.size * math.prod(shapes[0]) <= _MOST_LISTED:
            places = {"argmin": found.argmin.tolist(), "argmax": found.argmax.tolist()}
        names = names or [f"output {at}" for at in range(found.low.size)]
        return cls(found, names, box, places, is_exact=is_exact)

    def to_json(self) -> dict[str, object]:
        """An infinite end is null."""
        ends = {key: getattr(self.found, key).ravel().tolist() for key in _ENDS}
        ends = {key: [x if math.isfinite(x) else None for x in end] for key, end in ends.items()}
        return {"outputs": self.names, **ends, "argmin": None, "argmax": None, **self.places}

    def document(self, model: str) -> Document:
        """Round the proved ends outward and the reached ones inward, so that all stay true."""
        ends = [getattr(self.found, key).ravel() for key in _ENDS]
        writers = text_below, text_above, text_below, text_above
        rows = [
            (name, *(write(end[i], _DIGITS) for write, end in zip(writers, ends, strict=True)))
            for i, name in enumerate(self.names[:_MOST_SHOWN])
        ]
        remarks = []
        if len(self.names) > _MOST_SHOWN:
            remarks.append(f"--json lists all {len(self.names):,} outputs.")
        if self.places:
            remarks.append("--json gives the inputs at which these were reached.")
        header = "output", "proved low", "reached low", "reached high", "proved high"
        table = Table("", rows, header, caption=" ".join(remarks))
        return Document(f"Output range of {model}", self._headline(), [table])

    def _headline(self) -> str:
        low, seen_low, seen_high, high = (getattr(self.found, key).ravel() for key in _ENDS)
        at = slice(self.first_in_headline, None)
        subject = "every output" if len(self.names[at]) > 1 else self.names[-1]
        headline = (
            f"For all inputs with {self.box}, {subject} is proved to lie between "
            f"{text_below(low[at].min(), _DIGITS)} and {text_above(high[at].max(), _DIGITS)}"
            f"{' in exact arithmetic' if self.is_exact else ''}."
        )
        proved, seen = (high - low).sum(), (seen_high - seen_low).sum()
        rounding = 1e-3 * (abs(seen_low) + abs(seen_high)).sum()
        if not proved <= _VACUOUS * (seen + rounding):
            return (
                f"{headline} That is vacuous: far wider than the values reached. Try a smaller box."
            )
        if proved > _WIDE * seen + rounding:
            return (
                f"{headline} Each true end lies between a proved and a reached one. More --seconds "
                "may close the gap."
            )
        return headline
