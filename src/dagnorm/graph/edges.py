"""`EdgeTable`, a graph's nodes and edges in the user's order, and the checks on them."""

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
EdgeLocator = Callable[[int], str]
"""Says where an edge came from, for a message: "Edge 3", or a line of a file."""

_MOST_UNUSED_NUMBERS = 2**16

_KIND_CODES: dict[Hashable, int] = {
    "param": PARAM, "trainable": PARAM, "0": PARAM, 0: PARAM,
    "fixed": FIXED, "1": FIXED, 1: FIXED,
    "relu": RELU, "2": RELU, 2: RELU,
}  # fmt: skip


@dataclass(frozen=True)
class EdgeCounts:
    """The numbers of trainable, fixed and ReLU edges: the paper's N_para, N_fix and N_non."""

    param: int
    fixed: int
    relu: int

    def to_json(self) -> dict[str, int]:
        """Return the three counts as a dict."""
        return asdict(self)


def _edge_number(edge: int) -> str:
    return f"Edge {edge}"


@dataclass(frozen=True, eq=False)
class EdgeTable:
    """Edges as parallel arrays. All but ``weight`` and ``kind`` hold indices into ``nodes``."""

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
        """The nodes at which paths begin: the inputs, and then the constant."""
        return np.append(self.inputs, self.constant)

    @property
    def trainable(self) -> NDArray[np.bool_]:
        return self.kind == PARAM

    def names(self, positions: Positions) -> tuple[NodeName, ...]:
        return tuple(map(self.nodes.__getitem__, positions.tolist()))

    def describe(self, edge: int) -> str:
        return f"{self.nodes[self.source[edge]]!r} -> {self.nodes[self.target[edge]]!r}"

    def without_relays(self) -> EdgeTable:
        """Merge each relay into the node that it feeds, which changes no path's mass.

        A relay is a hidden node whose only outgoing edge is fixed, with weight 1.
        """
        uses = np.bincount(np.hstack([self.source, self.starts, self.outputs]))
        leaves_relay = (self.kind == FIXED) & (self.weight == 1) & (uses[self.source] == 1)
        merged_into = np.arange(len(self.nodes), dtype=np.int32)
        merged_into[self.source[leaves_relay]] = self.target[leaves_relay]
        while (merged_into != merged_into[merged_into]).any():  # follow chains of relays
            merged_into = merged_into[merged_into]
        remaining, inverse = np.unique(merged_into, return_inverse=True)
        new_position = inverse.astype(np.int32)
        kept = ~leaves_relay
        return EdgeTable(
            self.names(remaining),
            new_position[self.source[kept]],
            new_position[self.target[kept]],
            self.weight[kept],
            self.kind[kept],
            new_position[self.inputs],
            new_position[self.outputs],
            new_position[self.constant],
        )

    def check(self, where: EdgeLocator = _edge_number) -> EdgeTable:
        """Return the table itself, or raise at the first edge that breaks Definition 5 or 6."""
        if not len(self.outputs):
            raise DagnormError("A graph needs an output. Name at least one in `outputs`.")
        times_declared = np.bincount(self.starts, minlength=len(self.nodes))
        if times_declared.max() > 1:
            node = self.nodes[int(times_declared.argmax())]
            raise DagnormError(
                f"Node {node!r} is declared twice among the inputs and the constant. Declare it "
                "once."
            )
        self.check_weights(where)
        self._reject_edges(
            (self.kind == RELU) & (self.weight != 1),
            where,
            "is a ReLU edge of weight {weight}. Make that 1 or blank, and put the weight on an "
            "edge of its own.",
        )
        self._reject_edges(
            times_declared.astype(bool)[self.target],
            where,
            "leads into an input or the constant. Reverse the edge, or declare other inputs.",
        )
        return self

    def check_weights(self, where: EdgeLocator = _edge_number) -> None:
        self._reject_edges(
            ~np.isfinite(self.weight), where, "has a blank, NaN or infinite weight. Give a number."
        )

    def _reject_edges(self, bad: NDArray[np.bool_], where: EdgeLocator, fault: str) -> None:
        if bad.any():
            edge = int(bad.argmax())
            fault = fault.format(weight=self.weight[edge])
            raise DagnormError(f"{where(edge)} ({self.describe(edge)}) {fault}")


