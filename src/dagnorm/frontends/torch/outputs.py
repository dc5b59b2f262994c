"""The tensors in a model's result, wherever they lie."""

import types
from collections.abc import Iterator, Mapping, Set
from dataclasses import fields, is_dataclass
from functools import partial
from typing import Any

from torch import Tensor, nn

from dagnorm.errors import DagnormError, UnsupportedModelError, suggestion
from dagnorm.frontends.torch import reachable
from dagnorm.wording import argument

_REMEDY = "Make it return tensors, on their own or in a tuple, dict or dataclass"
_UNSETTLED = types.FunctionType | types.MethodType | partial | nn.Module | Set


def chosen_tensors(result: Any, output: int | str | None) -> list[Tensor]:
    """Return the tensors of a result, or those of the part named ``output``."""
    parts = list(_parts(result, "", {}))
    if not parts:
        raise UnsupportedModelError(f"The model returns {type(result).__name__}. {_REMEDY}.")
    if output is not None:
        parts = _chosen(parts, output)
    for name, part in parts:
        if not isinstance(part, Tensor):
            raise UnsupportedModelError(
                f"The model's output{f' {name!r}' if name else ''} is a {type(part).__name__}, "
                f"whose tensors cannot be counted. {_REMEDY}, or choose another part with "
                f"{argument('output')}."
            )
    return [part for _, part in parts]


def with_entries(outputs: list[Tensor]) -> list[Tensor]:
    tensors = [tensor for tensor in outputs if tensor.numel()]
    if not tensors:
        raise UnsupportedModelError("The model's output has no entries, so there is no path.")
    return tensors


def _chosen(parts: list[tuple[str, Any]], output: int | str) -> list[tuple[str, Any]]:
    names = [name for name, _ in parts]
    key, tops = str(output), list(dict.fromkeys(name.split(".")[0] for name in names))
    is_position = key.removeprefix("-").isdecimal() and key not in tops
    if is_position and -len(tops) <= int(key) < len(tops):
        key = tops[int(key)]
    chosen = [(name, part) for name, part in parts if f"{name}.".startswith(f"{key}.")]
    if not chosen:
        raise DagnormError(
            f"The model has no output {output!r}.{suggestion(key, names)} "
            f"Choose from: {', '.join(name or '0' for name in names)}."
        )
    return chosen


def _parts(
    value: Any, name: str, seen: dict[int, Any], within: Set[int] = frozenset()
) -> Iterator[tuple[str, Any]]:
    """Yield each tensor, and each object that may make or hide some, with its dotted name.

    Items and fields count each time they occur. Other attributes count once, as they often
    repeat those.
    """
    seen[id(value)] = value
    if isinstance(value, Tensor | Iterator) or reachable.is_machinery(type(value)):
        yield name, value
    elif isinstance(value, _UNSETTLED):
        if reachable.holds_tensors(value):
            yield name, value
    elif not isinstance(value, type) and id(value) not in within:
        declared, within = _declared(value), {*within, id(value)}
        for key, item in declared:
            yield from _parts(item, f"{name}.{key}" if name else str(key), seen, within)
        for store in reachable.stores(type(value)):
            for key, item in store.read(value).items():
                if id(item) not in seen and not (declared and _repeats(item, declared)):
                    yield from _parts(item, f"{name}.{key}" if name else str(key), seen, within)


def _declared(value: Any) -> list[tuple[Any, Any]]:
    if isinstance(value, Mapping):
        return list(value.items())
    if is_dataclass(value):
        return [(part.name, getattr(value, part.name, None)) for part in fields(value)]
    if isinstance(value, list | tuple):
        return list(zip(getattr(value, "_fields", range(len(value))), value, strict=True))
    return []


def _repeats(item: Any, declared: list[tuple[Any, Any]]) -> bool:
    """Whether an attribute is the dict behind a mapping, as a ``UserDict`` has."""
    return isinstance(item, dict) and list(map(id, item.values())) == [id(v) for _, v in declared]
