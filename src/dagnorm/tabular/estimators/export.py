"""A fitted model of a table as an ONNX file.

The file comes from running the library's own `predict_batch` on the graph's tensors, so the two
agree. Only the encoding is written again here, for all columns at once.
"""

from __future__ import annotations

import json
import re
import unicodedata
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from dagnorm._common.arrays import Floats
from dagnorm._common.errors import holding_notices, import_extra
from dagnorm._common.wording import quote_list
from dagnorm.io.disk import PathLike, replacing
from dagnorm.io.tables.categories import PADDED, canonical
from dagnorm.io.tables.cells import MISSING, fold
from dagnorm.io.tables.frames import read_vector
from dagnorm.io.tables.schema import Field
from dagnorm.tabular.estimators.export_graph import GraphWriter, OnnxTensor
from dagnorm.tabular.estimators.model import Fitted
from dagnorm.tabular.estimators.prediction import (
    PredictionRequest,
    PredictionResult,
    calibrated_thresholds,
    predict_batch,
)
from dagnorm.tabular.features.columns import Categorical, Column, Date, Numeric, Ordinal, phase
from dagnorm.tabular.features.encoding import Encoding
from dagnorm.tabular.targets import ManyClasses
from dagnorm.tabular.targets.base import RowMatrix

_MISSING = "", "None", "nan", "<NA>", "NaT"  # what Python makes of a missing value as text
_TRUTHS = "true", "false", "1", "0"
_SPACE = r"[\s\x{a0}\x{202f}\x{3000}_]"  # in RE2's syntax. `fold` reads an underscore as a space.
_NOT_LISTED = -2  # marks text that is to be matched against the patterns
_PATTERNS_AT_ONCE = 256  # RE2 refuses a very long expression


def write_onnx(fitted: Fitted, path: PathLike, request: PredictionRequest) -> None:
    """Write the encoding, the network and the target's outputs, with what else was requested."""
    import_extra("onnx", extra="export", feature="Exporting to ONNX")
    encoding, thresholds = fitted.model.encoding, calibrated_thresholds(fitted, request.coverage)
    graph = GraphWriter(encoding.names)
    features = _OnnxFeatures(graph, encoding.columns, fitted.full_schema.columns)
    if encoding.exposure_column is not None:
        # The file cannot refuse a row whose exposure is not positive, so it gives NaN.
        exposure = features.values[encoding.exposure_column]
        features.values[encoding.exposure_column] = np.where(exposure > 0, exposure, np.nan)
    found = predict_batch(fitted, features, features.values, request, thresholds)
    if isinstance(fitted.model.target, ManyClasses):
        _declare_class_outputs(graph, fitted.model.target, found)
    else:
        _declare_number_outputs(graph, found)
    if request.coverage is not None:
        graph.metadata["coverage"] = str(request.coverage)
    if request.explain:
        names = ["baseline", *encoding.names]
        meaning = f"float64, with one column for each of {quote_list(names)}"
        graph.output("explanation", found.explanation, float, [len(names)], meaning)
        graph.metadata["explanation"] = json.dumps(names)
    with replacing(path, "ONNX model") as draft:
        draft.write_bytes(graph.to_bytes())


def _declare_number_outputs(graph: GraphWriter, found: PredictionResult) -> None:
    graph.output("prediction", found.predictions, float, [1], "float64, shaped (rows, 1)")
    if found.covered is not None:
        for end, name in enumerate(["lower", "upper"]):
            meaning = f"float64, shaped (rows, 1): the interval's {name} end"
            graph.output(name, found.covered[:, end : end + 1], float, [1], meaning)


def _declare_class_outputs(
    graph: GraphWriter, target: ManyClasses, found: PredictionResult
) -> None:
    # Classes keep their type if all are booleans, signed integers or floats. Others become text.
    classes, dtype = target.classes.tolist(), target.classes.dtype
    types = set(map(type, classes))
    if types not in ({bool}, {int}, {float}) or dtype.kind in "mM" or dtype == np.uint64:
        classes = target.class_texts
    columns = f"with one column for each of {quote_list(classes)}"
    label = graph.pick(classes, target.predicted(found.predictions))
    graph.output("probabilities", found.predictions, float, [len(classes)], f"float64, {columns}")
    graph.output("label", label, type(classes[0]), [], "the predicted class, shaped (rows,)")
    if found.covered is not None:
        graph.output("set", found.covered, bool, [len(classes)], f"boolean, {columns}")
    graph.metadata["classes"] = json.dumps(classes)


