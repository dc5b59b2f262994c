"""Running an ONNX file under the tracer, which turns its torch calls into a DAG.

This adds only what the tracer cannot know: the names of the initializers and of the nodes, and
stand-ins for the results of the nodes that have no torch call.
"""

import math
from collections.abc import Sequence
from functools import cache
from typing import cast

import torch
from onnx import GraphProto, NodeProto
from torch import Tensor, nn

from dagnorm._common.errors import UnsupportedModelError
from dagnorm.frontends.common.moves import Value
from dagnorm.frontends.common.opening import opened_or_refused
from dagnorm.frontends.common.rerun import Rerun
from dagnorm.frontends.common.spelled import unshaped
from dagnorm.frontends.onnx.call import OnnxValue
from dagnorm.frontends.onnx.file import File
from dagnorm.frontends.onnx.graphs import node_name, operator_name
from dagnorm.frontends.onnx.interface import FileInput, integer_input_reason
from dagnorm.frontends.onnx.module import OnnxModule, Operands, Rewrite
from dagnorm.frontends.onnx.operators import BRANCH, RANDOM, refusal_reason
from dagnorm.frontends.onnx.reference import ReferenceOperator, infer_results
from dagnorm.frontends.torch import shape_only
from dagnorm.frontends.torch.operators import tensors_in
from dagnorm.frontends.torch.state import LOCK, Sandbox, observed
from dagnorm.frontends.torch.tracer import Tracer
from dagnorm.network.constants import Constant, ancestry
from dagnorm.network.dag import Dag, IntegerInput, coarsest
from dagnorm.network.ops import Concatenate, Input, Node, Origin, Refused, Softmax, Stencil

_ROLE_KEY = "pkg.torch.export.graph_signature.InputSpec.kind"  # written by PyTorch's exporter
_CANNOT_OPEN = ". It cannot be opened, as it branches, is random or has an unknown size"


@cache
def _empty_sandbox() -> Sandbox:
    """No call writes to a file's tensors, so there is no model for the sandbox to protect."""
    return Sandbox(nn.Module())


class _FileTracer(Tracer):
    """A tracer for calls that belong to no submodule. `TracedModule` names their nodes."""

    def __init__(self) -> None:
        super().__init__(_empty_sandbox(), compute=False)

    def _path(self) -> str:
        return ""

    def run(self, module: nn.Module, batches: Sequence[Tensor]) -> dict[str, list[Tensor]]:
        with observed(self._operator):
            return module(*batches)


