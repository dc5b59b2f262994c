"""What a result says, apart from where it is shown: a terminal, a notebook or a page.

Every string in a document is plain text. Whatever shows it must keep it from becoming markup.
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

_WIDTH = 100
_NOTEBOOK_STYLE = (
    "div.dagnorm h2{font-size:1em}div.dagnorm table{margin-left:0}"
    "div.dagnorm table :is(th,td){text-align:left}div.dagnorm .detail{opacity:.7}"
)
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]")


@dataclass(frozen=True)
class Table:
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
    title: str
    verdict: str
    """The result in a few sentences. A line break starts a paragraph."""
    blocks: Sequence[Block] = ()
    pictures: Sequence[Picture] = ()
    """Those that go straight under the verdict."""
    page: Callable[[], Sequence[Block]] | None = None
    """Gives the blocks for a page, if they differ."""

    @property
    def section(self) -> list[Block]:
        """The words and tables, for a place within another document."""
        return [Paragraph(self.title, self.verdict), *self.blocks]

    def unfolded(self) -> Document:
        """Return the document with its details in plain view."""
        parts = (it.blocks if isinstance(it, Folded) else [it] for it in self.blocks)
        return replace(self, blocks=[block for part in parts for block in part])

    def __str__(self) -> str:
        verdict = "\n".join(_wrapped(part, "") for part in self.verdict.split("\n"))
        parts = [f"{self.title}\n{verdict}", *map(_as_text, self.blocks)]
        return printable("\n\n".join(part for part in parts if part))

    def _repr_html_(self) -> str:
        """Return the words and tables for a notebook. Pictures are for pages alone."""
        lead = f"<p><strong>{escaped(self.title)}</strong></p>{paragraphs(self.verdict)}"
        blocks = "".join(map(as_html, self.blocks))
        # The two "ignore" classes keep MathJax from reading a name like $a_$ as a formula.
        classes = "dagnorm tex2jax_ignore mathjax_ignore"
        return f'<div class="{classes}"><style>{_NOTEBOOK_STYLE}</style>{lead}{blocks}</div>'


def format_count(number: int, thing: str) -> str:
    return f"{number:,} {thing}{'' if number == 1 else 's'}"


def printable(text: str) -> str:
    """Spell out control characters, which a terminal would obey, and what no encoding holds."""
    return _CONTROL.sub(_spelled, text)


def _spelled(match: re.Match[str]) -> str:
    code = ord(match[0])
    return f"\\x{code:02x}" if code < 256 else f"\\u{code:04x}"


def as_html(block: Block, draw: Callable[[Picture], str] = lambda _: "") -> str:
    """Return a block as an HTML fragment, or nothing if it is empty."""
    if isinstance(block, Picture):
        return draw(block)
    if isinstance(block, Folded):
        inside = "".join(as_html(part, draw) for part in block.blocks)
        return inside and f"<details><summary>{escaped(block.title)}</summary>{inside}</details>"
    heading = f"<h2>{escaped(block.title)}</h2>" if block.title else ""
    if isinstance(block, Paragraph):
        return f"{heading}<p>{escaped(block.text)}</p>"
    if isinstance(block, Items):
        entries = "".join(f"<li>{escaped(item)}</li>" for item in block.items)
        return entries and f"{heading}<ul>{entries}</ul>"
    lines = [_html_row(block.header, "th")] if block.header else []
    for i, (row, detail) in enumerate(_detailed(block)):
        lines.append(_html_row(row, "td", block.bars[i] / max(block.bars) if block.bars else None))
        if detail:
            lines.append(f'<tr class="detail"><td colspan="{len(row)}">{escaped(detail)}</td></tr>')
    caption = block.caption and f'<p class="detail">{escaped(block.caption)}</p>'
    table = f'<div class="table{" bars" * bool(block.bars)}"><table>{"".join(lines)}</table></div>'
    return f"{heading}{table}{caption}" * bool(block.rows)


def paragraphs(text: str) -> str:
    return "".join(f"<p>{escaped(part)}</p>" for part in text.split("\n"))


def _detailed(table: Table) -> list[tuple[Sequence[object], str]]:
    return list(zip(table.rows, table.details or [""] * len(table.rows), strict=True))


def _as_text(block: Block) -> str:
    if isinstance(block, Picture | Folded):
        return ""
    if isinstance(block, Paragraph):
        lines = [_wrapped(block.text, "  " * bool(block.title))]
    elif isinstance(block, Items):
        lines = [_wrapped(item, "  - ") for item in block.items]
    else:
        lines = _aligned(block) if block.rows else []
        lines += [_wrapped(block.caption, "  ")] * bool(lines and block.caption)
    return "\n".join([block.title, *lines] if block.title and lines else lines)


def _aligned(table: Table) -> list[str]:
    """Lay cells out in columns. A cell is never cut short."""
    from rich.cells import cell_len

    rows = [(table.header, "")] * bool(table.header) + _detailed(table)
    cells = [[one_line(cell) for cell in row] for row, _ in rows]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
    lines = []
    for row, (_, detail) in zip(cells, rows, strict=True):
        padded = (c + " " * (w - cell_len(c)) for c, w in zip(row, widths, strict=True))
        lines.append(f"  {'  '.join(padded)}".rstrip())
        if detail:
            lines.append(_wrapped(detail, " " * 6))
    return lines


def one_line(cell: object) -> str:
    """Spell out line breaks and tabs as well."""
    return printable(str(cell)).replace("\n", "\\n").replace("\t", "\\t")


def _wrapped(text: str, lead: str) -> str:
    return textwrap.fill(
        printable(text),
        _WIDTH,
        initial_indent=lead,
        subsequent_indent=" " * len(lead),
        break_long_words=False,
        break_on_hyphens=False,
    )


def _html_row(row: Sequence[object], tag: str, bar: float | None = None) -> str:
    cells = [escaped(cell) for cell in row]
    if bar is not None:
        cells[-1] = f'<span class="bar" style="width:{0.7 * bar:.1%}"></span>{cells[-1]}'
    return f"<tr>{''.join(f'<{tag}>{cell}</{tag}>' for cell in cells)}</tr>"


def escaped(cell: object) -> str:
    """Return HTML that shows the value as typed."""
    return escape(printable(str(cell)))
