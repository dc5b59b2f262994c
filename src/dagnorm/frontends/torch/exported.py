"""A ``.pt2`` file as a module that runs its graph, calling only PyTorch's own tensor operators."""

import json
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from dagnorm._common.errors import DagnormError, UnsupportedModelError, first_line
from dagnorm.io.disk import PathLike, existing_file
from dagnorm.io.program import DTYPES, Archive, read_archive, size_of

# The Python functions with which a program computes sizes. It may call no others.
_ON_SIZES: dict[str, Callable[..., Any]] = {
    **{
        f"_operator.{name}": getattr(operator, name)
        for name in ("add", "sub", "mul", "floordiv", "truediv", "mod", "neg")
    },
    **{f"_operator.{n}": getattr(operator, n) for n in ("eq", "ne", "lt", "le", "gt", "ge")},
    **{f"math.{name}": getattr(math, name) for name in ("floor", "ceil", "trunc")},
    "torch.sym_max": max,
    "torch.sym_min": min,
    "torch.sym_float": float,
    "torch.sym_int": int,
}
_KEYWORD = 2  # the schema's code for an argument that is passed by name
_FORMATS = {
    1: torch.contiguous_format,
    2: torch.channels_last,
    3: torch.channels_last_3d,
    4: torch.preserve_format,
}
_RESHAPES = "view", "reshape", "_unsafe_view", "view_copy"
_FILLS = "expand", "zeros", "ones", "full", "new_zeros", "new_ones", "new_full"


@dataclass(frozen=True)
class _Name:
    """The result of an earlier call."""

    name: str


@dataclass(frozen=True)
class _Call:
    function: Callable[..., Any]
    args: list[Any]
    kwargs: dict[str, Any]
    results: list[Any]
    path: str
    """The module that made the call."""


class _Part(nn.Module):
    """One of the model's modules. Its calls run inside it, so that layers keep their names."""

    def forward(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)


class Exported(nn.Module):
    """An exported program, which takes its tensor inputs in order, for any number of rows."""

    def __init__(self, archive: Archive) -> None:
        super().__init__()
        graph, signature = archive.module["graph"], archive.module["signature"]
        self._sizes = {
            name: tuple(map(size_of, meta["sizes"]))
            for name, meta in graph["tensor_values"].items()
            if all("as_int" in size or size["as_expr"]["hint"] for size in meta["sizes"])
        }
        self._inputs: list[str] = []
        self._stored: dict[str, str] = {}
        self._literals: dict[str, Tensor] = {}
        tied: dict[int, nn.Parameter] = {}
        for entry in signature["input_specs"]:
            ((kind, spec),) = entry.items()
            if kind == "user_input" and "as_tensor" in spec["arg"]:
                self._inputs.append(spec["arg"]["as_tensor"]["name"])
            elif kind == "tensor_constant":
                self._literals[spec["arg"]["name"]] = archive.tensors[spec[f"{kind}_name"]]
            elif kind in ("parameter", "buffer"):
                name = self._stored[spec["arg"]["name"]] = spec[f"{kind}_name"]
                (path, _, leaf), tensor = name.rpartition("."), archive.tensors[name]
                if kind == "buffer":
                    self._part(path).register_buffer(leaf, tensor, spec["persistent"])
                else:
                    weight = tied.setdefault(id(tensor), nn.Parameter(tensor, False))
                    self._part(path).register_parameter(leaf, weight)
        self._calls = [
            _read_call(node) for node in graph["nodes"] if "._assert" not in node["target"]
        ]
        for call in self._calls:
            self._part(call.path)
        given = [spec["user_output"] for spec in signature["output_specs"] if "user_output" in spec]
        self._outputs = dict(zip(_output_names(archive, len(given)), given, strict=True))
        metas = [graph["tensor_values"][name] for name in self._inputs]
        self.examples = tuple(
            torch.zeros((), dtype=DTYPES[meta["dtype"]]).expand(self._sizes[name])
            for name, meta in zip(self._inputs, metas, strict=True)
        )
        """A batch of each input, as it was exported."""
        first = metas[0]["sizes"][0] if metas and all(meta["sizes"] for meta in metas) else None
        if first is None:
            raise UnsupportedModelError("Export the model with a batch axis on every input.")
        self._fixed_rows = first.get("as_int")

    def forward(self, *inputs: Tensor) -> dict[str, Any]:
        try:
            return self._run(inputs)
        except (RuntimeError, IndexError) as error:
            if self._fixed_rows in (None, len(inputs[0])):
                raise
            raise UnsupportedModelError(
                f"The program was exported for a batch of {self._fixed_rows}, and cannot run on "
                "one row. Export the model in eval mode, with a batch of 1 or a dynamic one."
            ) from error

    def _run(self, inputs: Sequence[Tensor]) -> dict[str, Any]:
        values = self._literals | dict(zip(self._inputs, inputs, strict=True))
        for name, stored in self._stored.items():
            path, _, leaf = stored.rpartition(".")
            values[name] = getattr(self._part(path), leaf)
        for call in self._calls:
            args = self._resize_batch(call, _look_up(call.args, values), len(inputs[0]))
            kwargs = {key: _look_up(value, values) for key, value in call.kwargs.items()}
            if call.path:
                result = self._part(call.path)(call.function, *args, **kwargs)
            else:
                result = call.function(*args, **kwargs)
            _store(call.results[0] if len(call.results) == 1 else call.results, result, values)
        return {key: _look_up(_decode(it["arg"]), values) for key, it in self._outputs.items()}

    def _part(self, path: str) -> Any:
        """Return the submodule at a dotted path, and create it if it is not there yet."""
        module: Any = self
        for name in filter(None, path.split(".")):
            if name not in module._modules:
                module._modules[name] = _Part()
            module = module._modules[name]
        return module

    def _resize_batch(self, call: _Call, args: list[Any], rows: int) -> list[Any]:
        """Undo the batch size that a fixed export has written into a shape."""
        name = getattr(call.function, "__name__", "").partition(".")[0]
        if self._fixed_rows in (None, rows) or name not in _RESHAPES + _FILLS:
            return args
        at = 1 if isinstance(args[0], Tensor) else 0  # the position of the shape
        sizes = self._sizes[call.results[0].name]
        if name in _RESHAPES and math.prod(sizes) != args[0].numel():
            args[at] = [-1, *sizes[1:]]
        elif name in _FILLS and sizes[:1] == (self._fixed_rows,) and len(sizes) > 1:
            args[at] = [rows, *args[at][1:]]
        return args


