"""How a model is called: its inputs from a user's example, and the tensors in its result."""

import inspect
import math
import types
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, fields, is_dataclass
from functools import partial
from numbers import Integral
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from dagnorm._common.errors import DagnormError, UnsupportedModelError, first_line, suggestion
from dagnorm._common.wording import argument
from dagnorm.frontends.torch import reachable
from dagnorm.network.position_classes import Shape

MAX_INPUT_SIZE = 2**28
_REMEDY = "Make it return tensors, on their own or in a tuple, dict or dataclass"
_MAY_HIDE_TENSORS = types.FunctionType | types.MethodType | partial | nn.Module | Set


@dataclass(frozen=True)
class _Slot:
    """Where an input goes among the arguments."""

    index: int


@dataclass(frozen=True)
class Signature:
    """The shape of each input without the batch axis, and the output that was chosen."""

    shapes: tuple[Shape, ...]
    examples: tuple[Tensor | None, ...]  # for an input given as a batch: see `_read_input`
    arguments: tuple[Any, ...]  # settings as they are, and a slot for each input
    keywords: tuple[str, ...]
    output: int | str | None
    rows: int  # in the example's batch, or 0 if it gives only shapes
    extents: tuple[Tensor | None, ...]  # each entry's least and greatest value in that batch

    @classmethod
    def read(
        cls, example: Any, output: int | str | None, model: nn.Module | None = None
    ) -> "Signature":
        """Read a shape, a batched tensor, or a tuple or dict of arguments that hold those.

        Anything else among a model's arguments is a setting, and is passed on as it is.
        """
        keywords = tuple(example) if isinstance(example, Mapping) else ()
        if keywords:
            items = list(example.values())
        else:
            several = isinstance(example, list | tuple) and not _is_shape(example)
            items = list(example) if several else [example]
        if model is None:
            items = [(item,) if _is_size(item) else item for item in items]
        else:
            items = _read_bare_integers(items, keywords, model)
        inputs: list[tuple[Shape, Tensor | None, int]] = []
        extents: list[Tensor | None] = []

        def slot(item: Any) -> Any:
            if _is_shape(item) or _is_batch(item) or model is None:
                inputs.append((*_read_input(item), len(item) if _is_batch(item) else 0))
                extents.append(_extent(item))
                return _Slot(len(inputs) - 1)
            if not isinstance(item, Tensor | nn.Module) and reachable.holds_tensors(item):
                raise DagnormError(
                    f"The tensors in a {type(item).__name__} cannot be taken as inputs. Pass them "
                    "in a list or dict, to a module that builds the object and calls the model."
                )
            return item

        arguments = tuple(_map_nested(item, slot) for item in items)
        if not inputs:
            raise _no_example(example)
        shapes, examples, rows = zip(*inputs, strict=True)
        return cls(shapes, examples, arguments, keywords, output, max(rows), tuple(extents))

    def name(self, index: int) -> str:
        """Return the keyword by which the model takes an input, if it has one to itself."""
        pairs = zip(self.keywords, self.arguments, strict=False)
        return next((k for k, arg in pairs if isinstance(arg, _Slot) and arg.index == index), "")

    def sample(self, tensors: Iterable[Tensor], seed: int) -> list[Tensor]:
        """Return one random row for each input, of the dtype and device of a model's tensors."""
        floats: dict[torch.dtype, Tensor] = {}  # the model's first tensor of each dtype
        for tensor in tensors:
            if tensor.is_floating_point():
                floats.setdefault(tensor.dtype, tensor)
        generator = torch.Generator().manual_seed(seed)
        rows = []
        for shape, example in zip(self.shapes, self.examples, strict=True):
            given = torch.empty(0) if example is None else example
            if example is not None and example.dtype in floats:
                like = floats[example.dtype]
            else:
                like = next(iter(floats.values()), given)
            if given.is_floating_point():
                row = torch.randn(1, *shape, generator=generator, dtype=torch.float, device="cpu")
                rows.append(row.to(like.device, like.dtype))
            else:
                rows.append(given[seed % 2][None].to(like.device))
        return rows

    def call(self, model: nn.Module, inputs: Sequence[Tensor]) -> list[Tensor]:
        """Run the model, and return the tensors of the chosen output."""

        def fill_in(item: Any) -> Any:
            if isinstance(item, _Slot):
                return inputs[item.index]
            return item.clone() if isinstance(item, Tensor) else item

        arguments = [_map_nested(argument, fill_in) for argument in self.arguments]
        try:
            named = dict(zip(self.keywords, arguments, strict=False))
            result = model(**named) if named else model(*arguments)
        except (DagnormError, MemoryError):
            raise
        except Exception as error:
            shapes = ", ".join(str(tuple(x.shape)) for x in inputs)
            has_embedding = any(isinstance(module, nn.Embedding) for module in model.modules())
            of_ids = " of valid ids, if it takes those" if has_embedding else ""
            raise DagnormError(
                f"The model fails on an input of shape {shapes} ({first_line(error)}). Give the "
                f"shape of one row without the batch axis, or a batched tensor{of_ids}."
            ) from error
        return _output_tensors(result, self.output)