def _meaning(field: Field) -> str:
    """Describe an input. The file cannot check a unit or a time zone, so this names them."""
    if field.kind == "category":
        return "text, which is empty for a missing value"
    if field.kind == "date":
        clock = "on the table's own clock" if field.zone == "" else "in UTC"
        return f"float64 days since 1970-01-01 {clock}, with NaN for a missing date"
    unit = ""
    if field.unit == "%":
        unit = " as a fraction (50% is 0.5)"
    elif field.unit:
        unit = f" in {field.unit}"
    return f"float64{unit}, with NaN for a missing value"


def _positions(column: Categorical, field: Field, texts: Sequence[str | None]) -> list[int]:
    """Return the feature that `predict` reads each text as, or −1."""
    with holding_notices():
        typed = read_vector(pd.Series(texts, dtype=object), column.name, field)[0]
        return column.read(pd.Series(typed)).clip(-1, column.size - 1).astype(int).tolist()


def _patterns(column: Categorical, field: Field) -> list[tuple[str, int]]:
    """Return a regular expression for the other spellings of each level, with its feature.

    `predict` is asked about a padded form of each text. So a text gets no pattern where it is
    ambiguous, as between the levels ``Gas`` and ``gas``, or where the model matches strictly.
    """
    known = [text for text in field.levels if text]
    styles = str, fold, canonical, partial(unicodedata.normalize, "NFD")
    texts = [style(text) for text in known for style in styles]
    texts = list(dict.fromkeys([*texts, *_TRUTHS, ""]))
    patterns = {}
    padded = [f" {text} " for text in texts]
    for text, position in zip(texts, _positions(column, field, padded), strict=True):
        if position < 0:
            continue
        words = text.replace("_", " ").strip().rstrip(".").split()
        pattern = f"{_SPACE}+".join(map(re.escape, words))
        if text.isdecimal():
            # 007 means the level 7, but it is another code than the level 07.
            level = (column.levels + column.pooled)[position] or ""
            zeros = "" if PADDED.fullmatch(level) else "0*"
            pattern = rf"{zeros}{pattern}(?:[.,]0+)?"
        patterns[rf"{pattern}\.*" if words else pattern] = position
    return list(patterns.items())


def _share_past_end(values: RowMatrix, numbers: list[Numeric], side: int) -> RowMatrix:
    """Return how much of the way each value has gone from its lower or upper end to that stop."""
    ends = np.array([number.ends[side] for number in numbers])
    stops = np.array([(number.stops or number.ends)[side] for number in numbers])
    lengths = np.where(stops == ends, 1.0, stops / 2 - ends / 2)  # without a stop nothing moves
    return np.clip((values / 2 - ends / 2) / lengths, 0, 1)


