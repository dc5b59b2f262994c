"""Reading and writing a graph as a CSV file with the columns ``source,target,weight,kind``.

Comment lines such as ``# inputs,x1,x2`` declare the inputs, the outputs and the constant. The
writer adds ``# edges,N``, by which the reader detects a truncated file, and ``# names,integer``
if all node names are integers.
"""

from __future__ import annotations

import csv
import re
from collections.abc import Hashable
from itertools import chain
from numbers import Integral
from urllib.parse import quote, unquote

import numpy as np

from dagnorm._common.errors import DagnormError, notify, suggestion
from dagnorm._common.wording import quote_list, quote_text
from dagnorm.graph.convert import edge_tuples, node_roles
from dagnorm.graph.edges import EdgeTable, from_named_edges
from dagnorm.io.disk import PathLike, replacing
from dagnorm.io.tables.cells import fold, tidy
from dagnorm.io.tables.grid import Grid
from dagnorm.io.tables.header import NumberedRow
from dagnorm.io.tables.numbers import parse_numbers, read_numbers
from dagnorm.io.tables.opening import open_grid
from dagnorm.io.tables.options import Options
from dagnorm.io.tables.schema import Field

COLUMNS = ("source", "target", "weight", "kind")
_ROLES = ("inputs", "outputs", "constant")
_KEYS = (*_ROLES, "names", "edges")
_DECLARATION = re.compile(r"#+\s*([a-z]+)\s*(?:[:=,;\t]\s*(.*))?", re.IGNORECASE | re.DOTALL)

Declarations = dict[str, list[str]]
"""The values on a file's ``#`` lines, by key."""


def read_edge_list(
    path: PathLike, *, decimal: str | None = None, encoding: str | None = None
) -> EdgeTable:
    """Read an edge list. Unless declared, the inputs are the sources and the outputs the sinks."""
    options = Options(header=True, decimal=decimal, encoding=encoding)
    grid = open_grid(path, COLUMNS, options, "edge list")
    file = grid.file
    source, target, weight, kind = map(grid.find, COLUMNS)
    grid, declared = _split_off_comments(grid, source, target)
    _check_edge_count(grid, declared)
    tail_cells = _required_texts(grid, source)
    head_cells = _required_texts(grid, target)
    kinds = _required_texts(grid, kind)
    weights = _read_weights(grid, weight)

    integer_names = declared.get("names") == ["integer"]
    parse_name = _parse_integer_name if integer_names else _unescape
    cell_lists = [tail_cells, head_cells, *(declared.get(role, []) for role in _ROLES)]
    name_of = {cell: parse_name(cell) for cell in set(chain(*cell_lists))}
    tails, heads, inputs, outputs, constant = (
        [name_of[cell] for cell in cells] for cells in cell_lists
    )
    if len(constant) > 1:
        raise DagnormError(f"{file} declares {len(constant)} constants. A graph has at most one.")

    nodes = {*tails, *heads, *inputs, *outputs, *constant}
    sources = _unique_except(tails, {*heads, *constant})
    sinks = _unique_except(heads, set(tails))
    if ("inputs" in declared) != ("outputs" in declared):
        role, ends = ("outputs", "sinks") if "inputs" in declared else ("inputs", "sources")
        notify(f"{file} has no '# {role}' line, so its {role} are its {ends}.")
    _warn_of_similar_names(grid, nodes, suspects={*sources, *sinks} - {*inputs, *outputs})
    if "inputs" not in declared:
        inputs = sources
    elif unfed := _unique_except(sources, set(inputs)):
        notify(
            f"{file}: nothing feeds {quote_list(unfed)}. Unless declared an input, such a node "
            "is 0."
        )
    if "outputs" not in declared:
        # A graph without a sink has a cycle. Give it any output, so that the cycle is reported.
        outputs = sinks or heads[-1:]
    node_order = []
    if integer_names:
        node_order = sorted(nodes, key=lambda node: (isinstance(node, str), node))
    return from_named_edges(
        zip(tails, heads, weights, kinds, strict=True),
        inputs,
        outputs,
        constant[0] if constant else None,
        grid.where,
        node_order,
    )


def write_edge_list(edges: EdgeTable, path: PathLike) -> None:
    """Write an edge list. Node names become text, unless all of them are integers."""
    integer_names = all(
        isinstance(node, Integral) and not isinstance(node, bool) for node in edges.nodes
    )
    cell = {node: str(node) if integer_names else _escape(str(node)) for node in edges.nodes}
    if len(set(cell.values())) < len(cell):
        raise DagnormError("Two nodes have the same name as text, such as 1 and '1'. Rename one.")
    comments = [
        [f"# {role}", *(cell[name] for name in names)] for role, names in node_roles(edges).items()
    ]
    if integer_names:
        comments.append(["# names", "integer"])
    comments.append(["# edges", str(len(edges.weight))])
    with (
        replacing(path, "edge list") as draft,
        draft.open("w", encoding="utf-8", newline="") as stream,
    ):
        writer = csv.writer(stream, lineterminator="\n")
        writer.writerows(comments)
        writer.writerow(COLUMNS)
        writer.writerows(
            (cell[tail], cell[head], weight, kind)
            for tail, head, weight, kind in edge_tuples(edges)
        )


