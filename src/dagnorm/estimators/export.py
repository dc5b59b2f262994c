"""A fitted model of a table as an ONNX file that computes what `Model.predict` does."""

import json
from collections.abc import Iterator
from typing import Any

import numpy as np

from dagnorm.arrays import Floats
from dagnorm.errors import import_extra
from dagnorm.estimators.export_graph import GraphWriter
from dagnorm.estimators.labels import OFFSET, ClassLabels, NumberLabels
from dagnorm.estimators.model import Model
from dagnorm.features.columns import YEAR, Categorical, Column, Date, Numeric
from dagnorm.files.disk import PathLike, replacing
from dagnorm.tables.cells import respellings, spelling, typeless
from dagnorm.wording import listed

_MEANINGS = {
    "number": "float64, with NaN for a missing value",
    "date": "float64 days since 1970-01-01 in UTC, with NaN for a missing date",
    "category": "text, which is empty for a missing value",
}
_MISSING = "", "None", "nan", "<NA>", "NaT"  # what Python makes of a missing value as text
_TRUTHS = "True", "False", "true", "false", "1", "0", "1.0", "0.0"


def write_onnx(model: Model, path: PathLike) -> None:
    """Write the encoding, the network, and the label scale or the class probabilities."""
    import_extra("onnx", extra="onnx", feature="Exporting to ONNX")
    columns = model.encoding.columns
    graph = GraphWriter(model.encoding.names)
    inputs = [
        graph.input(
            column.name, str if column.kind == "category" else float, _MEANINGS[column.kind]
        )
        for column in columns
    ]
    outputs = _network(graph, model, _Features(graph, columns, inputs))
    if isinstance(model.labels, NumberLabels):
        _prediction(graph, model.labels, outputs)
    else:
        _probabilities(graph, model.labels, outputs)
    with replacing(path) as draft:
        draft.write_bytes(graph.serialised())


class _Features:
    """The encoded columns. Numbers become ramps and flags, and a category a row to look up."""

    def __init__(self, graph: GraphWriter, columns: tuple[Column, ...], inputs: list[str]) -> None:
        self.graph = graph
        self.zeros = graph.op("Expand", 0.0, graph.op("Shape", inputs[0]))
        self.lookups: list[tuple[str, slice]] = []
        self.dense: list[tuple[str, list[int]]] = []
        numbers, start = [], 0
        for column, cells in zip(columns, inputs, strict=True):
            if isinstance(column, Categorical):
                self.lookups.append((self._level(column, cells), slice(start, start + column.size)))
                start += column.size
            for part, values in self._numbers(column, cells):
                numbers.append((part, values, start))
                start += part.size
        if numbers:
            self._ramps_and_flags(numbers)

    def times(self, weight: Floats) -> Iterator[str]:
        """Yield terms that add up to the features times a weight shaped (neurons, features)."""
        for tensor, features in self.dense:
            if weight[:, features].any():
                yield self.graph.op("MatMul", tensor, weight[:, features].T)
        for level, span in self.lookups:
            if weight[:, span].any():  # an unseen category gets the last row, of zeros
                yield self.graph.op("Gather", np.pad(weight[:, span].T, ((0, 1), (0, 0))), level)

    def _level(self, column: Categorical, cells: str) -> str:
        levels = column.levels + column.pooled
        found = {text: min(i, column.size - 1) for i, text in enumerate(levels)}
        known = [text for text in levels if text is not None]
        others = respellings([*_TRUTHS, *(f"{text}.0" for text in known)], known, typeless)
        keys: dict[Any, int] = {text: found[level] for text, level in others.items()}
        keys |= dict.fromkeys(_MISSING, found.pop(None)) if None in found else {}
        keys |= found
        return self.graph.op(
            "LabelEncoder",
            self.graph.op("Squeeze", cells, [1]),
            domain="ai.onnx.ml",
            keys_strings=list(keys),
            values_int64s=list(keys.values()),
            default_int64=column.size,
        )

    def _numbers(self, column: Column, cells: str) -> Iterator[tuple[Numeric, str]]:
        op = self.graph.op

        def remainder(values: str, period: float) -> str:
            signed = op("Mod", values, period, fmod=1)
            return op("Where", op("Less", signed, 0.0), op("Add", signed, period), signed)

        phases = {
            "trend": lambda: cells,
            "weekday": lambda: remainder(op("Add", op("Floor", cells), 3.0), 7.0),
            "season": lambda: remainder(cells, YEAR),
            "hour": lambda: remainder(cells, 1.0),
        }
        if isinstance(column, Numeric):
            yield column, cells
        elif isinstance(column, Date):
            yield from ((part, phases[part.name]()) for part in column.parts)

    def _ramps_and_flags(self, numbers: list[tuple[Numeric, str, int]]) -> None:
        """Treat all numbers at once, so that the count of nodes does not grow with the columns."""
        op = self.graph.op
        given = op("Concat", *(values for _, values, _ in numbers), axis=1)
        missing = op("IsNaN", given)
        filled = op("Where", missing, [float(part.fill) for part, _, _ in numbers], given)
        ramps, flags = [], []
        for j, (part, _, start) in enumerate(numbers):
            ends = [(part.low, part.high), *zip(part.knots, part.knots[1:], strict=False)]
            ramps += [(start + i, j, low, high) for i, (low, high) in enumerate(ends) if low < high]
            flags += [(start + part.size - 1, j)] * part.flagged
        if ramps:
            features, sources, low, high = map(np.array, zip(*ramps, strict=True))
            # Halving first keeps the width of any finite range finite.
            halves = op("Gather", op("Mul", filled, 0.5), sources, axis=1)
            share = op("Div", op("Sub", halves, low / 2), high / 2 - low / 2)
            ramp = op("Clip", op("Sub", op("Add", share, share), 1.0), -1.0, 1.0)
            self.dense.append((ramp, features.tolist()))
        if flags:
            flagged = op("Gather", op("Where", missing, 1.0, 0.0), [j for _, j in flags], axis=1)
            self.dense.append((flagged, [feature for feature, _ in flags]))