def load_exported(path: PathLike) -> Exported:
    """Read a file from ``torch.export.save`` without running any code that it holds."""
    file = existing_file(path, "exported program")
    try:
        return Exported(read_archive(file))
    except DagnormError:
        raise
    except Exception as error:  # garbled JSON can raise anything
        raise DagnormError(
            f"{file} cannot be read as an exported program ({first_line(error, 150)}). Write it "
            "again with torch.export.save."
        ) from None


def _read_call(node: dict[str, Any]) -> _Call:
    target, given = node["target"], [(it, _decode(it["arg"])) for it in node["inputs"]]
    function, named = (
        _ON_SIZES.get(target),
        {it["name"]: v for it, v in given if it["kind"] == _KEYWORD},
    )
    if target.startswith("torch.ops.aten."):
        name, _, overload = target.removeprefix("torch.ops.aten.").partition(".")
        op = getattr(getattr(torch.ops.aten, name), overload)
        schema = op._schema
        on_files = any(argument.name == "filename" for argument in schema.arguments)
        function = op if schema.returns and not on_files else None  # others print or save
    if function is None:
        raise UnsupportedModelError(
            f"The program calls {target[:100]}, which is not a plain tensor operator. Name the "
            "model's own code instead, as file.py:factory."
        )
    # The stack reads "name,path,class;name,path,class", with the innermost module last.
    modules = node["metadata"].get("nn_module_stack", "").rpartition(";")[2].split(",")
    args, results = (
        [v for it, v in given if it["kind"] != _KEYWORD],
        list(map(_decode, node["outputs"])),
    )
    return _Call(function, args, named, results, modules[1] if len(modules) == 3 else "")


def _decode(argument: Any) -> Any:
    """Turn an argument's JSON, such as ``{"as_ints": [1, 2]}``, into its value."""
    if isinstance(argument, list):
        return list(map(_decode, argument))
    if not isinstance(argument, dict):
        return argument
    ((kind, value),) = argument.items()
    special: dict[str, Callable[[], Any]] = {
        "name": lambda: _Name(value),
        "as_name": lambda: _Name(value),
        "as_none": lambda: None,
        "as_float": lambda: float(value),  # infinities are text
        "as_floats": lambda: list(map(float, value)),
        "as_scalar_type": lambda: DTYPES[value],
        "as_memory_format": lambda: _FORMATS[value],
        "as_layout": lambda: torch.strided,
        "as_device": lambda: torch.device("cpu"),
        "as_graph": lambda: None,  # of a call that is then refused by name
    }
    return special[kind]() if kind in special else _decode(value)


def _look_up(argument: Any, values: dict[str, Any]) -> Any:
    if isinstance(argument, list):
        return [_look_up(item, values) for item in argument]
    return values[argument.name] if isinstance(argument, _Name) else argument


def _store(names: Any, result: Any, values: dict[str, Any]) -> None:
    if isinstance(names, _Name):
        values[names.name] = result
    elif names:
        for name, item in zip(names, result, strict=True):
            _store(name, item, values)


def _output_names(archive: Archive, count: int) -> Sequence[str]:
    """Return the outputs' names if they came as a flat dict, and otherwise their positions."""
    _, spec = json.loads(archive.module["module_call_graph"][0]["signature"]["out_spec"])
    names = json.loads(spec["context"]) if spec["type"] == "builtins.dict" else []
    return list(map(str, names if len(names) == count else range(count)))
