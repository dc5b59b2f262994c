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
from dagnorm.tabular.estimators.migration import migrate
from dagnorm.tabular.estimators.model import ErrorScale, Fitted
from dagnorm.tabular.estimators.profiles import profiles_from_json
from dagnorm.tabular.estimators.scope import Scope
from dagnorm.tabular.features.encoding import Encoding
from dagnorm.tabular.targets import target_from_json
from dagnorm.tabular.training.model import Model
from dagnorm.tabular.training.path import LambdaPath
from dagnorm.tabular.training.spec import NetworkSpec
from dagnorm.tabular.training.weights import Weights

_ArrayRecord = Scope | Calibration | ErrorScale
"""The parts of a fit whose fields are stored as arrays."""


def save_fit(path: PathLike, fitted: Fitted, parameters: Mapping[str, Any]) -> None:
    """Write the fit, without the traces of single rows that it holds in memory."""
    fitted = replace(
        fitted,
        seen=fitted.seen.with_noise(),
        calibration=fitted.calibration and fitted.calibration.thin(),
        groups=fitted.groups and replace(fitted.groups, signs=None),
    )
    model, scale = fitted.model, fitted.error_scale
    arrays = {"centre": fitted.centre, "importances": fitted.importances}
    arrays |= model.network.to_arrays()
    for prefix in "scope", "calibration", "error_scale":
        part = getattr(fitted, prefix)
        if part is not None:
            for name in _array_names(type(part)):
                arrays[f"{prefix}.{name}"] = getattr(part, name)
    if scale and scale.network:
        arrays |= scale.network.to_arrays("error_scale.")
    record = {
        "network": asdict(model.network.spec),
        "error_scale": scale and scale.network and asdict(scale.network.spec),
        "encoding": model.encoding.to_json(),
        "schema": fitted.schema.to_json(),
        "task": model.target.to_json(),
        "code": model.code,
        "path": model.path.to_json(),
        "certificate": fitted.certificate.to_json(),
        "seen": fitted.seen.to_json(),
        "groups": fitted.groups and asdict(fitted.groups),
        "parameters": _as_json(parameters),
        "base": fitted.base,
        "target": fitted.target_name,
        "named": fitted.named,
        "ordered": fitted.ordered,
        "importances_notice": fitted.importances_notice,
        "profiles": fitted.profiles and [it and asdict(it) for it in fitted.profiles],
    }
    write_model(path, arrays, record)


def load_fit(path: PathLike) -> tuple[Fitted, dict[str, Any]]:
    """Return the fit, and the arguments of the estimator that made it."""
    version, arrays, record = read_model(path)
    try:
        arrays, record = migrate(version, arrays, record)
        return _read_fit(arrays, record), dict(record["parameters"])
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise damaged(path, first_line(error)) from None


def _read_fit(arrays: Arrays, record: dict[str, Any]) -> Fitted:
    """Build the fit from a file of the current version. Raise ValueError if its parts disagree."""
    encoding = Encoding.from_json(record["encoding"])
    target = target_from_json(record["task"])
    schema = Schema.from_json(record["schema"])
    columns = [(column.name, column.kind) for column in encoding.columns]
    if [(field.name, field.kind) for field in schema.columns] != columns:
        raise ValueError("the schema does not fit the encoding")

    def read_network(name: str, outputs: int, prefix: str = "") -> Weights:
        spec = NetworkSpec.from_json(record[name])
        if (spec.d, spec.outputs) != (encoding.size, outputs):
            raise ValueError("a network does not fit the encoding and the labels")
        return Weights.from_arrays(spec, arrays, prefix)

    def read_arrays(kind: type[_ArrayRecord], prefix: str) -> dict[str, Floats]:
        return {name: arrays[f"{prefix}.{name}"] for name in _array_names(kind)}

    scope = Scope(**read_arrays(Scope, "scope"))
    column_shapes = {
        arrays["importances"].shape,
        scope.may_be_missing.shape,
        scope.low.shape[:-1],
        scope.high.shape[:-1],
    }
    if column_shapes != {(len(columns),)} or arrays["centre"].shape != (encoding.size,):
        raise ValueError("an array does not fit the encoding")

    error_scale = calibration = None
    if target.kind == "regression":
        network = read_network("error_scale", 1, "error_scale.") if record["error_scale"] else None
        error_scale = ErrorScale(network, **read_arrays(ErrorScale, "error_scale"))
    if "calibration.scores" in arrays:
        calibration = Calibration(**read_arrays(Calibration, "calibration"))
    path = LambdaPath.from_json(record["path"])
    return Fitted(
        model=Model(
            encoding, target, read_network("network", target.outputs), path, record["code"]
        ),
        schema=schema,
        certificate=Certificate.from_json(record["certificate"]),
        seen=KnownRows.from_json(record["seen"]),
        base=record["base"],
        target_name=record["target"],
        named=record["named"],
        centre=arrays["centre"],
        importances=arrays["importances"],
        scope=scope,
        error_scale=error_scale,
        calibration=calibration,
        groups=KnownGroups(**record["groups"]) if record["groups"] else None,
        ordered=record["ordered"],
        importances_notice=record["importances_notice"],
        profiles=record["profiles"] and profiles_from_json(record["profiles"], encoding.columns),
    )


def _array_names(kind: type[_ArrayRecord]) -> list[str]:
    return [field.name for field in fields(kind) if field.name != "network"]


def _as_json(value: object) -> object:
    """Return an argument as JSON holds it. A generator's state is not kept."""
    if isinstance(value, np.random.RandomState | np.random.Generator):
        return None
    if isinstance(value, Mapping | pd.Series):
        return {str(key): _as_json(item) for key, item in value.items()}
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, list | tuple | range | set | frozenset):
        return [_as_json(item) for item in value]
    if isinstance(value, int | str) or (isinstance(value, float) and np.isfinite(value)):
        return value
    return spelling(value)
