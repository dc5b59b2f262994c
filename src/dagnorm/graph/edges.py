"""A graph's nodes and edges as the user gave them, checked."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from dagnorm._common.arrays import on_host
from dagnorm._common.errors import DagnormError, notify, suggestion

KINDS = ("param", "fixed", "relu")
PARAM, FIXED, RELU = range(3)
MAX_EDGES = 2**30 - 1  # so that every node and edge has a 32-bit position

NodeName = Hashable
Positions = NDArray[np.int32]
Where = Callable[[int], str]

_CODES: dict[Hashable, int] = {
    spelling: code
    for code, spellings in enumerate([("param", "trainable"), ("fixed",), ("relu",)])
    for spelling in (code, str(code), *spellings)
}


@dataclass(frozen=True)
class EdgeCounts:
    """The paper's ``N_para``, ``N_fix`` and ``N_non``."""

    param: int
    fixed: int
    relu: int

    def to_json(self) -> dict[str, int]:
        return asdict(self)


def _by_index(edge: int) -> str:
    return f"Edge {edge}"


@dataclass(frozen=True, eq=False)
class EdgeTable:
    """Every array but ``weight`` and ``kind`` holds positions in ``nodes``."""

    nodes: Sequence[NodeName]
    source: Positions
    target: Positions
    weight: NDArray[np.float64]
    kind: NDArray[np.int8]
    inputs: Positions
    outputs: Positions
    constant: Positions  # of length 0 or 1

    @property
    def starts(self) -> Positions:
        """Where paths begin: the inputs, and then the constant."""
        return np.append(self.inputs, self.constant)

    @property
    def trainable(self) -> NDArray[np.bool_]:
        return self.kind == PARAM

    def names(self, positions: Positions) -> tuple[NodeName, ...]:
        return tuple(map(self.nodes.__getitem__, positions.tolist()))

    def ends(self, edge: int) -> str:
        return f"{self.nodes[self.source[edge]]!r} -> {self.nodes[self.target[edge]]!r}"

    def without_relays(self) -> EdgeTable:
        """Merge each hidden node whose only use is to be added to another. No path changes."""
        uses = np.bincount(np.hstack([self.source, self.starts, self.outputs]))
        relays = (self.kind == FIXED) & (self.weight == 1) & (uses[self.source] == 1)
        home = np.arange(len(self.nodes), dtype=np.int32)
        home[self.source[relays]] = self.target[relays]
        while (home != home[home]).any():
            home = home[home]
        left, home = (part.astype(np.int32) for part in np.unique(home, return_inverse=True))
        tails, heads = home[self.source[~relays]], home[self.target[~relays]]
        weight, kind = self.weight[~relays], self.kind[~relays]
        roles = (home[role] for role in (self.inputs, self.outputs, self.constant))
        return EdgeTable(self.names(left), tails, heads, weight, kind, *roles)

    def check(self, where: Where = _by_index) -> EdgeTable:
        """Return the edges, or name the first that Definitions 5 and 6 do not allow."""
        if not len(self.outputs):
            raise DagnormError("A graph needs an output. Name at least one in `outputs`.")
        fed = np.bincount(self.starts, minlength=len(self.nodes))
        if fed.max() > 1:
            raise DagnormError(
                f"Node {self.nodes[int(fed.argmax())]!r} is declared twice among the inputs and "
                "the constant. Declare it once."
            )
        self.check_weights(where)
        self._refuse(
            (self.kind == RELU) & (self.weight != 1),
            where,
            "is a ReLU edge of weight {weight}. Make that 1 or blank, and put the weight on an "
            "edge of its own.",
        )
        self._refuse(
            fed.astype(bool)[self.target],
            where,
            "leads into an input or the constant. Reverse the edge, or declare other inputs.",
        )
        return self

    def check_weights(self, where: Where = _by_index) -> None:
        self._refuse(
            ~np.isfinite(self.weight), where, "has a blank, NaN or infinite weight. Give a number."
        )

    def _refuse(self, bad: NDArray[np.bool_], where: Where, fault: str) -> None:
        if bad.any():
            edge = int(bad.argmax())
            fault = fault.format(weight=self.weight[edge])
            raise DagnormError(f"{where(edge)} ({self.ends(edge)}) {fault}")


