"""Writing an ONNX graph by running NumPy code on `OnnxTensor`s. onnx is imported only on use."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

_OPSETS = {"": 20, "ai.onnx.ml": 3}
_IR_VERSION = 9  # the oldest that has those opsets, so that old runtimes take the file
_OPERATORS = {
    np.absolute: "Abs",
    np.add: "Add",
    np.bitwise_and: "And",
    np.bitwise_or: "Or",
    np.divide: "Div",
    np.equal: "Equal",
    np.exp: "Exp",
    np.floor: "Floor",
    np.greater: "Greater",
    np.isnan: "IsNaN",
    np.less: "Less",
    np.less_equal: "LessOrEqual",
    np.matmul: "MatMul",
    np.maximum: "Max",
    np.minimum: "Min",
    np.multiply: "Mul",
    np.power: "Pow",
    np.subtract: "Sub",
}


class OnnxTensor(NDArrayOperatorsMixin):
    """A float64 or boolean matrix in a graph, with one row for each row of the table.

    It takes the functions in ``_OPERATORS`` and their Python operators; ``%``; NumPy's ``where``,
    ``clip``, ``hstack`` and ``add.reduceat``; a choice of columns; and its own three reductions.
    """

    def __init__(self, graph: GraphWriter, name: str) -> None:
        self.graph, self.name = graph, name

    def __array_ufunc__(self, ufunc: Any, method: str, *operands: Any, **_: Any) -> Any:
        graph = self.graph
        if method == "reduceat":  # the sums of runs of columns, as differences of running sums
            totals = graph.op("CumSum", graph.op("Pad", self, [0, 1, 0, 0]), 1)
            return totals[:, [*operands[1][1:], -1]] - totals[:, operands[1]]
        if ufunc is np.remainder:  # ONNX gives a negative number a negative remainder
            signed: Any = graph.op("Mod", self, float(operands[1]), fmod=1)
            return np.where(signed < 0, signed + operands[1], signed)
        return graph.op(_OPERATORS[ufunc], *(graph.operand(it, ufunc) for it in operands))

    def __array_function__(self, function: Any, _: Any, given: Any, named: Any) -> Any:
        if function is np.clip:
            return np.minimum(np.maximum(given[0], given[1]), given[2])
        if function is np.hstack:
            return self.graph.op("Concat", *given[0], axis=1)
        if function is np.where:
            return self.graph.op("Where", *(self.graph.operand(it, function) for it in given))
        return NotImplemented

    def __getitem__(self, index: tuple[slice, Any]) -> OnnxTensor:
        columns = index[1]
        chosen = range(columns.start, columns.stop) if isinstance(columns, slice) else columns
        return self.graph.op("Gather", self, np.array(chosen, np.int64), axis=1)

    def sum(self, axis: int, keepdims: bool) -> OnnxTensor:
        return self.graph.op("ReduceSum", self, [axis], keepdims=keepdims)

    def max(self, axis: int, keepdims: bool) -> OnnxTensor:
        return self.graph.op("ReduceMax", self, [axis], keepdims=keepdims)

    def argmax(self, axis: int, keepdims: bool) -> OnnxTensor:
        return self.graph.cast(self.graph.op("ArgMax", self, axis=axis, keepdims=keepdims), float)


class GraphWriter:
    """Collects the nodes of a graph. It gives no tensor one of the ``reserved`` names."""

    def __init__(self, reserved: Iterable[str]) -> None:
        import onnx

        self._onnx, self._graph = onnx, onnx.GraphProto(name="dagnorm")
        self._taken = {"", *reserved}
        self._columns: dict[float, OnnxTensor] = {}
        self.metadata: dict[str, str] = {}

    def input(self, name: str, kind: type, meaning: str) -> OnnxTensor:
        """Declare an input shaped (rows, 1). ONNX has no empty name."""
        name = name or self._fresh("unnamed")
        self._graph.input.append(self._info(name, kind, [1], meaning))
        return OnnxTensor(self, name)

    def op(self, operator: str, *operands: Any, **attributes: Any) -> OnnxTensor:
        """Add a node. An operand that is not a tensor becomes a constant."""
        inputs = [x.name if isinstance(x, OnnxTensor) else self._constant(x) for x in operands]
        name = self._node(operator, inputs, f"{operator}_{len(self._graph.node)}", attributes)
        return OnnxTensor(self, name)

    def operand(self, value: Any, function: Any) -> Any:
        """Prepare a NumPy operand: numbers become float64, and a lone number a whole column.

        onnxruntime rounds a lone constant to float32 when it simplifies a graph, and then drops
        an Add of 1e-50 or a Mul by 1 + 1e-10. It leaves a column alone.
        """
        if isinstance(value, OnnxTensor):
            return value
        value = np.asarray(value)
        if value.dtype == bool:
            return value
        if value.size == 1 and function is not np.matmul:
            return self.column_of(float(value.item()))
        return value.astype(np.float64)

    def column_of(self, number: float) -> OnnxTensor:
        """Return a tensor shaped (rows, 1) that holds this number in every row."""
        if number not in self._columns:
            shape = self.op("Shape", OnnxTensor(self, self._graph.input[0].name))
            self._columns[number] = self.op("Expand", number, shape)
        return self._columns[number]

    def cast(self, tensor: OnnxTensor, kind: Any) -> OnnxTensor:
        return self.op("Cast", tensor, to=self._type(kind))

    def pick(self, choices: Any, positions: OnnxTensor) -> OnnxTensor:
        """Return the entry of ``choices`` at each row's position."""
        return self.op("Gather", choices, self.op("Squeeze", self.cast(positions, np.int64), [1]))

    def output(
        self, name: str, value: OnnxTensor, kind: type, row: list[int], meaning: str
    ) -> None:
        """Declare an output, whose shape after the rows is ``row``."""
        name = self._node("Identity", [value.name], name, {})
        self._graph.output.append(self._info(name, kind, row, meaning))

    def to_bytes(self) -> bytes:
        helper = self._onnx.helper
        model = helper.make_model(
            self._graph,
            ir_version=_IR_VERSION,
            opset_imports=[helper.make_opsetid(*opset) for opset in _OPSETS.items()],
            producer_name="dagnorm",
        )
        helper.set_model_props(model, self.metadata)
        return bytes(model.SerializeToString())

    def _node(self, operator: str, inputs: list[str], name: str, attributes: Any) -> str:
        name = self._fresh(name)
        self._graph.node.append(self._onnx.helper.make_node(operator, inputs, [name], **attributes))
        return name

    def _constant(self, value: Any) -> str:
        array, name = np.asarray(value), self._fresh(f"constant_{len(self._graph.initializer)}")
        array = array.astype(object) if array.dtype.kind == "U" else array
        self._graph.initializer.append(self._onnx.numpy_helper.from_array(array, name))
        return name

    def _info(self, name: str, kind: type, row: Sequence[int], meaning: str) -> Any:
        shape: Any = ["rows", *row]
        return self._onnx.helper.make_tensor_value_info(name, self._type(kind), shape, meaning)

    def _type(self, kind: Any) -> int:
        return self._onnx.helper.np_dtype_to_tensor_dtype(np.dtype(object if kind is str else kind))

    def _fresh(self, name: str) -> str:
        while name in self._taken:
            name += "_"
        self._taken.add(name)
        return name
