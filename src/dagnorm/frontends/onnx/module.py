"""An ONNX file as a torch module."""

from collections.abc import Callable, Sequence
from typing import cast

import torch
from onnx import GraphProto, NodeProto
from torch import Tensor, nn

from dagnorm._common.errors import UnsupportedModelError
from dagnorm.frontends.onnx.call import OnnxCall, OnnxValue, read_call
from dagnorm.frontends.onnx.file import File
from dagnorm.frontends.onnx.graphs import node_name, operator_name, schedule
from dagnorm.frontends.onnx.interface import FileInput
from dagnorm.frontends.onnx.operators import TORCH_CALLS, Results, refusal_reason
from dagnorm.frontends.onnx.reference import ReferenceOperator
from dagnorm.frontends.torch.operators import tensors_in
from dagnorm.network.position_classes import Shape

Operands = list[OnnxValue | None]
"""A node's inputs in order, with None for one that is left out."""

Rewrite = Callable[[NodeProto, OnnxCall, Operands], Results | None]
"""Computes a node in place of its torch call, or returns None to leave it to that call."""

_READS_SHAPE_ONLY = "Shape", "Size"
_TAKES_A_SHAPE = "Reshape", "Expand", "Resize"


class OnnxModule(nn.Module):
    """Runs the nodes that some outputs need, each as its torch call. An instance runs once."""

    def __init__(
        self,
        file: File,
        inputs: Sequence[FileInput],
        outputs: Sequence[str],
        rewrite: Rewrite | None = None,
    ) -> None:
        super().__init__()
        self.file, self.inputs, self.outputs, self.rewrite = file, inputs, outputs, rewrite
        self.values: dict[str, OnnxValue] = {}
        self.varying: set[str] = set()
        """The names of the values that depend on the input."""
        self.shapes: dict[str, Shape] = {}
        """The shape of each tensor among those."""
        self.computes_with_sizes = False
        """Whether a tensor's size, which may be the batch's, is used for more than reshaping."""
        self._sizes: set[str] = set()  # the names of the constants that follow from such a size
        self.needed: set[str] = set()
        """The names of the results that a node or the caller will read."""

    def forward(self, *batches: Tensor) -> dict[str, list[Tensor]]:
        """Return the tensors of each output. An input without a batch axis comes as one row."""
        for entry, batch in zip(self.inputs, batches, strict=True):
            x = batch.view(entry.shape) if entry.rows is None else batch
            self.store(entry.name, x, varies=True)
        results = self._run_graph(self.file.graph, self.outputs)
        return dict(zip(self.outputs, map(tensors_in, results), strict=True))

    def store(self, name: str, value: OnnxValue, *, varies: bool) -> None:
        self.values[name] = value
        if varies:
            self.varying.add(name)
            if isinstance(value, Tensor):
                self.shapes[name] = tuple(value.shape)

    def load_initializer(self, name: str) -> None:
        self.store(name, self.file.initializer(name), varies=False)

    def run_node(self, node: NodeProto, operands: Operands) -> None:
        """Compute a node's results, and store them."""
        try:
            results = self._call_torch(node, operands)
        except UnsupportedModelError as error:
            self.run_without_torch(node, operands, node.output, str(error))
            return
        if node.op_type == "If":
            return  # `_run_branch` has stored its results
        varies = self.reads_input(node) and node.op_type not in _READS_SHAPE_ONLY
        for name, value in zip(node.output, results, strict=False):
            if name and value is not None:
                self.store(name, value, varies=varies)
        if missing := [name for name in node.output if name and name not in self.values]:
            self.run_without_torch(node, operands, missing, "only its main result can be followed")

    def run_without_torch(
        self, node: NodeProto, operands: Operands, names: Sequence[str], reason: str
    ) -> None:
        """Store some results of a node, for which there is no torch call for the given reason."""
        if self.needed.isdisjoint(names):
            return
        floats = [x.dtype for x in tensors_in(operands) if x.is_floating_point()]
        results = ReferenceOperator(node, self.file.opsets).results(*operands)
        for name, y in zip(node.output, results, strict=True):
            if name and name in names:
                if y.dtype == torch.float64 and floats:
                    y = y.to(floats[0])
                self.store(name, y, varies=True)

    def reads_input(self, node: NodeProto) -> bool:
        """Whether any operand of a node depends on the model's input."""
        names = node.input[:1] if node.op_type == "CastLike" else node.input  # the rest is a type
        return not self.varying.isdisjoint(names)

    def _value(self, name: str) -> OnnxValue:
        if name not in self.values:
            self.load_initializer(name)
        return self.values[name]

    def _run_graph(self, graph: GraphProto, outputs: Sequence[str]) -> list[OnnxValue]:
        steps = schedule(graph, outputs)
        self.needed.update(outputs, *(step.last_reads for step in steps))
        for node, last_reads in steps:
            with self.file.reading(f"the {node.op_type} node {node_name(node)!r}"):
                operands = [self._value(name) if name else None for name in node.input]
                self._follow_sizes(node)
                self.run_node(node, operands)
            for name in last_reads:
                del self.values[name]
        return [self._value(name) for name in outputs]

    def _call_torch(self, node: NodeProto, operands: Operands) -> Sequence[OnnxValue | None]:
        name = operator_name(node)
        if reason := refusal_reason(name, reads_input=self.reads_input(node)):
            raise UnsupportedModelError(reason)
        varying = [x for key, x in zip(node.input, operands, strict=True) if key in self.varying]
        call = read_call(self.file, node, tensors_in(varying))
        if name == "If":
            self._run_branch(node, call, cast(Tensor, operands[0]))
            return ()
        results = self.rewrite(node, call, operands) if self.rewrite else None
        if results is None:
            results = TORCH_CALLS[name](call, *operands)
        return results if isinstance(results, tuple) else (results,)

    def _run_branch(self, node: NodeProto, call: OnnxCall, condition: Tensor) -> None:
        """Run the branch of an If that a constant condition chooses, and store its results."""
        branch: GraphProto = call["then_branch" if call.number(condition) else "else_branch"]
        self.file.initializers.update((proto.name, proto) for proto in branch.initializer)
        inner_names = [info.name for info in branch.output]
        results = self._run_graph(branch, inner_names)
        for name, inner, value in zip(node.output, inner_names, results, strict=True):
            self.store(name, value, varies=inner in self.varying)
            if inner in self._sizes:
                self._sizes.add(name)

    def _follow_sizes(self, node: NodeProto) -> None:
        """Keep `computes_with_sizes` up to date."""
        if node.op_type in _READS_SHAPE_ONLY:
            self._sizes.update(node.output)
        elif not self._sizes.isdisjoint(node.input):
            if not self.reads_input(node) and node.op_type != "If":
                self._sizes.update(node.output)
            elif node.op_type not in _TAKES_A_SHAPE:
                self.computes_with_sizes = True
