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

WORST_SCORE = (0, -1)
"""The score of a separator that does not split a file into a table."""

_SAMPLE_COLUMNS = 50
_EVEN_WITH_SPACES = 0.9  # the share of rows that a split at spaces must give the header's length
_ROW_NAMES_PENALTY, _SKIPPED_ROW_PENALTY = 0.05, 0.0005
_NUMBER = re.compile(r"[-+$€£]?[.,]?\d(?:[\d.,]| \d{3}\b)*(?:[eE][-+]?\d+)?%?")
_DATUM = re.compile(rf"{_NUMBER.pattern}|\d[-\d/.: TZ]+|NA|NaN|nan|\?")


def is_comment(cells: Sequence[str]) -> bool:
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
        is_full, is_text = 2 * size > usual, size > 0 and not is_comment(cells)
        scores.append((len(wanted & set(map(str.strip, names))), is_full, is_text))
    best = max(range(len(head)), key=scores.__getitem__)
    return best, scores[best][0]


def separator_score(
    head: Sequence[NumberedRow], expected: Sequence[str], by_spaces: bool
) -> tuple[float, ...]:
    """Score one separator for a file. The highest score wins.

    First come the expected names that it yields, then the share of rows that are as long as the
    header, and then the cells that are one number each, less those with another separator in them.
    """
    at, matches = find_header(head, expected)
    row_names = has_row_names(head[at:])
    width = len(head[at][1]) + 1 if row_names else len(head[at][1])
    body = [cells for _, cells in head[at + 1 :] if cells]
    even = (1 + sum(len(cells) == width for cells in body)) / (1 + len(body))
    # Names and titles hold spaces too, so a split at spaces must fit nearly every row.
    if (by_spaces and even < _EVEN_WITH_SPACES) or (width < 2 and not matches):
        return WORST_SCORE
    even -= at * _SKIPPED_ROW_PENALTY
    if row_names:
        even -= _ROW_NAMES_PENALTY
    clean_cells = 0
    for cell in (cell for cells in body for cell in cells[:_SAMPLE_COLUMNS]):
        if _NUMBER.fullmatch(cell.strip()):
            clean_cells += 1
        elif by_spaces or re.search("[;|\t]", cell):
            clean_cells -= 1
    return matches, even, clean_cells, 0 if by_spaces else width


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
    copies = sum(cells == rows[0][1] for _, cells in rows[1:])
    columns, half = range(len(first)), _SAMPLE_COLUMNS // 2
    sampled = sorted({*columns[:half], *columns[-half:]})
    recurring, numbers = 0, []
    for j in sampled:
        below = [cells[j].strip() for cells in body if cells[j].strip()]
        recurring += first[j] in below
        if first[j] and 2 * sum(bool(_DATUM.fullmatch(cell)) for cell in below) > len(below):
            if not _DATUM.fullmatch(first[j]) and first[j] not in below:
                return False
            numbers.append(first[j])
    if recurring > len(sampled) / 2 or copies > len(rows) / 5:
        return True
    counting = all(map(str.isdecimal, numbers)) and set(np.diff(list(map(float, numbers)))) == {1}
    return bool(numbers) and not counting  # 0, 1, 2 and 2019, 2020 are names
