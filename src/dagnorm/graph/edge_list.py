"""The edge-list file: ``source,target,weight,kind`` under ``#`` lines for the nodes' roles."""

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
from dagnorm.graph.edges import EdgeTable, named
from dagnorm.io.disk import PathLike, replacing
from dagnorm.io.tables.cells import fold, tidy
from dagnorm.io.tables.grid import Grid
from dagnorm.io.tables.header import NumberedRow
from dagnorm.io.tables.numbers import parse_numbers, read_numbers
from dagnorm.io.tables.opening import open_grid
from dagnorm.io.tables.options import Options
from dagnorm.io.tables.schema import Field

COLUMNS = ("source", "target", "weight", "kind")
_KEYS = ("inputs", "outputs", "constant", "names", "edges")
_DECLARATION = re.compile(r"#+\s*([a-z]+)\s*(?:[:=,;\t]\s*(.*))?", re.IGNORECASE | re.DOTALL)


def read_edge_list(
    path: PathLike, *, decimal: str | None = None, encoding: str | None = None
) -> EdgeTable:
    """Read an edge list. By default the inputs are the sources and the outputs the sinks."""
    grid = open_grid(path, COLUMNS, Options(True, decimal, encoding=encoding), "edge list")
    file = grid.file
    source, target, weight, kind = map(grid.find, COLUMNS)
    grid, declared = _declarations(grid, source, target)
    for count in map(_integer, declared.get("edges", [])[:1]):
        if isinstance(count, int) and count > len(grid.lines):
            raise DagnormError(
                f"{file} was written with {count:,} edges, and now has {len(grid.lines):,}. Write "
                "it again or, if you removed edges on purpose, delete its '# edges' line."
            )
    if not len(grid.lines) and "outputs" not in declared:
        raise DagnormError(f"{file} has a header but no edges. Add one line for each edge.")
    *cells, kinds = (grid.cells(column).texts() for column in (source, target, kind))
    for column, texts in zip((source, target, kind), (*cells, kinds), strict=True):
        if "" in texts:
            raise DagnormError(
                f"{grid.where(texts.index(''))} has no {grid.names[column]}. Fill it in, or "
                "delete the line."
            )
    numbers = parse_numbers(grid.cells(weight))
    if numbers.unit and not numbers.words.any() and np.isfinite(numbers.values).any():
        raise DagnormError(f"{file}: the weights are in {numbers.unit!r}. Write bare numbers.")
    weights = read_numbers(grid.cells(weight), numbers, Field("weight", "number"))[0]

    roles = [declared.get(role, []) for role in _KEYS[:3]]
    read = _integer if declared.get("names") == ["integer"] else _unescape
    name = {cell: read(cell) for cell in dict.fromkeys(chain(*cells, *roles))}.__getitem__
    tails, heads, inputs, outputs, constant = (list(map(name, c)) for c in (*cells, *roles))
    if len(constant) > 1:
        raise DagnormError(f"{file} declares {len(constant)} constants. A graph has at most one.")
    sources, sinks = _loose(tails, {*heads, *constant}), _loose(heads, set(tails))
    nodes = {*tails, *heads, *inputs, *outputs, *constant}
    _notice_doubts(grid, declared, nodes, {*sources, *sinks} - {*inputs, *outputs})
    if "inputs" in declared and (unfed := _loose(sources, set(inputs))):
        notify(
            f"{file}: nothing feeds {quote_list(unfed)}. Unless declared an input, such a node is 0."
        )
    return named(
        zip(tails, heads, weights.tolist(), kinds, strict=True),
        inputs if "inputs" in declared else sources,
        # A graph without a sink has a cycle, which is reported once it has an output.
        outputs if "outputs" in declared else sinks or heads[-1:],
        constant[0] if constant else None,
        grid.where,
        sorted(nodes, key=lambda node: (isinstance(node, str), node)) if read is _integer else [],
    )


