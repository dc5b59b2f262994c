"""From a file's batch to one row of it, which is what a `Network` describes.

The file is read twice: as it is, on several rows, and then on one. The first reading gives the
shapes that an exporter has fixed, and the two together show whether rows are kept apart.
"""

import math
from collections.abc import Mapping
from typing import Any

import torch
from onnx import NodeProto

from dagnorm.errors import UnsupportedModelError
from dagnorm.frontends.common import moves
from dagnorm.frontends.onnx.call import OnnxCall
from dagnorm.frontends.onnx.movements import expand, reshape
from dagnorm.frontends.onnx.reader import Reader
from dagnorm.frontends.torch.rows import may_mix_rows
from dagnorm.network.constants import Constant
from dagnorm.network.dag import Dag, IntegerInput
from dagnorm.network.ops import Node, Refused
from dagnorm.network.position_classes import Shape


class OneRow(Reader):
    """Reads one row of a file whose batch size is written into its shapes and constants."""

    def __init__(self, batch: Reader, rows: int, inputs: Mapping[str, Node]) -> None:
        super().__init__(batch.initializers, inputs)
        self._batch, self._rows = batch, rows
        self._leading: dict[int, int] = {}
        """For the size of an axis that the batch was merged into, the size of what precedes it."""

    def translate(self, call: OnnxCall, proto: NodeProto, inputs: list[Any]) -> Any:
        x, result = next(iter(inputs), None), self._batch.values.get(proto.output[0])
        if not isinstance(result, Node):
            return super().translate(call, proto, inputs)
        if isinstance(x, Node) and (before := self._batch[proto.input[0]].shape) != x.shape:
            axis = next(i for i, size in enumerate(before) if size != x.shape[i])
            if call.name in ("Reshape", "Squeeze"):
                # The batch stays on the axis that has as many entries before it.
                outer = math.prod(before[:axis]) * self._leading.get(before[axis], 1)
                ends = range(1, len(result.shape) + 1)
                axis = next(end - 1 for end in ends if math.prod(result.shape[:end]) > outer)
                self._leading[result.shape[axis]] = outer // math.prod(result.shape[:axis])
                return reshape(x, self._narrowed(result.shape, axis))
            if call.name == "Expand":
                return expand(x, self._narrowed(result.shape, axis - len(before)))
            if call.name == "Resize" and len(inputs) == 4 and inputs[3] and not call["axes"]:
                inputs[3] = Constant.of(torch.tensor(self._narrowed(result.shape, axis)))
        if call.name in ("Add", "Sub", "Mul", "Div", "Max", "Min", "Where", "Concat"):
            inputs = [self._first_row(value, result.shape) for value in inputs]
        return super().translate(call, proto, inputs)

    def _narrowed(self, shape: Shape, axis: int) -> list[int]:
        sizes = list(shape)
        sizes[axis] //= self._rows
        return sizes

    def _first_row(self, value: Any, shape: Shape) -> Any:
        """Undo the repetition of a constant for each row, as of a class token."""
        if isinstance(value, Constant) and len(value.shape) == len(shape) > 1:
            repeated = value.shape[0] == self._rows and (value.example == value.example[:1]).all()
            return moves.rearranged(value, lambda tensor: tensor[:1]) if repeated else value
        return value


def check_rows_apart(batch: Dag, single: Dag, rows: int, remedy: str) -> None:
    """Refuse a file unless each row of a batch gives what it gives alone."""
    if not single.opened and not any(map(may_mix_rows, single.nodes)):
        return
    batch, single, generator = batch.whole, single.whole, torch.Generator().manual_seed(0)
    inputs = [torch.randn(n.shape, generator=generator, dtype=torch.float64) for n in batch.inputs]
    for x, node in zip(inputs, batch.inputs, strict=True):
        if isinstance(node.op, IntegerInput):  # 0 and 1 are valid as ids, and as a mask
            x.gt_(0)[..., :1] = 1
    chosen = [0, rows - 1]
    together = batch.compute([x[None] for x in inputs], batch.values())
    alone = single.compute(
        [x[chosen if len(x) > 1 else [0, 0]].unsqueeze(1) for x in inputs], single.values()
    )
    for joint, apart, node in zip(together, alone, single.outputs, strict=True):
        if not _holds(joint[0], apart, rows):
            places = {
                f"{n.call} in {n.path}": None
                for n in single.nodes
                if may_mix_rows(n) or isinstance(n.op, Refused)
            }
            raise mixed(f"Look at {', '.join(list(places)[:5])}, before {node.path}. {remedy}")


def mixed(remedy: str) -> UnsupportedModelError:
    return UnsupportedModelError(
        f"The model mixes the rows of a batch, so one row has no path norm. {remedy}"
    )


def _holds(joint: torch.Tensor, apart: torch.Tensor, rows: int) -> bool:
    """Whether a batch's output holds its first and last rows' own, along any one axis."""
    joint, apart = (y.nan_to_num(0, 0, 0) for y in (joint, apart))  # a cut may be a logarithm
    size, tolerance = apart[0].numel(), 1e-6 * float(apart.abs().max())
    if joint.numel() == size:  # only an output that ignores the input may lack a batch axis
        return all(torch.allclose(joint.flatten(), y.flatten(), 0, tolerance) for y in apart)
    outers = {math.prod(joint.shape[:axis]) for axis in range(joint.ndim)}
    return joint.numel() == rows * size and any(
        torch.allclose(
            joint.reshape(outer, rows, -1)[:, [0, -1]].transpose(0, 1).flatten(1),
            apart.reshape(2, size),
            0,
            tolerance,
        )
        for outer in outers
        if size % outer == 0
    )
