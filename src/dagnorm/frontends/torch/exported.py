"""A ``.pt2`` file as a module that runs its graph, calling only PyTorch's own tensor operators.

The file's JSON follows ``torch._export.serde.schema``. It lists calls in order, and each of them
refers to inputs, weights and earlier results by name.
"""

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

Json = dict[str, Any]

_PYTHON_OPERATORS = (
    *("add", "sub", "mul", "floordiv", "truediv", "mod", "neg"),
    *("eq", "ne", "lt", "le", "gt", "ge"),
)
# The Python functions with which a program computes sizes. It may call no others.
_SIZE_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{f"_operator.{name}": getattr(operator, name) for name in _PYTHON_OPERATORS},
    **{f"math.{name}": getattr(math, name) for name in ("floor", "ceil", "trunc")},
    "torch.sym_max": max,
    "torch.sym_min": min,
    "torch.sym_float": float,
    "torch.sym_int": int,
}
_ATEN = "torch.ops.aten."
_KEYWORD = 2  # the schema's code for an argument that is passed by name
_MEMORY_FORMATS = {
    1: torch.contiguous_format,
    2: torch.channels_last,
    3: torch.channels_last_3d,
    4: torch.preserve_format,
}
# The operators that take a shape, in which an export may have fixed the number of rows.
_RESHAPES = "view", "reshape", "_unsafe_view", "view_copy"
_FILLS = "expand", "zeros", "ones", "full", "new_zeros", "new_ones", "new_full"


@dataclass(frozen=True)
class _Name:
    """Stands for an input, a weight or the result of an earlier call."""

    name: str


@dataclass(frozen=True)
class _Call:
    """One step of the program. Its arguments and results hold a `_Name` for each tensor."""

    function: Callable[..., Any]
    args: list[Any]
    kwargs: dict[str, Any]
    results: list[Any]
    path: str
    """The module that made the call."""


class _Submodule(nn.Module):
    """One of the model's modules. Its calls run inside it, so that layers keep their names."""

    def forward(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)


class Exported(nn.Module):
    """An exported program, which takes its tensor inputs in order, for any number of rows."""

    def __init__(self, archive: Archive) -> None:
        super().__init__()
        graph, signature = archive.module["graph"], archive.module["signature"]
        descriptions = graph["tensor_values"]
        self._shapes = _exported_shapes(descriptions)

        # The graph's inputs are of three kinds. Each is listed under its name in the graph.
        self._inputs: list[str] = []  # given by the caller
        self._literals: dict[str, Tensor] = {}  # written in the model's code
        self._state_names: dict[str, str] = {}  # parameters and buffers, with their dotted names
        self._read_inputs(signature["input_specs"], archive.tensors)

        nodes = [node for node in graph["nodes"] if "._assert" not in node["target"]]
        self._calls = [_read_call(node) for node in nodes]
        for call in self._calls:
            self._submodule(call.path)  # create it now, so that the forward changes nothing

        outputs = [
            _decode(spec["user_output"]["arg"])
            for spec in signature["output_specs"]
            if "user_output" in spec
        ]
        self._outputs = dict(zip(_output_names(archive, len(outputs)), outputs, strict=True))

        self.examples = tuple(
            torch.zeros((), dtype=DTYPES[descriptions[name]["dtype"]]).expand(self._shapes[name])
            for name in self._inputs
        )
        """A batch of each input, as it was exported."""
        if not self.examples or any(x.ndim == 0 for x in self.examples):
            raise UnsupportedModelError("Export the model with a batch axis on every input.")
        batch_size = descriptions[self._inputs[0]]["sizes"][0]
        self._fixed_rows: int | None = batch_size.get("as_int")  # None if it was left open

    def _read_inputs(self, specs: list[Json], tensors: dict[str, Tensor]) -> None:
        """Sort the graph's inputs by kind, and register the weights under their own names."""
        parameters: dict[int, nn.Parameter] = {}  # by tensor, so that tied weights stay tied
        for entry in specs:
            ((kind, spec),) = entry.items()
            if kind == "user_input" and "as_tensor" in spec["arg"]:
                self._inputs.append(spec["arg"]["as_tensor"]["name"])
            elif kind == "tensor_constant":
                self._literals[spec["arg"]["name"]] = tensors[spec["tensor_constant_name"]]
            elif kind in ("parameter", "buffer"):
                state_name = spec[f"{kind}_name"]
                self._state_names[spec["arg"]["name"]] = state_name
                path, _, attribute = state_name.rpartition(".")
                owner, tensor = self._submodule(path), tensors[state_name]
                if kind == "buffer":
                    owner.register_buffer(attribute, tensor, spec["persistent"])
                else:
                    parameters.setdefault(id(tensor), nn.Parameter(tensor, requires_grad=False))
                    owner.register_parameter(attribute, parameters[id(tensor)])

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
        for name, state_name in self._state_names.items():
            path, _, attribute = state_name.rpartition(".")
            values[name] = getattr(self._submodule(path), attribute)
        for call in self._calls:
            args = self._resize_batch(call, _look_up(call.args, values), len(inputs[0]))
            kwargs = {key: _look_up(value, values) for key, value in call.kwargs.items()}
            if call.path:
                result = self._submodule(call.path)(call.function, *args, **kwargs)
            else:
                result = call.function(*args, **kwargs)
            names = call.results[0] if len(call.results) == 1 else call.results
            _store(names, result, values)
        return {key: _look_up(output, values) for key, output in self._outputs.items()}

    def _submodule(self, path: str) -> nn.Module:
        """Return the submodule at a dotted path, and create it if it is not there yet."""
        module: nn.Module = self
        for name in filter(None, path.split(".")):
            child = module._modules.get(name)
            if child is None:
                child = module._modules[name] = _Submodule()
            module = child
        return module

    def _resize_batch(self, call: _Call, args: list[Any], rows: int) -> list[Any]:
        """Undo the batch size that a fixed export has written into a shape."""
        name = getattr(call.function, "__name__", "").partition(".")[0]
        if self._fixed_rows in (None, rows) or name not in _RESHAPES + _FILLS:
            return args
        shape_at = 1 if isinstance(args[0], Tensor) else 0
        exported = self._shapes[call.results[0].name]
        if name in _RESHAPES and math.prod(exported) != args[0].numel():
            args[shape_at] = [-1, *exported[1:]]
        elif name in _FILLS and len(exported) > 1 and exported[0] == self._fixed_rows:
            args[shape_at] = [rows, *args[shape_at][1:]]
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


