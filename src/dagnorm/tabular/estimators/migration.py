"""Bringing a model file of an earlier format version up to the current one.

No other file knows of those versions. Each step keeps the stored model's predictions.
"""

from __future__ import annotations

import re
from typing import Any

import numpy as np

from dagnorm._common.arrays import Floats
from dagnorm.certificates.copies import KnownRows
from dagnorm.io.model_file import Arrays
from dagnorm.io.tables.schema import Field, Schema
from dagnorm.tabular.estimators.model import ErrorScale
from dagnorm.tabular.features.columns import Categorical, Column, Date, Numeric, Ordinal, number_of
from dagnorm.tabular.features.encoding import Encoding
from dagnorm.tabular.targets import target_from_json
from dagnorm.tabular.training.model import Model
from dagnorm.tabular.training.path import LambdaPath
from dagnorm.tabular.training.spec import NetworkSpec
from dagnorm.tabular.training.weights import Weights

Content = tuple[Arrays, dict[str, Any]]

_CLIPPING = re.compile(r"Labels and predictions are clipped to \[(\S+), (\S+)\]")
_NO_EFFECTS = (
    "A version 1 model file does not hold the columns' effects on the data, so "
    "feature_importances_ gives path_shares_. Fit the model again to get them."
)


def migrate(version: int, arrays: Arrays, record: dict[str, Any]) -> Content:
    for step in (_from_version_1, _from_version_2, _from_version_3)[version - 1 :]:
        arrays, record = step(arrays, record)
    return arrays, record


def _from_version_1(arrays: Arrays, record: dict[str, Any]) -> Content:
    """Its biases were columns, and its layers ``U.i`` held neither the shortcut nor its rows.

    Its certificate named the labels' range only in a condition, and it hashed rows as float64.
    """
    layout, encoding = record["layout"], record["encoding"]
    arrays = {k: array[:, 0] if k.endswith(".bias") else array for k, array in arrays.items()}
    for i, before in enumerate(layout["states"][:-1]):
        weight, bias = arrays[f"U.{i}.weight"], arrays[f"U.{i}.bias"]
        copied = before if layout["architecture"] == "densenet" else 0
        shortcut = np.eye(copied + len(bias), arrays[f"W.{i}.weight"].shape[1])
        arrays[f"U.{i}.weight"] = np.hstack([shortcut, np.pad(weight, ((copied, 0), (0, 0)))])
        arrays[f"U.{i}.bias"] = np.pad(bias, (copied, 0))
    y_range = None
    for condition in record["certificate"]["conditions"]:
        if match := _CLIPPING.match(condition):
            y_range = [float(end) for end in match.groups()]
            break
    return arrays, record | {
        "certificate": record["certificate"] | {"y_range": y_range},
        "seen": record["seen"] | {"tables": [], "as_float32": False},
        "network": layout | {"outputs": 1},
        "labels": {"low": encoding["y_low"], "high": encoding["y_high"]},
        "error_scale": None,
    }


def _from_version_2(arrays: Arrays, record: dict[str, Any]) -> Content:
    """It capped predictions at the labels' range, and had one threshold and symmetric intervals.

    It recorded groups and an order only in the wording of its certificate.
    """
    arrays, labels = dict(arrays), record["labels"]
    encoding = Encoding.from_json(record["encoding"])
    network = Weights.from_arrays(NetworkSpec.from_json(record["network"]), arrays)
    if "classes" in labels:
        count = len(labels["classes"])
        target = labels | {"name": "softmax" if count > 2 else "logistic", "threshold": None}
        target["shares"] = [1 / count] * count
        # The probabilities at the centre stand in for the classes' shares of the training rows.
        at_centre = network.predict(arrays["centre"][None])
        target["shares"] = target_from_json(target).predictions(at_centre)[0].tolist()
    else:
        count, limits = 1, {"floor": labels["low"], "ceiling": labels["high"], "rounding": 1e-13}
        target = labels | limits | {"name": "squared_error"}
        scale = ErrorScale.symmetric(None)
        for name in "knots", "factors", "open_ends":
            arrays[f"error_scale.{name}"] = getattr(scale, name)
    if "calibration.scores" in arrays:
        arrays["calibration.strata"] = np.zeros(arrays["calibration.scores"].shape)
        arrays["calibration.column_strata"] = np.zeros((1, count))

    lacks_effects = "centre" not in arrays  # it was first written as version 1
    if lacks_effects:
        typical = [np.array([getattr(column, "fill", 0.0)]) for column in encoding.columns]
        arrays["centre"] = encoding.features(typical).dense()[0]
        model = Model(
            encoding, target_from_json(target), network, LambdaPath.from_json(record["path"])
        )
        arrays["importances"] = model.path_shares(float(record["base"]))

    doubt = record["certificate"].get("doubt") or ""
    ordered = doubt.startswith(("The latest rows", "Rows in groups or in an order"))
    return arrays | _scope(encoding, arrays["importances"], ordered), record | {
        "task": target,
        "seen": KnownRows.of(**record["seen"]).to_json(),  # It listed up to 512 hashes.
        "schema": _schema(encoding, record["target"], "classes" in labels).to_json(),
        "groups": {"hashes": []} if doubt.startswith("Whole groups") else None,
        "ordered": ordered,
        "importances_notice": _NO_EFFECTS if lacks_effects else None,
    }