def _is_size(item: object) -> bool:
    return isinstance(item, Integral) and not isinstance(item, bool)


def _is_shape(item: object) -> bool:
    return isinstance(item, list | tuple) and all(map(_is_size, item))


def _is_batch(item: Any) -> bool:
    return hasattr(item, "dtype") and getattr(item, "ndim", 0) > 0


def _map_nested(item: Any, function: Callable[[Any], Any]) -> Any:
    """Rebuild nested lists, tuples and dicts, with a function applied to what they hold."""
    if isinstance(item, Mapping) and (isinstance(item, dict) or reachable.holds_tensors(item)):
        entries = {key: _map_nested(value, function) for key, value in item.items()}
        unchanged = all(entries[key] is value for key, value in item.items())
        return item if unchanged and type(item) is not dict else entries
    if isinstance(item, list | tuple) and not _is_shape(item):
        parts = [_map_nested(part, function) for part in item]
        build = getattr(type(item), "_make", type(item))  # a named tuple has _make
        return build(parts)
    return function(item)


def _read_bare_integers(items: list[Any], keywords: Sequence[str], model: nn.Module) -> list[Any]:
    """Turn a lone integer into a shape, and refuse one that could be a size or a setting.

    Beside a tensor an integer is a setting. Beside shapes, ``forward`` must declare it as a number.
    """
    if len(items) == 1 and _is_size(items[0]):
        return [(items[0],)]
    parts: list[object] = []
    for item in items:
        _map_nested(item, parts.append)
    if any(map(_is_batch, parts)) or not any(map(_is_size, items)):
        return items
    try:
        parameters = dict(inspect.signature(model.forward).parameters)
    except ValueError:  # TorchScript
        parameters = {}
    names = list(keywords or parameters)
    for position, item in enumerate(items):
        parameter = parameters.get(names[position]) if position < len(names) else None
        if _is_size(item) and not (parameter and _is_declared_as_number(parameter)):
            raise DagnormError(
                f"The {item} in the example could be a setting or the size of an input. For an "
                f"input write ({item},). For a setting, give the inputs as batched tensors."
            )
    return items


def _is_declared_as_number(parameter: inspect.Parameter) -> bool:
    has_number_as_default = isinstance(parameter.default, int | float)
    return has_number_as_default or parameter.annotation in (int, float, "int", "float")


def _read_input(item: Any) -> tuple[Shape, Tensor | None]:
    """Return an input's shape, and what `Signature.sample` needs from a batch of it.

    For floats that is an empty tensor of their dtype. Integers, such as token ids, cannot be drawn
    at random, so two of their rows are kept.
    """
    example = None
    if _is_batch(item):
        example = torch.asarray(item[:0], copy=True, requires_grad=False).new_empty(0)
        if example.is_complex() or not (example.is_floating_point() or len(item)):
            raise _no_example(item)
        if not example.is_floating_point():
            example = _two_rows(torch.asarray(item[:2], copy=True))
        item = tuple(item.shape[1:])
    if not _is_shape(item) or min(item, default=1) < 1:
        raise _no_example(item)
    shape = tuple(int(size) for size in item)
    if math.prod(shape) > MAX_INPUT_SIZE:
        raise DagnormError(
            f"An input of shape {shape} is past the limit of {MAX_INPUT_SIZE:,} entries. "
            "Use a smaller one."
        )
    return shape, example