class _OnnxFeatures:
    """The encoded columns, which stand in for a `SparseFeatures`.

    Numbers become ramps and flags, and a category a row of the weights to look up.

    Attributes:
        values: Each column as the encoding reads it. A category is its feature's number, or −1.
    """

    def __init__(
        self, graph: GraphWriter, columns: tuple[Column, ...], fields: tuple[Field, ...]
    ) -> None:
        self.graph = graph
        self.values: list[RowMatrix] = [
            graph.input(it.name, str if it.kind == "category" else float, _meaning(it))
            for it in fields
        ]
        self.categories: list[tuple[OnnxTensor, range]] = []
        self.blocks: list[tuple[Any, list[int]]] = []
        numbers, start = [], 0
        for j, column in enumerate(columns):
            if isinstance(column, Categorical):
                self.values[j] = self._level(column, fields[j], self.values[j])
                span = range(start, start + column.size)
                if isinstance(column, Ordinal):  # −1, an unseen category, picks the last row
                    table = Encoding((column,)).features([np.r_[: column.size, -1]]).dense()
                    self.blocks.append((graph.pick(table, self.values[j]), list(span)))
                else:
                    self.categories.append((self.values[j], span))
                start += column.size
            elif isinstance(column, Numeric | Date):
                for part in column.parts if isinstance(column, Date) else [column]:
                    values = self.values[j] if part is column else phase(part.name, self.values[j])
                    numbers.append((part, values, start))
                    start += part.size
        if numbers:
            self._ramps_and_flags(numbers)

    def __matmul__(self, weights: Floats) -> OnnxTensor:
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
        """Return the matrix shaped (rows, features)."""
        one_hots = [
            (np.where(level == np.arange(len(span)), 1.0, 0.0), span)
            for level, span in self.categories
        ]
        blocks, features = zip(*self.blocks, *one_hots, strict=True)
        return np.hstack(blocks)[:, np.argsort(np.concatenate(features))]

    def _level(self, column: Categorical, field: Field, cells: OnnxTensor) -> OnnxTensor:
        """Return each cell's feature. Text that is not in a list is matched against patterns."""
        known = [text for text in field.levels if text is not None]
        markers = [style(text) for text in sorted(MISSING) for style in (str, str.upper)]
        texts = list(dict.fromkeys([*known, *_MISSING, *markers, "NaN"]))
        meant = [None if text in _MISSING and text not in known else text for text in texts]
        table = {"keys_strings": texts, "values_int64s": _positions(column, field, meant)}
        listed = self.graph.op(
            "LabelEncoder", cells, domain="ai.onnx.ml", default_int64=_NOT_LISTED, **table
        )
        level: Any = self.graph.cast(listed, float)
        matched = self._match_patterns(_patterns(column, field), cells)
        return np.where(level == _NOT_LISTED, matched, level)

    def _match_patterns(self, patterns: list[tuple[str, int]], cells: OnnxTensor) -> Any:
        """Return the position of the pattern that each cell matches, or −1.

        One expression finds each binary digit of ``position + 1``, so that few are needed.
        """
        found: Any = self.graph.column_of(0.0)
        for start in range(0, len(patterns), _PATTERNS_AT_ONCE):
            some = patterns[start : start + _PATTERNS_AT_ONCE]
            number: Any = 0.0
            for bit in range(max(position + 1 for _, position in some).bit_length()):
                if choices := [pattern for pattern, position in some if (position + 1) >> bit & 1]:
                    expression = f"(?i){_SPACE}*(?:{'|'.join(choices)}){_SPACE}*"
                    matches: Any = self.graph.op("RegexFullMatch", cells, pattern=expression)
                    number = number + np.where(matches, 2.0**bit, 0.0)
            found = np.maximum(found, number)
        return found - 1

    def _ramps_and_flags(self, numbers: list[tuple[Numeric, Any, int]]) -> None:
        """Treat all numbers at once, so that the count of nodes does not grow with the columns."""
        given = np.hstack([values for _, values, _ in numbers])
        missing = np.isnan(given)
        filled = np.where(missing, [part.fill for part, _, _ in numbers], given)
        ramps = []  # (feature, number, low, high)
        flags = []  # (feature, number)
        constants = []
        for j, (part, _, start) in enumerate(numbers):
            ends = [(part.low, part.high), *zip(part.knots, part.knots[1:], strict=False)]
            ramps += [(start + i, j, low, high) for i, (low, high) in enumerate(ends) if low < high]
            if part.low == part.high:  # its first feature is always 0
                constants.append(start)
            if part.flagged:
                flags.append((start + part.size - 1, j))
        if ramps:
            features, sources, low, high = map(np.array, zip(*ramps, strict=True))
            # Halving first keeps the width of any finite range finite.
            shares = ((filled / 2)[:, sources] - low / 2) / (high / 2 - low / 2)
            block = np.clip(shares * 2 - 1, -1, 1)
            parts = [part for part, _, _ in numbers]
            if any(part.stops for part in parts):
                moves = np.hstack([part.moves_past_ends() for part in parts])
                all_features = [start + i for part, _, start in numbers for i in range(part.size)]
                moves = moves[:, np.searchsorted(all_features, features)]
                for side in 0, 1:
                    block = block + _share_past_end(filled, parts, side)[:, sources] * moves[side]
            self.blocks.append((block, features.tolist()))
        if flags:
            flagged = np.where(missing, 1.0, 0.0)[:, [j for _, j in flags]]
            self.blocks.append((flagged, [feature for feature, _ in flags]))
        if constants:
            self.blocks.append((self.graph.column_of(0.0)[:, [0] * len(constants)], constants))
