"""Writing an ONNX graph one operator at a time. The onnx package is imported only on use."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

_OPSETS = {"": 17, "ai.onnx.ml": 3}
_IR_VERSION = 8  # the oldest that has those opsets, so that old runtimes take the file


class GraphWriter:
    """Tensors are known by name. No name that it makes is one of the ``reserved``."""

    def __init__(self, reserved: Iterable[str]) -> None:
        import onnx

        self._onnx, self._graph = onnx, onnx.GraphProto(name="dagnorm")
        self._taken = {"", *reserved}
        self.metadata: dict[str, str] = {}

    def input(self, name: str, kind: type, meaning: str) -> str:
        """Declare an input shaped (rows, 1). ONNX has no empty name."""
        name = name or self._fresh("unnamed")
        self._graph.input.append(self._info(name, kind, [1], meaning))
        return name

    def op(self, operator: str, *operands: Any, **attributes: Any) -> str:
        """Add a node. An operand that is not a tensor's name becomes a constant."""
        inputs = [x if isinstance(x, str) else self._constant(x) for x in operands]
        return self._node(operator, inputs, f"{operator}_{len(self._graph.node)}", attributes)

    def output(self, name: str, tensor: str, kind: type, row: Sequence[int], meaning: str) -> None:
        name = self._node("Identity", [tensor], name, {})
        self._graph.output.append(self._info(name, kind, row, meaning))

    def serialised(self) -> bytes:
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
        helper = self._onnx.helper
        code = helper.np_dtype_to_tensor_dtype(np.dtype(object if kind is str else kind))
        return helper.make_tensor_value_info(name, code, ["rows", *row], meaning)

    def _fresh(self, name: str) -> str:
        while name in self._taken:
            name += "_"
        self._taken.add(name)
        return name