def _from_version_3(arrays: Arrays, record: dict[str, Any]) -> Content:
    """Its scope had one range for each column, and its filter of training rows had no noise.

    Its intervals for counts were not whole numbers.
    """
    if record["task"]["name"] == "poisson":
        record = record | {"task": record["task"] | {"whole": False}}
    record = record | {"profiles": _profiles(arrays["centre"], record)}
    ranges = {name: arrays[name][:, None] for name in ("scope.low", "scope.high")}
    return {**arrays, **ranges}, record | {"seen": record["seen"] | {"noisy": False}}


def _profiles(centre: Floats, record: dict[str, Any]) -> list[dict[str, Any] | None] | None:
    """Read the levels' shares and the numbers' means from the features' means, if those are real.

    The count of the training rows was not kept. The certificate's is as large, or smaller.
    """
    if record["importances_notice"] is not None:
        return None
    encoding = Encoding.from_json(record["encoding"])
    sample_rows = min(max(10**6 // encoding.size, 300), 2000)  # the most that those means were over
    rows = min(record["certificate"]["n"], sample_rows)
    pairs = zip(encoding.columns, encoding.by_column(centre), strict=True)
    return [_profile(column, means, rows) for column, means in pairs]


def _profile(column: Column, means: Floats, rows: int) -> dict[str, Any] | None:
    if isinstance(column, Categorical):
        shares = means.copy()
        if isinstance(column, Ordinal):  # A ranked level's feature is 1 from it up, and −1 below.
            ranks = len(column.levels) - (None in column.levels)
            at_least = (means[:ranks] + means[0]) / 2
            shares[:ranks] = at_least - np.append(at_least[1:], 0)
        counts = np.append(1 - shares.sum(), shares).clip(0) * rows
        # Round up, so that a level that training saw is never said to be new.
        return {"counts": np.ceil(counts.round(6)).astype(int).tolist()}
    if not isinstance(column, Numeric | Date):
        return None
    number = number_of(column)
    if number.ends[0] == number.ends[1] or (number.flagged and means[number.size - 1] >= 1):
        return None
    knots = np.array(number.knots or (number.low, number.high))
    ramps = means[1 : len(knots)] if number.knots else means[:1]
    mean = knots[0] + np.diff(knots / 2) @ (ramps + 1)
    gaps = float(means[number.size - 1]) if number.flagged else 0.0
    mean = float(mean - gaps * number.fill) / (1 - gaps)  # The features had the gaps filled.
    missing = round(gaps * rows)
    return {"edges": [], "counts": [max(rows - missing, 1)], "means": [mean], "missing": missing}


def _schema(encoding: Encoding, target: str | None, has_classes: bool) -> Schema:
    """No unit or time zone was recorded, so none is checked.

    The year came last, two digits meant 1960 to 2059, and a frame's categories had to match in
    case and spacing.
    """
    habits: dict[str, Any] = {
        "number": {},
        "date": {"date_formats": ("dmy", "mdy"), "years": (1960, 2059)},
        "category": {"lenient": False},
    }
    columns = tuple(Field(it.name, it.kind, **habits[it.kind]) for it in encoding.columns)
    return Schema(columns, Field(target or "y", "category" if has_classes else "number"))


def _scope(encoding: Encoding, importances: Floats, ordered: bool) -> dict[str, Floats]:
    """Only the encoding's ranges are known, so take wide limits around those."""
    limits = np.tile([-np.inf, np.inf, 1.0], (len(encoding.columns), 1))
    for j, column in enumerate(encoding.columns):
        if isinstance(column, Date):
            (low, high), slack = column.parts[0].ends, 0.5 if ordered else 0.01
        elif isinstance(column, Numeric) and importances[j] > 0.05 * importances.max():
            (low, high), slack = column.ends, 1.0
        else:
            continue
        limits[j, :2] = low - slack * (high - low), high + slack * (high - low)
    return dict(zip(("scope.low", "scope.high", "scope.may_be_missing"), limits.T, strict=True))
