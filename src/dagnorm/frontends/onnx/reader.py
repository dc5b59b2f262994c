"""One walk over a file's nodes, for inputs of given shapes."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

import numpy as np
import onnx
import torch
from onnx import AttributeProto, GraphProto, NodeProto, TensorProto, helper
from torch import Tensor

from dagnorm._common.errors import UnsupportedModelError, first_line
from dagnorm.frontends.common import activations, moves, refusal
from dagnorm.frontends.common.moves import Value
from dagnorm.frontends.common.rerun import Rerun
from dagnorm.frontends.common.spelled import Step

# Importing these registers their rules.
from dagnorm.frontends.onnx import movements, nonlinear, products, windows  # noqa: F401
from dagnorm.frontends.onnx.call import EMPTY, FOLDS, RANDOM, RULES, OnnxCall, as_numbers, checked
from dagnorm.frontends.onnx.file import DTYPES, File, domain_of, holds_floats, in_order, require
from dagnorm.frontends.onnx.folding import fold
from dagnorm.frontends.torch.signature import MAX_INPUT_SIZE
from dagnorm.network.constants import Constant
from dagnorm.network.ops import Concatenate, Node, Origin, Refused

NEWEST_OPSET = 29  # an operator that changes after it may mean something else

_ROLE = "pkg.torch.export.graph_signature.InputSpec.kind"
_BRANCH = "a branch or loop that depends on the input cannot be followed"
_CODES = {dtype: code for code, dtype in DTYPES.items()}
_REASONS = {
    name: reason
    for reason, names in {
        _BRANCH: ("If", "Loop", "Scan"),
        refusal.STEEP: ("Sqrt", "ReduceL2", "LpPool"),
        "it rounds to integers; measure the model before it is quantised": (
            *("QuantizeLinear", "DynamicQuantizeLinear", "DequantizeLinear"),
            *("QLinearConv", "QLinearMatMul", "ConvInteger", "MatMulInteger"),
        ),
        RANDOM: (
            *("RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"),
            *("Bernoulli", "Multinomial"),
        ),
        refusal.NOT_FLOAT: ("Equal", "Not", "And", "Or", "Xor", "IsNaN", "IsInf", "NonZero"),
        refusal.JUMP: ("Hardmax", "Mod"),
        refusal.PRODUCT: ("ReduceSumSquare",),
    }.items()
    for name in names
}


class Initializers(dict[str, Value]):
    """A file's stored tensors by name, each decoded on first use."""

    def __init__(self, file: File) -> None:
        self.file = file
        self.protos = {proto.name: proto for proto in file.graph.initializer}
        graph = file.graph
        self._roles = {
            info.name: entry.value
            for info in (*graph.input, *graph.value_info)
            for entry in info.metadata_props
            if entry.key == _ROLE
        }
        self._statistics = {
            name for n in graph.node if n.op_type == "BatchNormalization" for name in n.input[3:]
        } - {name for node in graph.node for name in node.input[:3]}

    def __missing__(self, name: str) -> Value:
        require(name in self.protos, f"nothing before it defines {name!r}")
        try:
            tensor = self.file.tensor(self.protos[name])
        except UnsupportedModelError as error:
            value: Value = Node(Refused(str(error)), (), (), Origin(name, "initializer"))
        else:
            # Exporters store the plain numbers of a model's code as initializers too: of rank 0,
            # or of size 1 where the file says which ones are parameters.
            is_number = tensor.numel() == 1 if self._roles else tensor.ndim == 0
            role = self._roles.get(name, None if is_number else "PARAMETER")
            trainable = role == "PARAMETER" and name not in self._statistics
            floats = tensor.is_floating_point()
            value = Constant.of(tensor, name if role else None, trainable=trainable and floats)
        self[name] = value
        return value


