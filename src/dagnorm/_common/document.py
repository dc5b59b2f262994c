"""A result as paragraphs, tables and pictures, which renders as plain text or as HTML.

Every string in a document is plain text, and may come from the user. Each renderer escapes it.
"""

from __future__ import annotations

import re
import textwrap
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from html import escape
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_TEXT_WIDTH = 100
_LONGEST_BAR = 0.7  # as a share of its cell's width
_NOTEBOOK_STYLE = (
    "div.dagnorm h2{font-size:1em}div.dagnorm table{margin-left:0}"
    "div.dagnorm table :is(th,td){text-align:left}div.dagnorm .detail{opacity:.7}"
)
_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]")


@dataclass(frozen=True)
class Table:
    """Rows of cells under a title. A table without rows is not shown."""

    title: str
    rows: Sequence[Sequence[object]]
    header: Sequence[str] = ()
    details: Sequence[str] = ()
    """A longer remark for each row, which goes under it."""
    caption: str = ""
    """How to read the table."""
    bars: Sequence[float] = ()
    """A size for each row, which HTML draws beside it."""


@dataclass(frozen=True)
class Items:
    """Sentences under a heading: notes, or the conditions that a result rests on."""

    title: str
    items: Sequence[str]


@dataclass(frozen=True)
class Picture:
    """A figure, drawn only if a page is written."""

    caption: str
    draw: Callable[[], Figure]


@dataclass(frozen=True)
class Paragraph:
    title: str
    text: str


@dataclass(frozen=True)
class Folded:
    """Details. A page folds them away, and a terminal shows them only on request."""

    title: str
    blocks: Sequence[Block]


Block = Table | Items | Paragraph | Picture | Folded


@dataclass(frozen=True)
class Document:
    """A title and a short verdict, followed by blocks of detail."""

    title: str
    verdict: str
    """The result in a few sentences. A line break starts a paragraph."""
    blocks: Sequence[Block] = ()
    pictures: Sequence[Picture] = ()
    """Pictures that a page shows directly under the verdict."""
    page: Callable[[], Sequence[Block]] | None = None
    """Returns the blocks for an HTML page, if that should show other ones than ``blocks``."""

    @property
    def section(self) -> list[Block]:
        """The title, verdict and blocks as one list of blocks, to embed in another document."""
        return [Paragraph(self.title, self.verdict), *self.blocks]

    def unfolded(self) -> Document:
        """Return a copy in which each `Folded` block is replaced by its contents."""
        blocks: list[Block] = []
        for block in self.blocks:
            blocks += block.blocks if isinstance(block, Folded) else [block]
        return replace(self, blocks=blocks)

    def __str__(self) -> str:
        verdict = "\n".join(_wrap(part, "") for part in self.verdict.split("\n"))
        parts = [f"{self.title}\n{verdict}", *map(_as_text, self.blocks)]
        return printable("\n\n".join(part for part in parts if part))

    def _repr_html_(self) -> str:
        """Return HTML for a notebook. It leaves out the pictures."""
        lead = f"<p><strong>{escaped(self.title)}</strong></p>{paragraphs(self.verdict)}"
        blocks = "".join(map(as_html, self.blocks))
        # The two "ignore" classes keep MathJax from reading a name like $a_$ as a formula.
        classes = "dagnorm tex2jax_ignore mathjax_ignore"
        return f'<div class="{classes}"><style>{_NOTEBOOK_STYLE}</style>{lead}{blocks}</div>'


def format_count(number: int, noun: str) -> str:
    """Return "1 row" or "1,200 rows"."""
    return f"{number:,} {noun}" if number == 1 else f"{number:,} {noun}s"


def printable(text: str) -> str:
    """Replace control characters and invalid code points by backslash escapes."""
    return _UNPRINTABLE.sub(_escape_character, text)


def _escape_character(match: re.Match[str]) -> str:
    code = ord(match[0])
    return f"\\x{code:02x}" if code < 256 else f"\\u{code:04x}"