def _split_off_comments(grid: Grid, source: int, target: int) -> tuple[Grid, Declarations]:
    """Return the grid without its comment rows, and what the comments declare."""
    declared: Declarations = {}
    for comment in grid.comments:
        _read_declaration(grid, comment, declared)
    is_comment = np.array([text.startswith("#") for text in grid.cells(0).texts()], bool)
    if is_comment.any():
        # A first cell such as "#1" is a node's name if that name also occurs somewhere else.
        other_column = target if source == 0 else source
        known_names = {*chain(*declared.values()), *grid.cells(other_column).texts()}
        for row in np.flatnonzero(is_comment).tolist():
            cells = grid.row(row)
            if cells[0] in known_names:
                is_comment[row] = False
                continue
            is_declaration = _read_declaration(grid, (grid.lines[row], cells), declared)
            if not is_declaration and not cells[0].startswith("# "):
                notify(f"{grid.where(row)} is a comment. To name a node, write '{cells[0][:40]}")
    return grid.select(~is_comment), declared


def _read_declaration(grid: Grid, row: NumberedRow, declared: Declarations) -> bool:
    """Add what a comment row declares to ``declared``. Return False if it is only a comment."""
    line, cells = row
    first, *rest = (tidy(str(cell).strip()) for cell in cells)
    match = _DECLARATION.fullmatch(first)
    if not match:
        return False
    word = match[1].lower()
    values = [value.strip() for value in re.split("[,;\t]", match[2] or "")] + rest
    for key in _KEYS:
        if word in (key, key[:-1], f"{key}s"):  # singular or plural
            declared.setdefault(key, []).extend(value for value in values if value)
            return True
    if any(values) and (hint := suggestion(word, _ROLES)):
        notify(f"{grid.place(line)}: {quote_text(first)} was read as a comment.{hint}")
    return False


def _check_edge_count(grid: Grid, declared: Declarations) -> None:
    found = len(grid.lines)
    if declared.get("edges"):
        written = _parse_integer_name(declared["edges"][0])
        if isinstance(written, int) and written > found:
            raise DagnormError(
                f"{grid.file} was written with {written:,} edges, and now has {found:,}. Write "
                "it again or, if you removed edges on purpose, delete its '# edges' line."
            )
    if not found and "outputs" not in declared:
        raise DagnormError(f"{grid.file} has a header but no edges. Add one line for each edge.")


def _required_texts(grid: Grid, column: int) -> list[str]:
    texts = grid.cells(column).texts()
    if "" in texts:
        raise DagnormError(
            f"{grid.where(texts.index(''))} has no {grid.names[column]}. Fill it in, or delete "
            "the line."
        )
    return texts


def _read_weights(grid: Grid, column: int) -> list[float]:
    numbers = parse_numbers(grid.cells(column))
    if numbers.unit and not numbers.words.any() and np.isfinite(numbers.values).any():
        raise DagnormError(f"{grid.file}: the weights are in {numbers.unit!r}. Write bare numbers.")
    return read_numbers(grid.cells(column), numbers, Field("weight", "number"))[0].tolist()


def _unique_except(nodes: list[Hashable], excluded: set[Hashable]) -> list[Hashable]:
    return [node for node in dict.fromkeys(nodes) if node not in excluded]


def _warn_of_similar_names(grid: Grid, nodes: set[Hashable], suspects: set[Hashable]) -> None:
    """Warn if a suspect differs from another node only in case, spacing or a final point."""
    if not suspects:
        return
    others = {fold(str(node)).rstrip("."): node for node in nodes - suspects}
    for name in sorted(map(str, suspects)):
        similar = others.get(fold(name).rstrip("."))
        if similar is not None:
            notify(f"{grid.file}: {quote_list([name, similar])} are two nodes. Check the spelling.")
            return


def _parse_integer_name(cell: str) -> Hashable:
    return int(cell) if re.fullmatch(r"-?[0-9]{1,100}", cell) else _unescape(cell)


def _escape(name: str) -> str:
    """Put an apostrophe before a name that a spreadsheet or our reader would change.

    After the apostrophe, ``%``, quotes, spaces and all that is not printable ASCII are
    percent-encoded.
    """
    survives_reading = name.isprintable() and name == tidy(name).strip()
    if survives_reading and name[:1] not in "=+-@#'" and '"' not in name:
        return name
    return "'" + quote(name, safe="!#$&'()*+,/:;<=>?@[\\]^`{|}", errors="surrogatepass")


def _unescape(cell: str) -> Hashable:
    """Undo `_escape`. A cell that `_escape` could not have written is returned unchanged."""
    if cell.startswith("'"):
        try:
            name = unquote(cell[1:], errors="surrogatepass")
        except UnicodeError:
            return cell
        if _escape(name) == cell:
            return name
    return cell