def _network(graph: GraphWriter, model: Model, features: _Features) -> str:
    spec, earlier = model.network.spec, list[tuple[slice, str]]()
    for layer, (weight, bias) in zip(spec.layers, model.network.pairs, strict=True):
        if not len(bias):
            continue
        on_all = np.zeros((len(bias), spec.neurons))
        on_all[:, layer.reads] = weight
        terms = [features.zeros, *features.times(on_all[:, : spec.d])]
        terms += [
            graph.op("MatMul", h, on_all[:, at].T) for at, h in earlier if on_all[:, at].any()
        ]
        sums = graph.op("Sum", *terms, bias.astype(float))
        earlier.append((layer.neurons, graph.op("Relu", sums) if layer.relu else sums))
    return earlier[-1][1]


def _prediction(graph: GraphWriter, labels: NumberLabels, outputs: str) -> None:
    op, low, high = graph.op, float(labels.low), float(labels.high)
    scaled = op("Add", op("Mul", op("Add", outputs, OFFSET), high - low), low)
    graph.output(
        "prediction",
        op("Clip", scaled, low, high),
        float,
        [1],
        "float64, shaped (rows, 1)",
    )


def _probabilities(graph: GraphWriter, labels: ClassLabels, outputs: str) -> None:
    op, classes = graph.op, labels.classes.tolist()
    kinds = set(map(type, classes)) if labels.classes.dtype.kind not in "mM" else {str}
    if len(kinds) > 1 or not kinds <= {bool, int, float} or labels.classes.dtype == np.uint64:
        classes = [spelling(label) for label in labels.classes]
    logits = outputs if labels.outputs > 1 else op("MatMul", outputs, [[0.0, 1.0]])
    probabilities = op("Softmax", logits, axis=1)
    label = op("Gather", classes, op("ArgMax", probabilities, axis=1, keepdims=0))
    meaning = f"float64, with one column for each of {listed(classes)}"
    graph.output("probabilities", probabilities, float, [len(classes)], meaning)
    graph.output("label", label, type(classes[0]), [], "the most probable class, shaped (rows,)")
    graph.metadata["classes"] = json.dumps(classes)