class Reader:
    """Gives each name in a graph its value. What has no rule becomes a refused node."""

    def __init__(self, initializers: Initializers, inputs: Mapping[str, Node]) -> None:
        self.file, self.initializers = initializers.file, initializers
        self.values: dict[str, Any] = dict(inputs)
        self._types = {
            info.name: info.type.tensor_type.elem_type
            for info in self.file.graph.input
            if info.name in inputs
        }
        self._unknown_shape = {n for n in inputs.values() if isinstance(n.op, Refused)}
        """Nodes of unknown shape, behind which only an operator's name can be judged."""
        self.cannot_open: set[Node] = set()
        """Refused nodes at which the file cannot be opened."""
        self.reruns: dict[Node, Rerun] = {}
        self.computes_with_sizes = False
        """Whether a tensor's size, which may be the batch's, is used for more than reshaping."""
        self._sizes: set[str] = set()  # the constants that follow from such a size
        self.limit = MAX_INPUT_SIZE * max(math.prod(node.shape[:1]) for node in inputs.values())

    def __getitem__(self, name: str) -> Any:
        if name in self.values:
            return self.values[name]
        value = self.initializers[name]
        if isinstance(value, Node):
            self._unknown_shape.add(value)
        return value

    @property
    def dtypes(self) -> set[torch.dtype]:
        """The types of the tensors that depend on the input."""
        return {DTYPES[code] for code in self._types.values() if code in DTYPES}

    def walk(self, graph: GraphProto) -> None:
        for proto in in_order(graph):
            path = str(proto.name or next(iter(proto.output), ""))
            with self.file.reading(f"the {proto.op_type} node {path!r}"):
                inputs = [self[name] if name else None for name in proto.input]
                results = self._node(proto, inputs)
                self._follow_sizes(proto, inputs)
                for i, (name, value) in enumerate(zip(proto.output, results, strict=True)):
                    require(name not in self.values, f"{name!r} is defined twice")
                    if name:
                        self.values[name] = value
                    for node in _nodes([value]):
                        if node.origin is None and type(node.op) in (Refused, Step):
                            self.reruns[node] = self._rerun(proto, inputs, i)
                        moves.label(node, path, proto.op_type)

    def translate(self, call: OnnxCall, proto: NodeProto, inputs: list[Any]) -> Any:
        """Apply an operator's rule."""
        if call.name == "If" and not _nodes(inputs):
            branch = call["then_branch" if np.all(as_numbers(inputs[0])) else "else_branch"]
            self.initializers.protos.update((proto.name, proto) for proto in branch.initializer)
            self.walk(branch)
            if any(info.name in self._sizes for info in branch.output):
                self._sizes.update(proto.output)
            return tuple(self[info.name] for info in branch.output)
        if not _nodes(inputs) and (call.name in FOLDS or call.name in RULES):
            return fold(call, *inputs)
        if call.name in RULES:
            if call.name not in ("Concat", "Shape") and not all(n.size for n in _nodes(inputs)):
                raise UnsupportedModelError(EMPTY)
            return RULES[call.name](call, *inputs)
        if _is_registered(proto):
            return activations.activation(call.name.lower(), *inputs)
        raise UnsupportedModelError(_reason(proto))

    def _follow_sizes(self, proto: NodeProto, inputs: list[Any]) -> None:
        if proto.op_type in ("Shape", "Size"):
            self._sizes.update(proto.output)
        elif self._sizes.intersection(proto.input):
            if not _nodes(inputs) and proto.op_type != "If":
                self._sizes.update(proto.output)
            elif proto.op_type not in ("Reshape", "Expand", "Resize"):
                self.computes_with_sizes = True

    def _node(self, proto: NodeProto, inputs: list[Any]) -> Sequence[Any]:
        nodes, name = _nodes(inputs), _name(proto)
        if self._unknown_shape.intersection(nodes):
            passes = name in RULES or name == "ConstantOfShape" or _is_registered(proto)
            op = Concatenate(0) if passes else Refused(_reason(proto))
            results: Sequence[Any] = [Node(op, tuple(nodes), ()) for _ in proto.output]
            self._unknown_shape.update(results)
            return results
        try:
            call = self._call(proto)
            result = self.translate(call, proto, inputs)
            results = result if isinstance(result, tuple) else (result,)
            for node in _nodes(results):
                checked(node.shape, self.limit)
        except UnsupportedModelError as error:
            return self._refused(proto, inputs, str(error), 0)
        for name, value in zip(proto.output, results, strict=False):
            if _nodes([value]):
                self._types[name] = self._result_type(call, proto, inputs)
        if len(results) < len(proto.output):
            reason = "only its first result can be followed"
            return [*results, *self._refused(proto, inputs, reason, len(results))]
        return results

    def _result_type(self, call: OnnxCall, proto: NodeProto, inputs: list[Any]) -> int:
        if call.name.startswith(("Greater", "Less")):
            return TensorProto.BOOL
        like = 1 if call.name in ("Where", "CastLike") else 0
        if isinstance(inputs[like], Constant):
            return TensorProto.FLOAT if call.name == "If" else _CODES[inputs[like].example.dtype]
        return int(call["to"] or self._types.get(proto.input[like], TensorProto.FLOAT))

    def _rerun(self, proto: NodeProto, inputs: list[Any], result: int) -> Rerun:
        dtypes: dict[Node, torch.dtype] = {}
        for name, value in zip(proto.input, inputs, strict=True):
            dtype = DTYPES.get(self._types.get(name, 0), torch.float64)
            dtypes |= dict.fromkeys(
                _nodes([value]), torch.float64 if dtype.is_floating_point else dtype
            )
        arguments = {str(i): value for i, value in enumerate(inputs)}
        return Rerun(ReferenceOperator(proto, self.file.opsets), arguments, dtypes, result)

    def _call(self, proto: NodeProto) -> OnnxCall:
        """Check a node against its operator's schema, and fill in the default attributes."""
        domain, name = domain_of(proto.domain), _name(proto)
        require(domain in self.file.opsets, f"the file has no opset for the domain {domain!r}")
        schema, attributes = _schema(proto.op_type, self.file.opsets[domain], domain), {}
        if schema is None and (not domain or name not in RULES):
            raise UnsupportedModelError(_reason(proto))
        if schema is not None:
            if schema.since_version > NEWEST_OPSET:
                raise UnsupportedModelError(
                    f"its form is newer than opset {NEWEST_OPSET}; export with that one or an older"
                )
            fits = schema.min_input <= len(proto.input) <= schema.max_input
            require(fits and proto.output, "it has too few or too many inputs or outputs")
            declared = schema.attributes
            given = {key: d.default_value for key, d in declared.items() if d.default_value.type}
            for setting in proto.attribute:
                valid = setting.name in declared and setting.type == int(
                    declared[setting.name].type
                )
                require(valid, f"it has no attribute {setting.name!r} of that type")
                given[setting.name] = setting
            attributes = {key: self._attribute(setting) for key, setting in given.items()}
            for key, value in attributes.items():
                if isinstance(value, float) and math.isnan(value) and key != "replaced_value_float":
                    raise UnsupportedModelError(f"its {key} is NaN")
        types = (self._types[name] for name in proto.input if name in self._types)
        dtype = DTYPES[next(filter(holds_floats, types), TensorProto.FLOAT)]
        version = schema.since_version if schema else 1
        return OnnxCall(name, version, attributes, len(proto.output), dtype)

    def _attribute(self, setting: AttributeProto) -> Any:
        value = helper.get_attribute_value(setting)
        if isinstance(value, TensorProto):
            return self.file.tensor(value)
        if isinstance(value, float):
            return float(str(np.float32(value)))  # the 0.01 that was meant, not 0.009999999776
        return value.decode() if isinstance(value, bytes) else value

    def _refused(self, proto: NodeProto, inputs: list[Any], reason: str, first: int) -> list[Node]:
        """Return stand-ins for the outputs from ``first`` on, with shapes where ONNX can tell.

        The shapes let the rules judge the nodes behind, so that one error lists every obstacle.
        """
        nodes, results = tuple(_nodes(inputs)), []
        inferred = self._inferred(proto, inputs) if nodes else {}
        for name in proto.output[first:]:
            tensor = inferred.get(name, onnx.TypeProto()).tensor_type
            shape = tuple(dim.dim_value for dim in tensor.shape.dim)
            # An open size reads as 0, and the node must not then pass for an empty one.
            sized = tensor.HasField("shape") and min(shape, default=1) > 0
            sized = sized and math.prod(shape) <= self.limit
            results.append(Node(Refused(reason), nodes, shape if sized else ()))
            self._types[name] = tensor.elem_type
            if not sized:
                self._unknown_shape.add(results[-1])
            if not sized or reason in (_BRANCH, RANDOM):
                self.cannot_open.add(results[-1])
        return results

    def _inferred(self, proto: NodeProto, inputs: list[Any]) -> dict[str, onnx.TypeProto]:
        domain = domain_of(proto.domain)
        with suppress(Exception):  # whatever stops the inference, the shapes are just unknown
            types, data = {}, {}
            for name, value in filter(all, zip(proto.input, inputs, strict=True)):
                if isinstance(value, Node):
                    types[name] = helper.make_tensor_type_proto(self._types[name], value.shape)
                    continue
                types[name] = helper.make_tensor_type_proto(
                    _CODES[value.example.dtype], value.shape
                )
                if value.example.dtype == torch.int64 and len(value.shape) < 2:
                    data[name] = onnx.numpy_helper.from_array(value.example.numpy())
            schema = onnx.defs.get_schema(proto.op_type, self.file.opsets[domain], domain)
            return onnx.shape_inference.infer_node_outputs(schema, proto, types, data)
        return {}


