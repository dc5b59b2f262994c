"""A fit as the arrays and the record of a model file, and back."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import numpy as np

from dagnorm.arrays import Floats
from dagnorm.certificates import Certificate
from dagnorm.errors import first_line
from dagnorm.estimators.intervals import Calibration
from dagnorm.estimators.labels import labels_from_json
from dagnorm.estimators.model import Fitted, Model
from dagnorm.estimators.seen import Seen
from dagnorm.features.encoding import Encoding
from dagnorm.files.disk import PathLike
from dagnorm.files.model_file import Arrays, damaged, read_model, write_model
from dagnorm.tables.cells import spelling
from dagnorm.trainer.path import LambdaPath
from dagnorm.trainer.spec import NetworkSpec
from dagnorm.trainer.weights import Weights

_SCALE = "error_scale."


def save_fit(path: PathLike, fitted: Fitted, parameters: Mapping[str, Any]) -> None:
    model, scale = fitted.model, fitted.error_scale
    arrays = _arrays(model.network) | ({} if scale is None else _arrays(scale, _SCALE))
    if fitted.centre is not None and fitted.importances is not None:
        arrays |= {"centre": fitted.centre, "importances": fitted.importances}
    if fitted.calibration is not None:
        arrays |= fitted.calibration.to_arrays()
    record = {
        "network": asdict(model.network.spec),
        "error_scale": None if scale is None else asdict(scale.spec),
        "encoding": model.encoding.to_json(),
        "labels": model.labels.to_json(),
        "code": model.code,
        "path": fitted.path.to_json(),
        "certificate": fitted.certificate.to_json(),
        "seen": fitted.seen.to_json(),
        "base": fitted.base,
        "target": fitted.target,
        "named": fitted.named,
        "parameters": _plain(parameters),
    }
    write_model(path, arrays, record)


def load_fit(path: PathLike) -> tuple[Fitted, dict[str, Any]]:
    """Return the fit, and the arguments of the estimator that made it."""
    version, arrays, record = read_model(path)
    try:
        if version == 1:
            arrays, record = _from_version_1(arrays, record)
        return _fit(arrays, record), dict(record["parameters"])
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise damaged(path, first_line(error)) from None


def _fit(arrays: Arrays, record: dict[str, Any]) -> Fitted:
    encoding, labels = Encoding.from_json(record["encoding"]), labels_from_json(record["labels"])
    network = _network(record["network"], arrays, encoding.size, labels.outputs)
    scale = record["error_scale"] and _network(
        record["error_scale"], arrays, encoding.size, 1, _SCALE
    )
    for name, size in ("centre", encoding.size), ("importances", len(encoding.columns)):
        if name in arrays and arrays[name].shape != (size,):
            raise ValueError(f"{name} does not fit the encoding")
    return Fitted(
        Model(encoding, labels, network, record["code"]),
        LambdaPath.from_json(record["path"]),
        Certificate.from_json(record["certificate"]),
        Seen.from_json(record["seen"]),
        float(record["base"]),
        record["target"],
        bool(record["named"]),
        arrays.get("centre"),
        arrays.get("importances"),
        scale,
        Calibration.from_arrays(arrays),
    )


def _from_version_1(arrays: Arrays, record: dict[str, Any]) -> tuple[Arrays, dict[str, Any]]:
    """Its biases were columns, and its layers ``U.i`` held neither the shortcut nor its rows."""
    layout, encoding = record["layout"], record["encoding"]
    arrays = {k: array[:, 0] if k.endswith(".bias") else array for k, array in arrays.items()}
    for i, before in enumerate(layout["states"][:-1]):
        weight, bias = arrays[f"U.{i}.weight"], arrays[f"U.{i}.bias"]
        copied = before if layout["architecture"] == "densenet" else 0
        shortcut = np.eye(copied + len(bias), arrays[f"W.{i}.weight"].shape[1])
        arrays[f"U.{i}.weight"] = np.hstack([shortcut, np.pad(weight, ((copied, 0), (0, 0)))])
        arrays[f"U.{i}.bias"] = np.pad(bias, (copied, 0))
    labels = {"low": encoding["y_low"], "high": encoding["y_high"]}
    return arrays, record | {
        "network": layout | {"outputs": 1},
        "labels": labels,
        "error_scale": None,
    }


def _names(spec: NetworkSpec, prefix: str) -> list[str]:
    return [f"{prefix}{layer.name}.{kind}" for layer in spec.layers for kind in ("weight", "bias")]


def _arrays(network: Weights, prefix: str = "") -> dict[str, Floats]:
    arrays = [array for pair in network.pairs for array in pair]
    return dict(zip(_names(network.spec, prefix), arrays, strict=True))


def _network(
    sizes: dict[str, Any], arrays: Arrays, d: int, outputs: int, prefix: str = ""
) -> Weights:
    spec = NetworkSpec.from_json(sizes)
    if (spec.d, spec.outputs) != (d, outputs):
        raise ValueError("the network does not fit the encoding and the labels")
    parts = [arrays[name] for name in _names(spec, prefix)]
    if [part.shape for part in parts] != spec.shapes:
        raise ValueError("the weights do not have the shapes that the record gives")
    flat = np.concatenate([part.ravel() for part in parts])
    if not np.isfinite(flat).all():
        raise ValueError("a weight is not finite")
    return Weights(spec, flat)


def _plain(value: Any) -> Any:
    """Return an argument as JSON holds it. A generator's state is not worth keeping."""
    if isinstance(value, np.random.RandomState | np.random.Generator):
        return None
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, list | tuple | range | set | frozenset):
        return [_plain(item) for item in value]
    finite = isinstance(value, float) and np.isfinite(value)
    return value if finite or isinstance(value, int | str) else spelling(value)