def _extent(item: Any) -> Tensor | None:
    """Return each entry's least and greatest value over a batch of floats."""
    if not _is_batch(item) or not len(item):
        return None
    rows = item.detach() if isinstance(item, Tensor) else torch.tensor(item.copy())
    if rows.is_meta or not rows.is_floating_point():
        return None
    return torch.stack(rows.aminmax(dim=0)).cpu()


def _two_rows(ids: Tensor) -> Tensor:
    """Return two rows of valid ids. If the given ones are equal, lower the ids above 1 by one."""
    first, second = ids[0], ids[-1]
    if torch.equal(first, second) and ids.dtype != torch.bool:
        second = torch.where(first > 1, first - 1, first)
    return torch.stack([first, second])


def _no_example(item: Any) -> DagnormError:
    return DagnormError(
        f"{item!r} is not an example input. Give a shape without the batch axis, such as "
        "(3, 224, 224), or a batched tensor of real numbers; for several inputs, a tuple or dict "
        "of those."
    )


def _output_tensors(result: Any, output: int | str | None) -> list[Tensor]:
    """Return the tensors of a result, or those of the part named ``output``."""
    parts = list(_parts(result, "", {}))
    if not parts:
        raise UnsupportedModelError(f"The model returns {type(result).__name__}. {_REMEDY}.")
    if output is not None:
        parts = _select_parts(parts, output)
    for name, part in parts:
        if not isinstance(part, Tensor):
            raise UnsupportedModelError(
                f"The model's output{f' {name!r}' if name else ''} is a {type(part).__name__}, "
                f"whose tensors cannot be counted. {_REMEDY}, or choose another part with "
                f"{argument('output')}."
            )
    return [part for _, part in parts]


def drop_empty(outputs: list[Tensor]) -> list[Tensor]:
    tensors = [tensor for tensor in outputs if tensor.numel()]
    if not tensors:
        raise UnsupportedModelError("The model's output has no entries, so there is no path.")
    return tensors


def _select_parts(parts: list[tuple[str, Any]], output: int | str) -> list[tuple[str, Any]]:
    names = [name for name, _ in parts]
    key = str(output)
    top_names = list(dict.fromkeys(name.split(".")[0] for name in names))
    is_position = key.removeprefix("-").isdecimal() and key not in top_names
    if is_position and -len(top_names) <= int(key) < len(top_names):
        key = top_names[int(key)]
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
    repeat those. ``within`` has the ids of the enclosing objects, to stop at a cycle.
    """
    seen[id(value)] = value
    kind: type = type(value)
    if isinstance(value, Tensor | Iterator) or reachable.is_infrastructure(kind):
        yield name, value
    elif isinstance(value, np.ndarray):
        if value.dtype == object and reachable.holds_tensors(value.tolist()):
            yield name, value
    elif isinstance(value, _MAY_HIDE_TENSORS):
        if reachable.holds_tensors(value):
            yield name, value
    elif not isinstance(value, type) and id(value) not in within:
        declared, within = _items_and_fields(value), {*within, id(value)}
        for key, item in declared:
            yield from _parts(item, f"{name}.{key}" if name else str(key), seen, within)
        for holder in reachable.holders(value):
            for key, item in holder.saved.items():
                if id(item) not in seen and not (declared and _is_backing_dict(item, declared)):
                    yield from _parts(item, f"{name}.{key}" if name else str(key), seen, within)


def _items_and_fields(value: Any) -> list[tuple[Any, Any]]:
    if isinstance(value, Mapping):
        return list(value.items())
    if is_dataclass(value):
        return [(part.name, getattr(value, part.name, None)) for part in fields(value)]
    if isinstance(value, list | tuple):
        return list(zip(getattr(value, "_fields", range(len(value))), value, strict=True))
    return []


def _is_backing_dict(item: Any, declared: list[tuple[Any, Any]]) -> bool:
    """Whether an attribute is the dict behind a mapping, as a ``UserDict`` has."""
    return isinstance(item, dict) and list(map(id, item.values())) == [id(v) for _, v in declared]