def _exported_shapes(descriptions: Json) -> dict[str, tuple[int, ...]]:
    """Return each tensor's shape at the export, unless it depends on the input's values."""
    return {
        name: tuple(map(size_of, description["sizes"]))
        for name, description in descriptions.items()
        if all("as_int" in size or size["as_expr"]["hint"] for size in description["sizes"])
    }


def _read_call(node: Json) -> _Call:
    function = _allowed_function(node["target"])
    args, kwargs = [], {}
    for argument in node["inputs"]:
        value = _decode(argument["arg"])
        if argument["kind"] == _KEYWORD:
            kwargs[argument["name"]] = value
        else:
            args.append(value)
    return _Call(function, args, kwargs, _decode(node["outputs"]), _caller_path(node))


def _allowed_function(target: str) -> Callable[..., Any]:
    """Return the function that a node names, if it only computes with tensors or their sizes."""
    if target in _SIZE_FUNCTIONS:
        return _SIZE_FUNCTIONS[target]
    if target.startswith(_ATEN):
        name, _, overload = target.removeprefix(_ATEN).partition(".")
        op = getattr(getattr(torch.ops.aten, name), overload)
        opens_file = any(argument.name == "filename" for argument in op._schema.arguments)
        if op._schema.returns and not opens_file:  # one that returns nothing may print or save
            return op
    raise UnsupportedModelError(
        f"The program calls {target[:100]}, which is not a plain tensor operator. Name the "
        "model's own code instead, as file.py:factory."
    )


def _caller_path(node: Json) -> str:
    """Return the dotted path of the module that made a call."""
    # The stack reads "name,path,class;name,path,class", with the innermost module last.
    stack = node["metadata"].get("nn_module_stack", "")
    innermost = stack.split(";")[-1].split(",")
    return innermost[1] if len(innermost) == 3 else ""


def _decode(argument: Any) -> Any:
    """Turn an argument's JSON, such as ``{"as_ints": [1, 2]}``, into its value."""
    if isinstance(argument, list):
        return list(map(_decode, argument))
    if not isinstance(argument, dict):
        return argument
    ((kind, value),) = argument.items()
    match kind:
        case "name" | "as_name":
            return _Name(value)
        case "as_none":
            return None
        case "as_float":
            return float(value)  # infinities are text
        case "as_floats":
            return list(map(float, value))
        case "as_scalar_type":
            return DTYPES[value]
        case "as_memory_format":
            return _MEMORY_FORMATS[value]
        case "as_layout":
            return torch.strided
        case "as_device":
            return torch.device("cpu")
    return _decode(value)


def _look_up(argument: Any, values: dict[str, Any]) -> Any:
    """Return an argument with the value of each `_Name` in its place."""
    if isinstance(argument, list):
        return [_look_up(item, values) for item in argument]
    return values[argument.name] if isinstance(argument, _Name) else argument


def _store(names: Any, result: Any, values: dict[str, Any]) -> None:
    """Keep a result under its name, or each part of it under a list of names."""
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