def from_numbered_edges(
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
        raise _unknown_kind_error(_edge_number(int(kinds.argmax())), int(kinds.max()))
    nodes: Sequence[NodeName] = range(max(int(end.max(initial=0)) for end in ends) + 1)
    if len(nodes) > _MOST_UNUSED_NUMBERS + sum(map(len, ends)):
        # Most numbers below the largest are unused. Keep only the used ones, to save memory.
        used = np.unique(np.concatenate([end.astype(np.int64) for end in ends]))
        nodes, ends = tuple(used.tolist()), [np.searchsorted(used, end) for end in ends]
    tails, heads, *roles = (end.astype(np.int32) for end in ends)
    return EdgeTable(nodes, tails, heads, weights, kinds.astype(np.int8), *roles).check()


def from_named_edges(
    edges: Iterable[Sequence[Any]],
    inputs: Iterable[NodeName],
    outputs: Iterable[NodeName],
    constant: NodeName | None,
    where: EdgeLocator = _edge_number,
    nodes: Iterable[NodeName] = (),
) -> EdgeTable:
    """Read ``(source, target, weight, kind)`` edges between nodes of any hashable names.

    ``nodes`` lists nodes that are known beforehand. They come first, in that order.
    """
    index = {node: position for position, node in enumerate(nodes)}
    known_count = len(index)

    def declare(role: str, names: Iterable[NodeName]) -> Positions:
        try:
            if isinstance(names, str | set | frozenset):  # one name, or names in no fixed order
                raise TypeError
            return np.array([index.setdefault(name, len(index)) for name in names], np.int32)
        except TypeError:
            raise DagnormError(f"{role} must be a list of node names, not {names!r}.") from None

    input_positions = declare("inputs", inputs)
    constant_position = declare("constant", [] if constant is None else [constant])
    tails, heads, weights, kinds = [], [], [], []
    for number, edge in enumerate(edges):
        try:
            tail, head, weight, kind = edge
            code = _KIND_CODES.get(kind.strip().lower() if isinstance(kind, str) else kind)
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
            raise _unknown_kind_error(where(number), kind)
        kinds.append(code)
    output_positions = declare("outputs", outputs)
    result = EdgeTable(
        tuple(index),
        np.array(tails, np.int32),
        np.array(heads, np.int32),
        np.array(weights, np.float64),
        np.array(kinds, np.int8),
        inputs=input_positions,
        outputs=output_positions,
        constant=constant_position,
    ).check(where)
    _warn_of_misspelt_nodes(result, known_count)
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


def _unknown_kind_error(where: str, kind: object) -> DagnormError:
    return DagnormError(
        f"{where} has the kind {kind!r}.{suggestion(str(kind), KINDS)} "
        "The kinds are param (0), fixed (1) and relu (2)."
    )


def _warn_of_misspelt_nodes(edges: EdgeTable, known_count: int) -> None:
    """Warn if a declared input or output is on no edge, while an undeclared node could be one.

    This is not an error, because pruning leaves such nodes behind. The first ``known_count`` nodes
    came from a list of nodes, and so are not misspelt.
    """
    count = len(edges.nodes)
    has_outgoing = np.bincount(edges.source, minlength=count) > 0
    has_incoming = np.bincount(edges.target, minlength=count) > 0
    isolated = ~(has_outgoing | has_incoming)
    starts = edges.starts
    for role, declared, candidates in (
        ("input", starts, has_outgoing & ~has_incoming),
        ("output", np.setdiff1d(edges.outputs, starts), has_incoming & ~has_outgoing),
    ):
        candidates[starts] = candidates[edges.outputs] = False
        suspects = declared[isolated[declared] & (declared >= known_count)]
        if len(suspects) and candidates.any():
            notify(
                f"The {role} {edges.nodes[suspects[0]]!r} is on no edge, while the loose end "
                f"{edges.nodes[int(candidates.argmax())]!r} is no {role}. Check the spelling."
            )