@cache
def _schema(op_type: str, opset: int, domain: str) -> Any:
    try:
        return onnx.defs.get_schema(op_type, opset, domain)
    except onnx.defs.SchemaError:
        return None


def _name(proto: NodeProto) -> str:
    return f"{domain_of(proto.domain)}.{proto.op_type}".removeprefix(".")


def _reason(proto: NodeProto) -> str:
    return _REASONS.get(_name(proto)) or refusal.reason_for(proto.op_type)


def _is_registered(proto: NodeProto) -> bool:
    """Whether a user has given a rule to the torch function of this name, such as ``atan``."""
    plain = not proto.attribute and len(proto.input) == 1
    return plain and activations.is_activation(_name(proto).lower())


def _nodes(values: Sequence[Any]) -> list[Node]:
    flat = (item for value in values for item in (value if isinstance(value, list) else [value]))
    return [item for item in flat if isinstance(item, Node)]


@dataclass(frozen=True)
class ReferenceOperator:
    """One node, as the onnx package's own NumPy implementation computes it, in float64."""

    proto: NodeProto
    opsets: Mapping[str, int]
    keywords: Sequence[str] = ()

    @cached_property
    def _evaluator(self) -> Any:
        from onnx.reference import ReferenceEvaluator

        return ReferenceEvaluator(self.proto, opsets=dict(self.opsets))

    def results(self, *args: Any, **_: Any) -> list[Tensor]:
        given = {name: _array(x) for name, x in zip(self.proto.input, args, strict=True) if name}
        try:
            with np.errstate(all="ignore"):
                arrays = self._evaluator.run([name for name in self.proto.output if name], given)
            found = iter(torch.from_numpy(np.array(array)) for array in arrays)
            return [next(found) if name else torch.empty(0) for name in self.proto.output]
        except Exception as error:
            raise UnsupportedModelError(
                f"The {self.proto.op_type} node {self.proto.name!r} cannot be run to check the "
                f"opened network ({first_line(error)}). Export the model with a batch of 1."
            ) from None


def _array(x: Any) -> Any:
    if isinstance(x, list):
        return [_array(item) for item in x]
    return (x.double() if x.is_floating_point() else x).detach().numpy()
