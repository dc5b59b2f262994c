"""A fitted model of a table as an ONNX file.

The file comes from running the library's own `answer` on the graph's tensors, so the two agree.
Only the encoding is written again here, for all columns at once.
"""

from __future__ import annotations

import json
from typing import Any

import numpy as np

from dagnorm.arrays import Floats
from dagnorm.errors import import_extra
from dagnorm.estimators.export_graph import GraphWriter, Tensor
from dagnorm.estimators.model import Fitted, exposure_column
from dagnorm.estimators.prediction import Request, answer, calibrated_thresholds
from dagnorm.features.columns import Categorical, Column, Date, Numeric, phase
from dagnorm.files.disk import PathLike, replacing
from dagnorm.tables.cells import respellings, typeless
from dagnorm.wording import listed

_MEANINGS = {
    "number": "float64, with NaN for a missing value",
    "date": "float64 days since 1970-01-01 in UTC, with NaN for a missing date",
    "category": "text, which is empty for a missing value",
}
_MISSING = "", "None", "nan", "<NA>", "NaT"  # what Python makes of a missing value as text
_TRUTHS = "True", "False", "true", "false", "1", "0", "1.0", "0.0"


def write_onnx(fitted: Fitted, path: PathLike, request: Request) -> None:
    """Write the encoding, the network and the task's outputs, with what else was requested."""
    import_extra("onnx", extra="export", feature="Exporting to ONNX")
    encoding, thresholds = fitted.model.encoding, calibrated_thresholds(fitted, request.coverage)
    graph = GraphWriter(encoding.names)
    features = _Features(graph, encoding.columns)
    if (
        j := exposure_column(encoding)
    ) is not None:  # the file cannot refuse a row, so it gives NaN
        exposure: Any = features.values[j]
        features.values[j] = np.where(exposure > 0, exposure, np.nan)
    found = answer(fitted, features, features.values.__getitem__, request, thresholds)
    fitted.model.task.export(graph, found.predictions, found.covered)
    if request.coverage is not None:
        graph.metadata["coverage"] = str(request.coverage)
    if request.explain:
        names = ["baseline", *encoding.names]
        meaning = f"float64, with one column for each of {listed(names)}"
        graph.output("explanation", found.explanation, float, [len(names)], meaning)
        graph.metadata["explanation"] = json.dumps(names)
    with replacing(path) as draft:
        draft.write_bytes(graph.serialised())


class _Features:
    """The encoded columns, which stand in for a `Lookup`.

    Numbers become ramps and flags, and a category a row of the weights to look up.

    Attributes:
        values: Each column as the encoding reads it. A category is its feature's number, or −1.
    """

    def __init__(self, graph: GraphWriter, columns: tuple[Column, ...]) -> None:
        self.graph = graph
        self.values: list[Any] = [
            graph.input(it.name, str if it.kind == "category" else float, _MEANINGS[it.kind])
            for it in columns
        ]
        self.categories: list[tuple[Tensor, range]] = []
        self.blocks: list[tuple[Any, list[int]]] = []
        numbers, start = [], 0
        for j, column in enumerate(columns):
            if isinstance(column, Categorical):
                self.values[j] = self._level(column, self.values[j])
                self.categories.append((self.values[j], range(start, start + column.size)))
                start += column.size
            elif isinstance(column, Numeric | Date):
                for part in column.parts if isinstance(column, Date) else [column]:
                    values = self.values[j] if part is column else phase(part.name, self.values[j])
                    numbers.append((part, values, start))
                    start += part.size
        if numbers:
            self._ramps_and_flags(numbers)

    def __matmul__(self, weights: Floats) -> Tensor:
        """Multiply the features by weights shaped (features, neurons)."""
        total = self.graph.column_of(0.0) + np.zeros(weights.shape[1])
        for block, features in self.blocks:
            if weights[features].any():
                total = total + block @ weights[features]
        for level, span in self.categories:
            if weights[span].any():  # −1, an unseen category, picks the last row, of zeros
                total = total + self.graph.pick(np.pad(weights[span], ((0, 1), (0, 0))), level)
        return total

    def dense(self) -> Any:
        """Return the plain matrix."""
        one_hots = [
            (np.where(level == np.arange(len(span)), 1.0, 0.0), span)
            for level, span in self.categories
        ]
        blocks, features = zip(*self.blocks, *one_hots, strict=True)
        return np.hstack(blocks)[:, np.argsort(np.concatenate(features))]

    def _level(self, column: Categorical, cells: Tensor) -> Tensor:
        levels = column.levels + column.pooled
        found = {text: min(i, column.size - 1) for i, text in enumerate(levels)}
        known = [text for text in levels if text is not None]
        others = respellings([*_TRUTHS, *(f"{text}.0" for text in known)], known, typeless)
        keys: dict[Any, int] = {text: found[level] for text, level in others.items()}
        keys |= dict.fromkeys(_MISSING, found.pop(None)) if None in found else {}
        keys |= found
        table = {"keys_strings": list(keys), "values_int64s": list(keys.values())}
        level = self.graph.op("LabelEncoder", cells, domain="ai.onnx.ml", default_int64=-1, **table)
        return self.graph.cast(level, float)

    def _ramps_and_flags(self, numbers: list[tuple[Numeric, Any, int]]) -> None:
        """Treat all numbers at once, so that the count of nodes does not grow with the columns."""
        given = np.hstack([values for _, values, _ in numbers])
        missing = np.isnan(given)
        filled = np.where(missing, [part.fill for part, _, _ in numbers], given)
        ramps, flags, constants = [], [], []
        for j, (part, _, start) in enumerate(numbers):
            ends = [(part.low, part.high), *zip(part.knots, part.knots[1:], strict=False)]
            ramps += [(start + i, j, low, high) for i, (low, high) in enumerate(ends) if low < high]
            constants += [start] * (part.low == part.high)
            flags += [(start + part.size - 1, j)] * part.flagged
        if ramps:
            features, sources, low, high = map(np.array, zip(*ramps, strict=True))
            # Halving first keeps the width of any finite range finite.
            shares = ((filled / 2)[:, sources] - low / 2) / (high / 2 - low / 2)
            self.blocks.append((np.clip(shares * 2 - 1, -1, 1), features.tolist()))
        if flags:
            flagged = np.where(missing, 1.0, 0.0)[:, [j for _, j in flags]]
            self.blocks.append((flagged, [feature for feature, _ in flags]))
        if constants:
            self.blocks.append((self.graph.column_of(0.0)[:, [0] * len(constants)], constants))
