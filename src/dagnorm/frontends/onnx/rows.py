"""From a file's batch to one row of it, which is what a `Network` describes.

The file is read twice: as it is, on several rows, and then on one. The first reading gives the
shapes that an exporter has fixed, and the two together show whether rows are kept apart.
"""

import math
from collections.abc import Mapping
from typing import Any

import torch
from onnx import NodeProto
from torch import Tensor

from dagnorm.frontends.common import moves
from dagnorm.frontends.common.rows import check_rows, works_along_rows
from dagnorm.frontends.onnx.call import OnnxCall
from dagnorm.frontends.onnx.movements import expand, reshape
from dagnorm.frontends.onnx.reader import Reader
from dagnorm.network.constants import Constant
from dagnorm.network.dag import Dag, IntegerInput, as_real
from dagnorm.network.ops import Node, Refused
from dagnorm.network.position_classes import Shape


class OneRowReader(Reader):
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


def may_mix_rows(reader: Reader, single: Dag) -> bool:
    """Whether a file that was read for one row might do something else for several."""
    return bool(single.opened or reader.computes_with_sizes or _suspects(single))


def check_batch(batch: Dag, single: Dag, size: int, remedy: str) -> None:
    """Refuse a file unless a row gives in a batch of ``size`` what it gives alone."""
    suspects, batch, single = _suspects(single), batch.whole, single.whole
    generator = torch.Generator().manual_seed(0)
    row, other = ([_sample(node, generator) for node in single.inputs] for _ in range(2))

    def run(inputs: list[Tensor]) -> list[Tensor]:
        # An input that has one row in any batch is shared by all the rows.
        given = zip(inputs, row, batch.inputs, strict=True)
        fed = [as_real(x if x.shape == node.shape else own)[None] for x, own, node in given]
        return [y[0] for y in batch.compute(fed, batch.values())]

    alone = single.compute([as_real(x)[None] for x in row], single.values())
    check_rows(run, row, alone, other, [size], tolerance=1e-6, suspects=suspects, remedy=remedy)


def _suspects(dag: Dag) -> list[Node]:
    """Return the nodes that move the first axis, work along it, or have no rule."""
    return [
        node
        for node in dag.whole.nodes
        if node.shape[:1] != (1,)
        or works_along_rows(node)
        or getattr(node.op, "order", (0,))[0] != 0
        or (dag.opened and isinstance(node.op, Refused))
    ]


def _sample(node: Node, generator: torch.Generator) -> Tensor:
    x = torch.randn(node.shape, generator=generator, dtype=torch.float64)
    if isinstance(node.op, IntegerInput):  # 0 and 1 are valid as ids, and as a mask
        x = (x > 0).long()
        x[..., :1] = 1
    return x
