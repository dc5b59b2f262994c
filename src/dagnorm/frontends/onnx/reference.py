"""What the onnx package itself can tell about a node that has no torch call."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
import onnx
import torch
from onnx import NodeProto, TypeProto
from torch import Tensor

from dagnorm._common.errors import UnsupportedModelError, first_line
from dagnorm.frontends.onnx.call import OnnxValue
from dagnorm.frontends.onnx.file import DTYPES, File
from dagnorm.frontends.onnx.graphs import domain_of, node_name
from dagnorm.frontends.torch.signature import MAX_INPUT_SIZE
from dagnorm.network.position_classes import Shape

if TYPE_CHECKING:
    from onnx.reference import ReferenceEvaluator

_TYPE_CODES = {dtype: code for code, dtype in DTYPES.items()}


def infer_results(
    file: File, node: NodeProto, operands: Sequence[OnnxValue | None], varying: Collection[str]
) -> dict[str, tuple[Shape, torch.dtype]]:
    """Return the shape and type of each result of a node for which ONNX can infer them.

    ``varying`` names the operands that depend on the input, whose values must not be used.
    """
    types, known_values = {}, {}
    for name, x in zip(node.input, operands, strict=True):
        if isinstance(x, Tensor):
            types[name] = onnx.helper.make_tensor_type_proto(_TYPE_CODES[x.dtype], tuple(x.shape))
            if name not in varying and x.dtype == torch.int64 and x.ndim < 2:
                known_values[name] = onnx.numpy_helper.from_array(x.numpy())
    domain = domain_of(node.domain)
    try:
        schema = onnx.defs.get_schema(node.op_type, file.opsets[domain], domain)
        inferred = onnx.shape_inference.infer_node_outputs(schema, node, types, known_values)
    except Exception:  # whatever stops the inference, the shapes are just unknown
        return {}
    return {name: form for name, result in inferred.items() if (form := _shape_and_type(result))}


def _shape_and_type(result: TypeProto) -> tuple[Shape, torch.dtype] | None:
    tensor = result.tensor_type
    shape = tuple(dim.dim_value for dim in tensor.shape.dim)  # an unknown size reads as 0
    is_known = tensor.HasField("shape") and min(shape, default=1) > 0
    if not is_known or math.prod(shape) > MAX_INPUT_SIZE or tensor.elem_type not in DTYPES:
        return None
    return shape, DTYPES[tensor.elem_type]


@dataclass(frozen=True)
class ReferenceOperator:
    """One node, as the onnx package's own NumPy implementation computes it, in float64."""

    node: NodeProto
    opsets: Mapping[str, int]
    keywords: Sequence[str] = ()

    @cached_property
    def _evaluator(self) -> "ReferenceEvaluator":
        from onnx.reference import ReferenceEvaluator  # slow to import, and rarely needed

        return ReferenceEvaluator(self.node, opsets=dict(self.opsets))

    def results(self, *args: OnnxValue | None, **_: object) -> list[Tensor]:
        """Return a tensor for each of the node's outputs, and an empty one for an unnamed one."""
        named = zip(self.node.input, args, strict=True)
        feeds = {name: _to_numpy(x) for name, x in named if x is not None}
        wanted = list(filter(None, self.node.output))
        try:
            with np.errstate(all="ignore"):
                arrays = dict(zip(wanted, self._evaluator.run(wanted, feeds), strict=True))
            return [torch.from_numpy(np.array(arrays.get(name, []))) for name in self.node.output]
        except Exception as error:
            raise UnsupportedModelError(
                f"The {self.node.op_type} node {node_name(self.node)!r} cannot be run to check the "
                f"opened network ({first_line(error)}). Export the model with a batch of 1."
            ) from None


def _to_numpy(x: OnnxValue) -> object:
    if isinstance(x, list):
        return [_to_numpy(item) for item in x]
    return (x.double() if x.is_floating_point() else x).detach().numpy()