def write_edge_list(edges: EdgeTable, path: PathLike) -> None:
    """Write the edges under a line for each role. Names become text, unless all are integers."""
    nodes, roles, count = edges.nodes, node_roles(edges), len(edges.weight)
    integers = all(isinstance(node, Integral) and not isinstance(node, bool) for node in nodes)
    cell = {node: str(node) if integers else _escape(str(node)) for node in nodes}
    if len(set(cell.values())) < len(cell):
        raise DagnormError("Two nodes have the same name as text, such as 1 and '1'. Rename one.")
    head = [[f"# {role}", *map(cell.__getitem__, names)] for role, names in roles.items()]
    head += [["# names", "integer"]] * integers + [["# edges", str(count)], list(COLUMNS)]
    rows = ((cell[tail], cell[to], weight, kind) for tail, to, weight, kind in edge_tuples(edges))
    with (
        replacing(path, "edge list") as draft,
        draft.open("w", encoding="utf-8", newline="") as stream,
    ):
        csv.writer(stream, lineterminator="\n").writerows(chain(head, rows))


def _declarations(grid: Grid, source: int, target: int) -> tuple[Grid, dict[str, list[str]]]:
    """Return the grid without its commented-out rows, and what the ``#`` lines declare."""
    declared: dict[str, list[str]] = {}

    def declare(row: NumberedRow) -> bool:
        line, (first, *rest) = row[0], [tidy(str(cell).strip()) for cell in row[1]]
        if not (match := _DECLARATION.fullmatch(first)):
            return False
        word, where = match[1].lower(), grid.place(line)
        values = [value.strip() for value in re.split("[,;\t]", match[2] or "")] + rest
        key = next((key for key in _KEYS if word in (key, key[:-1], f"{key}s")), None)
        if key is None and any(values) and (hint := suggestion(word, _KEYS[:3])):
            notify(f"{where}: {quote_text(first)} was read as a comment.{hint}")
        if key is not None:
            declared.setdefault(key, []).extend(filter(None, values))
        return key is not None

    for comment in grid.comments:
        declare(comment)
    hashed = np.array([text.startswith("#") for text in grid.cells(0).texts()], bool)
    if hashed.any():
        # It is a node's name, and no comment, if the node is known from elsewhere.
        known = {*chain(*declared.values()), *grid.cells(source or target).texts()}
        for row in np.flatnonzero(hashed).tolist():
            cells = grid.row(row)
            hashed[row] = cells[0] not in known
            if hashed[row] and not declare((grid.lines[row], cells)) and cells[0][1:2] != " ":
                notify(f"{grid.where(row)} is a comment. To name a node, write '{cells[0][:40]}")
    return grid.select(~hashed), declared


def _loose(ends: list[Hashable], others: set[Hashable]) -> list[Hashable]:
    return [node for node in dict.fromkeys(ends) if node not in others]


def _notice_doubts(
    grid: Grid, declared: dict[str, list[str]], nodes: set[Hashable], loose: set[Hashable]
) -> None:
    if ("inputs" in declared) != ("outputs" in declared):
        role, ends = ("outputs", "sinks") if "inputs" in declared else ("inputs", "sources")
        notify(f"{grid.file} has no '# {role}' line, so its {role} are its {ends}.")
    if loose:
        joined = {fold(str(node)).rstrip("."): node for node in nodes - loose}
        for node in sorted(map(str, loose)):
            if (twin := joined.get(fold(node).rstrip("."))) is not None:
                notify(
                    f"{grid.file}: {quote_list([node, twin])} are two nodes. Check the spelling."
                )
                break


def _integer(cell: str) -> Hashable:
    return int(cell) if re.fullmatch(r"-?[0-9]{1,100}", cell) else _unescape(cell)


def _escape(name: str) -> str:
    """Put an apostrophe before a name that a spreadsheet or our reader would change.

    After the apostrophe, ``%``, quotes, spaces and all that is not printable ASCII are
    percent-encoded.
    """
    plain = name.isprintable() and name == tidy(name).strip()
    if plain and name[:1] not in "=+-@#'" and '"' not in name:
        return name
    return "'" + quote(name, safe="!#$&'()*+,/:;<=>?@[\\]^`{|}", errors="surrogatepass")


def _unescape(cell: str) -> Hashable:
    if cell.startswith("'"):
        try:
            name = unquote(cell[1:], errors="surrogatepass")
        except UnicodeError:
            return cell
        if _escape(name) == cell:
            return name
    return cell
