"""Running a node that has no rule, so that an opened file can be checked and evaluated."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from onnx import NodeProto
from torch import Tensor

from dagnorm.errors import UnsupportedModelError, first_line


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