class TracedModule(OnnxModule):
    """An `OnnxModule` whose run is recorded. Call `trace`, once."""

    def __init__(
        self,
        file: File,
        inputs: Sequence[FileInput],
        outputs: Sequence[str],
        rewrite: Rewrite | None = None,
    ) -> None:
        super().__init__(file, inputs, outputs, rewrite)
        self._tracer = _FileTracer()
        self._roles = _declared_roles(file.graph)
        self._statistics = _batch_norm_statistics(file.graph)
        self._unsized: set[str] = set()  # the names of the values whose shapes are unknown
        self._cannot_open: set[Node] = set()

    def trace(self, rows: int, *, opens: bool) -> Dag:
        """Return the DAG for a batch of some rows, or list what is in the way."""
        tracer = self._tracer
        batches, starts = [], []
        for entry in self.inputs:
            shape = entry.batch_shape(rows)
            op = Input() if entry.dtype.is_floating_point else IntegerInput()
            batches.append(shape_only.zeros(shape, entry.dtype))
            starts.append(Node(op, (), shape, Origin(entry.name, "input")))
            tracer.memory.define(batches[-1], starts[-1])
            tracer.dtypes.add(entry.dtype)
        with LOCK:
            results = tracer.run(self, batches)

        ends = []
        for name, tensors in results.items():
            for y in filter(Tensor.numel, tensors):
                ends.append(tracer.on_output(y))
                _name_new_nodes(ends[-1:], Origin(name, "output"))
        dag = Dag(starts, _join_softmax_columns(ends), dtype=coarsest(tracer.dtypes))
        dag = opened_or_refused(dag, self._obstacles(dag, opens), tracer.reruns, opens=opens)
        if not dag.outputs:
            raise UnsupportedModelError(
                f"The outputs of {self.file.path} are empty, so it has no path."
            )
        return dag

    def load_initializer(self, name: str) -> None:
        is_stored = name in self.file.initializers
        if not is_stored and any(info.name == name for info in self.file.graph.input):
            refused = Node(Refused(integer_input_reason()), (), (), Origin(name, "input"))
            self._store_unsized(name, refused)
            return
        try:
            tensor = self._tracer.unrecorded(self.file.initializer, name)
        except UnsupportedModelError as error:
            refused = Node(Refused(str(error)), (), (), Origin(name, "initializer"))
            self._store_unsized(name, refused)
            return
        self._tracer.memory.define(tensor, self._constant(name, tensor))
        self.store(name, tensor, varies=False)

    def run_node(self, node: NodeProto, operands: Operands) -> None:
        if not self._unsized.isdisjoint(node.input):
            self._pass_on_unsized(node, operands)
        elif node.op_type == "DequantizeLinear" and not self.reads_input(node):
            self._run_dequantise(node, operands)
        else:
            super().run_node(node, operands)
        results = [self.values.get(name) for name in node.output if name in self.varying]
        _name_new_nodes(self._nodes_in(results), Origin(node_name(node), node.op_type))

    def run_without_torch(
        self, node: NodeProto, operands: Operands, names: Sequence[str], reason: str
    ) -> None:
        """Store refused stand-ins, with the shapes that ONNX infers.

        With those shapes the later nodes can be traced, so that one error lists every obstacle.
        """
        sources = tuple(self._nodes_in(operands))
        inferred = {}
        if sources:
            inferred = self._tracer.unrecorded(
                infer_results, self.file, node, operands, self.varying
            )
        for index, name in enumerate(node.output):
            if not name or name not in names:
                continue
            if name not in inferred:
                refused = Node(Refused(reason), sources, ())
                self._store_unsized(name, refused)
                self._cannot_open.add(refused)
                continue
            shape, dtype = inferred[name]
            refused = Node(Refused(reason), sources, shape)
            self._store_stand_in(name, refused, dtype)
            self._tracer.reruns[refused] = self._rerun(node, operands, index)
            if reason in (BRANCH, RANDOM):
                self._cannot_open.add(refused)

    def _constant(self, name: str, tensor: Tensor) -> Constant:
        """Return an initializer as a parameter, as a buffer, or as a plain number without a name.

        Exporters store the numbers of a model's code as initializers too. Those have rank 0, or,
        if the file declares the roles of the others, one entry and no role.
        """
        is_scalar = tensor.numel() == 1 if self._roles else tensor.ndim == 0
        if is_scalar and name not in self._roles:
            is_nan = math.isnan(self._tracer.unrecorded(tensor.item))
            return Constant.of(tensor, name if is_nan else None)  # an error will name a NaN
        is_parameter = self._roles.get(name, "PARAMETER") == "PARAMETER"
        trainable = is_parameter and tensor.is_floating_point() and name not in self._statistics
        return Constant.of(tensor, name, trainable=trainable)

    def _run_dequantise(self, node: NodeProto, operands: Operands) -> None:
        """Make integer weights and their scales one parameter, under the name of the integers."""
        integers = self._read(tensors_in(operands)[0])
        self._tracer.unrecorded(super().run_node, node, operands)
        weight = self.values[node.output[0]]
        if isinstance(integers, Constant) and isinstance(weight, Tensor):
            constant = Constant.of(weight, integers.name, trainable=integers.name is not None)
            self._tracer.memory.define(weight, constant)

    def _pass_on_unsized(self, node: NodeProto, operands: Operands) -> None:
        """Judge a node by its operator's name alone, as the shape of an operand is unknown."""
        reason = refusal_reason(operator_name(node), reads_input=True)
        op = Refused(reason) if reason else Concatenate(0)  # any op that is not refused would do
        sources = tuple(self._nodes_in(operands))
        for name in filter(None, node.output):
            self._store_unsized(name, Node(op, sources, ()))

    def _store_unsized(self, name: str, node: Node) -> None:
        self._store_stand_in(name, node, torch.float32)
        self._unsized.add(name)

    def _store_stand_in(self, name: str, node: Node, dtype: torch.dtype) -> None:
        zeros = self._tracer.unrecorded(shape_only.zeros, node.shape, dtype)
        self._tracer.memory.define(zeros, node)
        self.store(name, zeros, varies=True)

    def _rerun(self, node: NodeProto, operands: Operands, result: int) -> Rerun:
        """Return how an opened network computes a result for which there is no torch call."""
        dtypes: dict[Node, torch.dtype] = {}

        def traced(operand: OnnxValue | None) -> object:
            if not isinstance(operand, Tensor):
                return operand and [traced(item) for item in operand]
            value = self._read(operand)
            if isinstance(value, Node):
                dtypes[value] = torch.float64 if operand.is_floating_point() else operand.dtype
            return value

        arguments = {str(position): traced(operand) for position, operand in enumerate(operands)}
        return Rerun(ReferenceOperator(node, self.file.opsets), arguments, dtypes, result)

    def _obstacles(self, dag: Dag, opens: bool) -> list[Node]:
        """Return the nodes that are refused even if the model may be opened."""
        obstacles = []
        for node in dag.nodes:
            if node in self._cannot_open and isinstance(node.op, Refused):
                reason = node.op.reason + _CANNOT_OPEN if opens else node.op.reason
                obstacles.append(Node(Refused(reason), (), (), node.origin))
        return obstacles

    def _read(self, tensor: Tensor) -> Value:
        return self._tracer.unrecorded(self._tracer.read, tensor)

    def _nodes_in(self, values: Operands) -> list[Node]:
        traced = map(self._read, tensors_in(values))
        return [value for value in traced if isinstance(value, Node)]


