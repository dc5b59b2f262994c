"""Running one row through a file whose batch size is written into its shapes and constants."""

import math
from collections.abc import Mapping

import torch
from onnx import NodeProto
from torch import Tensor

from dagnorm.frontends.onnx.call import OnnxCall
from dagnorm.frontends.onnx.module import Operands
from dagnorm.frontends.onnx.operators import TORCH_CALLS, Results
from dagnorm.network.position_classes import Shape

_MAY_READ_A_ROW_OF_CONSTANTS = "Add", "Sub", "Mul", "Div", "Max", "Min", "Where", "Concat"


class OneRow:
    """A `Rewrite` that takes the batch size out of the nodes that have it written in.

    ``shapes`` are those of a run on the file's own batch, which has ``rows`` rows.
    """

    def __init__(self, shapes: Mapping[str, Shape], rows: int) -> None:
        self._shapes, self._rows = shapes, rows
        self._merged_before: dict[int, int] = {}
        """For the size of an axis that the batch was merged into, the size merged ahead of it."""

    def __call__(self, node: NodeProto, call: OnnxCall, operands: Operands) -> Results | None:
        result = self._shapes.get(node.output[0])
        if result is None:
            return None
        if call.name in _MAY_READ_A_ROW_OF_CONSTANTS:
            narrowed = [self._first_row(call, operand, len(result)) for operand in operands]
            return TORCH_CALLS[call.name](call, *narrowed)

        x, before = operands[0], self._shapes.get(node.input[0])
        if not isinstance(x, Tensor) or before is None or before == x.shape:
            return None
        batch_axis = next(axis for axis, size in enumerate(before) if size != x.shape[axis])
        if call.name in ("Reshape", "Squeeze"):
            return x.reshape(self._for_one_row(result, self._moved(batch_axis, before, result)))
        if call.name == "Expand":
            return x.expand(self._for_one_row(result, batch_axis - len(before)))
        if call.name == "Resize" and len(operands) == 4 and not call["axes"]:
            sizes = torch.tensor(self._for_one_row(result, batch_axis))
            if operands[3] is not None:
                return TORCH_CALLS[call.name](call, *operands[:3], sizes)
        return None

    def _moved(self, batch_axis: int, before: Shape, after: Shape) -> int:
        """Return the batch axis after a reshape: the one with as many entries ahead of it."""
        ahead = math.prod(before[:batch_axis]) * self._merged_before.get(before[batch_axis], 1)
        axis = next(i for i in range(len(after)) if math.prod(after[: i + 1]) > ahead)
        self._merged_before[after[axis]] = ahead // math.prod(after[:axis])
        return axis

    def _for_one_row(self, shape: Shape, batch_axis: int) -> list[int]:
        sizes = list(shape)
        sizes[batch_axis] //= self._rows
        return sizes

    def _first_row(self, call: OnnxCall, operand: object, rank: int) -> object:
        """Undo the repetition of a constant for each row, as of a class token."""
        if not isinstance(operand, Tensor) or call.varies(operand):
            return operand
        has_rows = operand.ndim == rank > 1 and len(operand) == self._rows
        return operand[:1] if has_rows and (operand == operand[:1]).all() else operand