def numbered(
    source: ArrayLike,
    target: ArrayLike,
    weight: ArrayLike,
    kind: ArrayLike,
    inputs: ArrayLike,
    outputs: ArrayLike,
    constant: int | None,
) -> EdgeTable:
    """Read edges between nodes 0, 1, 2, and so on."""
    given = {"source": source, "target": target, "inputs": inputs, "outputs": outputs}
    given["constant"] = [] if constant is None else [constant]
    ends = [_whole_numbers(name, values) for name, values in given.items()]
    weights, kinds = real_array("weight", weight, copy=True), _whole_numbers("kind", kind)
    shapes = [ends[0].shape, ends[1].shape, weights.shape, kinds.shape]
    if len(set(shapes)) > 1:
        raise DagnormError(
            f"source, target, weight and kind have the shapes {', '.join(map(str, shapes))}. "
            "Give each one entry an edge."
        )
    if len(weights) > MAX_EDGES:
        raise DagnormError(f"A Graph holds at most {MAX_EDGES:,} edges. Use a captured Network.")
    if kinds.max(initial=0) > RELU:
        raise _unknown_kind(_by_index(int(kinds.argmax())), int(kinds.max()))
    nodes: Sequence[NodeName] = range(max(int(end.max(initial=0)) for end in ends) + 1)
    if len(nodes) > 2**16 + sum(map(len, ends)):  # scattered numbers must not size the arrays
        used = np.unique(np.concatenate([end.astype(np.int64) for end in ends]))
        nodes, ends = tuple(used.tolist()), [np.searchsorted(used, end) for end in ends]
    tails, heads, *roles = (end.astype(np.int32) for end in ends)
    return EdgeTable(nodes, tails, heads, weights, kinds.astype(np.int8), *roles).check()


def named(
    edges: Iterable[Sequence[Any]],
    inputs: Iterable[NodeName],
    outputs: Iterable[NodeName],
    constant: NodeName | None,
    where: Where = _by_index,
    nodes: Iterable[NodeName] = (),
) -> EdgeTable:
    """Read ``(source, target, weight, kind)`` edges between nodes of any hashable names."""
    index = {node: position for position, node in enumerate(nodes)}
    listed = len(index)

    def declare(role: str, names: Iterable[NodeName]) -> Positions:
        try:
            if isinstance(names, str | set | frozenset):  # letters, or names in no order
                raise TypeError
            return np.array([index.setdefault(name, len(index)) for name in names], np.int32)
        except TypeError:
            raise DagnormError(f"{role} must be a list of node names, not {names!r}.") from None

    first = declare("inputs", inputs), declare("constant", [] if constant is None else [constant])
    tails, heads, weights, kinds = [], [], [], []
    for number, edge in enumerate(edges):
        try:
            tail, head, weight, kind = edge
            code = _CODES.get(kind.strip().lower() if isinstance(kind, str) else kind)
            tails.append(index.setdefault(tail, len(index)))
            heads.append(index.setdefault(head, len(index)))
            value = math.nan if weight is None or weight == "" else float(weight)
            weights.append(1.0 if code == RELU and math.isnan(value) else value)
        except (TypeError, ValueError, OverflowError):
            raise DagnormError(
                f"{where(number)} is {edge!r}. Write it as (source, target, weight, kind), with a "
                "number for the weight."
            ) from None
        if code is None:
            raise _unknown_kind(where(number), kind)
        kinds.append(code)
    last = declare("outputs", outputs)
    result = EdgeTable(
        tuple(index),
        np.array(tails, np.int32),
        np.array(heads, np.int32),
        np.array(weights, np.float64),
        np.array(kinds, np.int8),
        inputs=first[0],
        outputs=last,
        constant=first[1],
    ).check(where)
    _notice_misspelt_nodes(result, listed)
    return result


def real_array(name: str, values: Any, *, copy: bool | None = None) -> NDArray[np.float64]:
    """Return numbers, an array or a tensor as a C-ordered float64 array."""
    try:
        array = np.asarray(on_host(values))
        if array.dtype.kind not in "biufO":
            raise TypeError
        return np.array(array, np.float64, copy=copy, order="C")
    except (TypeError, ValueError, OverflowError):
        raise DagnormError(f"{name} must be an array of real numbers.") from None


def _whole_numbers(name: str, values: ArrayLike) -> NDArray[np.integer]:
    array = np.asarray(values)
    if array.ndim == 1 and not array.size:
        return array.astype(np.int32)
    if array.ndim != 1 or array.dtype.kind not in "iu" or array.min() < 0 or array.max() >= 2**62:
        raise DagnormError(
            f"{name} must be a flat array of integers from 0 up. For nodes or kinds with names, "
            "use Graph.from_edges."
        )
    return array


def _unknown_kind(where: str, kind: object) -> DagnormError:
    return DagnormError(
        f"{where} has the kind {kind!r}.{suggestion(str(kind), KINDS)} "
        "The kinds are param (0), fixed (1) and relu (2)."
    )


def _notice_misspelt_nodes(edges: EdgeTable, listed: int) -> None:
    """Point out an input or output that is on no edge, if another node looks like the one meant.

    It is no error, for pruning leaves such nodes behind.
    """
    count = len(edges.nodes)
    leaves, enters = (np.bincount(e, minlength=count) > 0 for e in (edges.source, edges.target))
    starts = edges.starts
    for role, declared, loose in (
        ("input", starts, leaves & ~enters),
        ("output", np.setdiff1d(edges.outputs, starts), enters & ~leaves),
    ):
        loose[starts] = loose[edges.outputs] = False
        strays = declared[~(leaves | enters)[declared] & (declared >= listed)]
        if len(strays) and loose.any():
            notify(
                f"The {role} {edges.nodes[strays[0]]!r} is on no edge, while the loose end "
                f"{edges.nodes[int(loose.argmax())]!r} is no {role}. Check the spelling."
            )