def _join_softmax_columns(ends: list[Node]) -> list[Node]:
    """Return a softmax in place of outputs that are its columns, all of them and in order.

    skl2onnx can write one output for each class. A softmax is measured only as a whole output.
    """
    columns = [unshaped(end) for end in ends]
    for position, column in enumerate(columns):
        op = column.op
        if not (isinstance(op, Stencil) and op.copies and op.taps.line.tolist() == [position]):
            return ends
    sources = {(column.inputs[0], cast(Stencil, column.op).axis) for column in columns}
    if len(sources) != 1:
        return ends
    ((source, axis),) = sources
    is_whole_softmax = isinstance(unshaped(source).op, Softmax) and source.shape[axis] == len(ends)
    return [source] if is_whole_softmax else ends


def _name_new_nodes(ends: Sequence[Node], origin: Origin) -> None:
    """Give an origin to some nodes and to those behind them, as far as they have no path yet."""
    for node in ancestry(ends, stop=lambda node: bool(node.path)):
        node.origin = origin


def _declared_roles(graph: GraphProto) -> dict[str, str]:
    """Return the role, such as ``PARAMETER`` or ``BUFFER``, of each tensor that declares one."""
    return {
        info.name: entry.value
        for info in (*graph.input, *graph.value_info)
        for entry in info.metadata_props
        if entry.key == _ROLE_KEY
    }


def _batch_norm_statistics(graph: GraphProto) -> set[str]:
    """Return the initializers that serve only as running means and variances."""
    batch_norms = [node for node in graph.node if node.op_type == "BatchNormalization"]
    statistics = {name for node in batch_norms for name in node.input[3:]}
    if statistics:  # an exporter stores equal tensors once, so a variance may be a scale too
        statistics -= {name for node in graph.node for name in node.input[:3]}
    return statistics