def as_html(block: Block, draw: Callable[[Picture], str] = lambda _: "") -> str:
    """Return a block as HTML, or "" if it is empty. ``draw`` returns the HTML for a picture."""
    if isinstance(block, Picture):
        return draw(block)
    if isinstance(block, Folded):
        inside = "".join(as_html(part, draw) for part in block.blocks)
        if not inside:
            return ""
        return f"<details><summary>{escaped(block.title)}</summary>{inside}</details>"
    heading = f"<h2>{escaped(block.title)}</h2>" if block.title else ""
    if isinstance(block, Paragraph):
        return f"{heading}<p>{escaped(block.text)}</p>"
    if isinstance(block, Items):
        entries = "".join(f"<li>{escaped(item)}</li>" for item in block.items)
        return f"{heading}<ul>{entries}</ul>" if entries else ""
    return heading + _html_table(block) if block.rows else ""


def _html_table(table: Table) -> str:
    lines = [_html_row(table.header, "th")] if table.header else []
    for i, (row, detail) in enumerate(_rows_with_details(table)):
        bar = table.bars[i] / max(table.bars) if table.bars else None
        lines.append(_html_row(row, "td", bar))
        if detail:
            lines.append(f'<tr class="detail"><td colspan="{len(row)}">{escaped(detail)}</td></tr>')
    classes = "table bars" if table.bars else "table"
    html = f'<div class="{classes}"><table>{"".join(lines)}</table></div>'
    if table.caption:
        html += f'<p class="detail">{escaped(table.caption)}</p>'
    return html


def paragraphs(text: str) -> str:
    """Return HTML with one paragraph for each line of the text."""
    return "".join(f"<p>{escaped(part)}</p>" for part in text.split("\n"))


def _rows_with_details(table: Table) -> list[tuple[Sequence[object], str]]:
    return list(zip(table.rows, table.details or [""] * len(table.rows), strict=True))


def _as_text(block: Block) -> str:
    if isinstance(block, Picture | Folded):
        return ""
    if isinstance(block, Paragraph):
        lines = [_wrap(block.text, "  " if block.title else "")]
    elif isinstance(block, Items):
        lines = [_wrap(item, "  - ") for item in block.items]
    else:
        lines = _text_table(block) if block.rows else []
        if lines and block.caption:
            lines.append(_wrap(block.caption, "  "))
    if lines and block.title:
        lines.insert(0, block.title)
    return "\n".join(lines)


def _text_table(table: Table) -> list[str]:
    """Lay cells out in columns. A cell is never cut short."""
    from rich.cells import cell_len

    rows = _rows_with_details(table)
    if table.header:
        rows.insert(0, (table.header, ""))
    cells = [[one_line(cell) for cell in row] for row, _ in rows]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
    lines = []
    for row, (_, detail) in zip(cells, rows, strict=True):
        padded = (c + " " * (w - cell_len(c)) for c, w in zip(row, widths, strict=True))
        lines.append(f"  {'  '.join(padded)}".rstrip())
        if detail:
            lines.append(_wrap(detail, " " * 6))
    return lines


def one_line(cell: object) -> str:
    """Return `printable` text in which line breaks and tabs are escaped too."""
    return printable(str(cell)).replace("\n", "\\n").replace("\t", "\\t")


def _wrap(text: str, lead: str) -> str:
    return textwrap.fill(
        printable(text),
        _TEXT_WIDTH,
        initial_indent=lead,
        subsequent_indent=" " * len(lead),
        break_long_words=False,
        break_on_hyphens=False,
    )


def _html_row(row: Sequence[object], tag: str, bar: float | None = None) -> str:
    cells = [escaped(cell) for cell in row]
    if bar is not None:
        cells[-1] = f'<span class="bar" style="width:{_LONGEST_BAR * bar:.1%}"></span>{cells[-1]}'
    tagged = "".join(f"<{tag}>{cell}</{tag}>" for cell in cells)
    return f"<tr>{tagged}</tr>"


def escaped(cell: object) -> str:
    """Return HTML that shows the value as typed."""
    return escape(printable(str(cell)))
