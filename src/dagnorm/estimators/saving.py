"""A fit as the arrays and the record of a model file, and back."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import numpy as np
import torch

from dagnorm.certificates import Certificate
from dagnorm.errors import first_line
from dagnorm.estimators.fitting import Fitted
from dagnorm.estimators.model import Model
from dagnorm.estimators.path import LambdaPath
from dagnorm.estimators.seen import Seen
from dagnorm.files.disk import PathLike
from dagnorm.files.model_file import Arrays, damaged, read_model, write_model
from dagnorm.tables.cells import spelling
from dagnorm.tables.encoding import Encoding
from dagnorm.trainer.spec import NetworkSpec
from dagnorm.trainer.stack import Stack


def save_fit(path: PathLike, fitted: Fitted, parameters: Mapping[str, Any]) -> None:
    model, layout = fitted.model, fitted.model.network.layout
    tensors = [tensor[0].numpy() for pair in model.network.pairs for tensor in pair]
    record = {
        "layout": asdict(layout),
        "encoding": model.encoding.to_json(),
        "code": model.code,
        "path": fitted.path.to_json(),
        "certificate": fitted.certificate.to_json(),
        "seen": asdict(fitted.seen),
        "base": fitted.base,
        "target": fitted.target,
        "named": fitted.named,
        "parameters": _plain(parameters),
    }
    write_model(path, dict(zip(_names(layout), tensors, strict=True)), record)


def load_fit(path: PathLike) -> tuple[Fitted, dict[str, Any]]:
    """Return the fit, and the arguments of the estimator that made it."""
    arrays, record = read_model(path)
    try:
        encoding = Encoding.from_json(record["encoding"])
        network = _network(NetworkSpec.from_json(record["layout"]), arrays)
        if network.layout.d != encoding.size:
            raise ValueError("the encoding does not fit the network")
        fitted = Fitted(
            Model(encoding, network, record["code"]),
            LambdaPath.from_json(record["path"]),
            Certificate.from_json(record["certificate"]),
            Seen.from_json(record["seen"]),
            float(record["base"]),
            record["target"],
            bool(record["named"]),
        )
        return fitted, dict(record["parameters"])
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise damaged(path, first_line(error)) from None


def _names(layout: NetworkSpec) -> list[str]:
    return [f"{layer.name}.{kind}" for layer in layout.layers for kind in ("weight", "bias")]


def _network(layout: NetworkSpec, arrays: Arrays) -> Stack:
    tensors = [arrays[name] for name in _names(layout)]
    if [tensor.shape for tensor in tensors] != layout.shapes:
        raise ValueError("the weights do not have the shapes that the layout gives")
    flat = np.concatenate([tensor.ravel() for tensor in tensors])
    if not np.isfinite(flat).all():
        raise ValueError("a weight is not finite")
    return Stack(layout, torch.from_numpy(flat)[None])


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
