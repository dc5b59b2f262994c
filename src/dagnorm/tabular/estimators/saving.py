"""A fit as the arrays and the record of a model file, and back."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict, fields, replace
from typing import Any

import numpy as np
import pandas as pd

from dagnorm._common.arrays import Floats
from dagnorm._common.errors import first_line
from dagnorm.certificates import Certificate
from dagnorm.certificates.copies import KnownRows
from dagnorm.io.disk import PathLike
from dagnorm.io.model_file import Arrays, damaged, read_model, write_model
from dagnorm.io.tables.categories import spelling
from dagnorm.io.tables.schema import Schema
from dagnorm.tabular.estimators.calibration import Calibration
from dagnorm.tabular.estimators.groups import KnownGroups
from dagnorm.tabular.estimators.migration import migrated
from dagnorm.tabular.estimators.model import ErrorScale, Fitted, Model
from dagnorm.tabular.estimators.scope import Scope
from dagnorm.tabular.features.encoding import Encoding
from dagnorm.tabular.losses import task_from_json
from dagnorm.tabular.training.path import LambdaPath
from dagnorm.tabular.training.spec import NetworkSpec
from dagnorm.tabular.training.weights import Weights

_PLAIN_FIELDS = "base", "target", "named", "ordered", "importances_notice"


def save_fit(path: PathLike, fitted: Fitted, parameters: Mapping[str, Any]) -> None:
    """Write the fit, without the traces of single rows that it holds in memory."""
    fitted = replace(
        fitted,
        seen=fitted.seen.with_noise(),
        calibration=fitted.calibration and fitted.calibration.thinned(),
        groups=fitted.groups and replace(fitted.groups, signs=None),
    )
    model, scale = fitted.model, fitted.error_scale
    arrays = {"centre": fitted.centre, "importances": fitted.importances}
    arrays |= model.network.to_arrays()
    for prefix in "scope", "calibration", "error_scale":
        if (part := getattr(fitted, prefix)) is not None:
            arrays |= {f"{prefix}.{name}": getattr(part, name) for name in _array_names(part)}
    if scale and scale.network:
        arrays |= scale.network.to_arrays("error_scale.")
    record = {
        "network": asdict(model.network.spec),
        "error_scale": scale and scale.network and asdict(scale.network.spec),
        "encoding": model.encoding.to_json(),
        "schema": fitted.schema.to_json(),
        "task": model.task.to_json(),
        "code": model.code,
        "path": fitted.path.to_json(),
        "certificate": fitted.certificate.to_json(),
        "seen": fitted.seen.to_json(),
        "groups": fitted.groups and asdict(fitted.groups),
        "parameters": _plain(parameters),
    }
    write_model(path, arrays, record | {name: getattr(fitted, name) for name in _PLAIN_FIELDS})


def load_fit(path: PathLike) -> tuple[Fitted, dict[str, Any]]:
    """Return the fit, and the arguments of the estimator that made it."""
    version, arrays, record = read_model(path)
    try:
        arrays, record = migrated(version, arrays, record)
        return _fit(arrays, record), dict(record["parameters"])
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise damaged(path, first_line(error)) from None


def _fit(arrays: Arrays, record: dict[str, Any]) -> Fitted:
    encoding, task = Encoding.from_json(record["encoding"]), task_from_json(record["task"])

    def network(name: str, outputs: int, prefix: str = "") -> Weights:
        spec = NetworkSpec.from_json(record[name])
        if (spec.d, spec.outputs) != (encoding.size, outputs):
            raise ValueError("a network does not fit the encoding and the labels")
        return Weights.from_arrays(spec, arrays, prefix)

    def part(kind: Any, prefix: str) -> dict[str, Floats]:
        return {name: arrays[f"{prefix}.{name}"] for name in _array_names(kind)}

    scope, scale, calibration = part(Scope, "scope"), None, None
    by_column = {array.shape for array in (arrays["importances"], scope["may_be_missing"])}
    by_column |= {scope["low"].shape[:-1], scope["high"].shape[:-1]}
    if by_column != {(len(encoding.columns),)} or arrays["centre"].shape != (encoding.size,):
        raise ValueError("an array does not fit the encoding")
    if task.kind == "regression":
        scale_network = record["error_scale"] and network("error_scale", 1, "error_scale.")
        scale = ErrorScale(scale_network, **part(ErrorScale, "error_scale"))
    if "calibration.scores" in arrays:
        calibration = Calibration(**part(Calibration, "calibration"))
    groups, schema = record["groups"], Schema.from_json(record["schema"])
    if [(it.name, it.kind) for it in schema.columns] != [
        (it.name, it.kind) for it in encoding.columns
    ]:
        raise ValueError("the schema does not fit the encoding")
    return Fitted(
        model=Model(encoding, task, network("network", task.outputs), record["code"]),
        schema=schema,
        path=LambdaPath.from_json(record["path"]),
        certificate=Certificate.from_json(record["certificate"]),
        seen=KnownRows.from_json(record["seen"]),
        centre=arrays["centre"],
        importances=arrays["importances"],
        scope=Scope(**scope),
        error_scale=scale,
        calibration=calibration,
        groups=groups and KnownGroups(**groups),
        **{name: record[name] for name in _PLAIN_FIELDS},
    )


def _array_names(record: Any) -> list[str]:
    return [field.name for field in fields(record) if field.name != "network"]


def _plain(value: Any) -> Any:
    """Return an argument as JSON holds it. A generator's state is not worth keeping."""
    if isinstance(value, np.random.RandomState | np.random.Generator):
        return None
    if isinstance(value, Mapping | pd.Series):
        return {str(key): _plain(item) for key, item in value.items()}
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, list | tuple | range | set | frozenset):
        return [_plain(item) for item in value]
    finite = isinstance(value, float) and np.isfinite(value)
    return value if finite or isinstance(value, int | str) else spelling(value)
