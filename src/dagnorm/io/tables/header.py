"""Which of a file's first rows names the columns."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Iterable, Sequence
from statistics import median_low

import numpy as np

from dagnorm.io.tables.cells import fold

NumberedRow = tuple[int, list[str]]
"""A line number, and the cells that begin on that line."""

_NUMBER = re.compile(r"[-+$€£]?[.,]?\d(?:[\d.,]| \d{3}\b)*(?:[eE][-+]?\d+)?%?")
_DATUM = re.compile(rf"{_NUMBER.pattern}|\d[-\d/.: TZ]+|NA|NaN|nan|\?")


def is_remark(cells: Sequence[str]) -> bool:
    return bool(cells) and cells[0].lstrip().startswith("#")


def names_in(cells: Sequence[str]) -> list[str]:
    names = [unicodedata.normalize("NFC", " ".join(cell.split())) for cell in cells]
    return [names[0].removeprefix("# "), *names[1:]] if names else []  # as NumPy writes a header


def find_header(head: Sequence[NumberedRow], expected: Iterable[str]) -> tuple[int, int]:
    """Return the header's position, and how many of the ``expected`` names it has.

    It is the first row with the most of those names that is about as full as the others, as a
    title is not.
    """
    wanted = set(map(fold, expected))
    filled = [sum(map(bool, map(str.strip, cells))) for _, cells in head]
    usual = median_low(list(filter(None, filled)) or [0])
    scores = []
    for (_, cells), size in zip(head, filled, strict=True):
        names = fold("\0".join(cells)).removeprefix("# ").split("\0")  # one call for a wide row
        is_full, is_text = 2 * size > usual, size > 0 and not is_remark(cells)
        scores.append((len(wanted & set(map(str.strip, names))), is_full, is_text))
    best = max(range(len(head)), key=scores.__getitem__)
    return best, scores[best][0]


def fitness(
    head: Sequence[NumberedRow], expected: Sequence[str], by_spaces: bool
) -> tuple[float, ...]:
    """Score one separator for a file. The highest score wins.

    First come the expected names that it yields, then the share of rows that are as long as the
    header, and then the cells that are one number each, less those with another separator in them.
    """
    at, matches = find_header(head, expected)
    width = len(head[at][1]) + (unnamed := has_row_names(head[at:]))
    body = [cells for _, cells in head[at + 1 :] if cells]
    even = (1 + sum(len(cells) == width for cells in body)) / (1 + len(body))
    # Names and titles hold spaces too, so a split at spaces must fit nearly every row.
    if (by_spaces and even < 0.9) or (width < 2 and not matches):
        return (0, -1)
    even -= unnamed / 20 + at / 2000  # prefer an early header without row names
    whole = sum(
        1 if _NUMBER.fullmatch(cell.strip()) else -(by_spaces or bool(re.search("[;|\t]", cell)))
        for cells in body
        for cell in cells[:50]
    )
    return matches, even, whole, 0 if by_spaces else width


def has_row_names(rows: Sequence[NumberedRow]) -> bool:
    """R starts each row with a name of its own, and gives that column no cell in the header."""
    (_, names), body = rows[0], [cells for _, cells in rows[1:] if cells]
    longer = all(len(cells) == len(names) + 1 for cells in body)
    labels = {cells[0] for cells in body if not re.fullmatch(r"-?\d*[.,]\d+", cells[0])}
    return longer and len(labels) == len(body) > 1 and any(cells[-1].strip() for cells in body)


def is_data(rows: Sequence[NumberedRow]) -> bool:
    """Whether the first row is like those below: numbers over numbers, or values that recur."""
    first = [cell.strip() for cell in rows[0][1]]
    body = [cells for _, cells in rows[1:] if len(cells) == len(first) and cells != rows[0][1]]
    recurring, numbers, copies = 0, [], sum(cells == rows[0][1] for _, cells in rows[1:])
    for j in sorted({*range(len(first))[:25], *range(len(first))[-25:]}):
        below = [cells[j].strip() for cells in body if cells[j].strip()]
        recurring += first[j] in below
        if first[j] and 2 * sum(bool(_DATUM.fullmatch(cell)) for cell in below) > len(below):
            if not _DATUM.fullmatch(first[j]) and first[j] not in below:
                return False
            numbers.append(first[j])
    if 2 * recurring > min(len(first), 50) or 5 * copies > len(rows):
        return True
    counting = all(map(str.isdecimal, numbers)) and set(np.diff(list(map(float, numbers)))) == {1}
    return bool(numbers) and not counting  # 0, 1, 2 and 2019, 2020 are names
