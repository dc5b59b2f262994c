"""Matrix products and einsums."""

import numpy as np
import torch
from torch import Tensor

from dagnorm.frontends.onnx.call import OnnxCall
from dagnorm.frontends.onnx.graphs import InvalidFile, require
from dagnorm.frontends.onnx.operators import extra_ops
from dagnorm.frontends.onnx.operators.table import implements
from dagnorm.frontends.onnx.sizes import check_growth


@implements("MatMul")
def _matmul(call: OnnxCall, a: Tensor, b: Tensor) -> Tensor:
    left, right = tuple(a.shape), tuple(b.shape)
    inner, columns = right[-2:] if b.ndim > 1 else (right[0], 1)
    if left[-1] != inner:
        raise InvalidFile(f"{left} and {right} cannot be multiplied")
    stack = np.broadcast_shapes(left[:-2], right[:-2]) if b.ndim > 2 else left[:-2]
    check_growth(a, (*stack, *left[-2:-1], columns))
    if a.ndim == b.ndim == 2 or not call.varying:
        return a @ b
    return extra_ops.matmul(a, b)


@implements("Gemm")
def _gemm(call: OnnxCall, a: Tensor, b: Tensor, bias: Tensor | None = None) -> Tensor:
    if call["transA"] and a.ndim > 1:
        a = a.mT
    if call["transB"]:
        b = b.t()
    alpha, beta = call["alpha"], call["beta"]
    if bias is not None and a.ndim == b.ndim == 2:
        check_growth(a, (a.shape[0], b.shape[1]))
        return torch.addmm(bias, a, b, beta=beta, alpha=alpha)
    # The specification asks for matrices, but some exporters pass an input of another rank.
    product = _matmul(call, a, b)
    if alpha != 1:
        product = product * alpha
    if bias is None or not beta:
        return product
    fits = np.broadcast_shapes(product.shape, bias.shape) == product.shape
    require(fits, "its bias does not fit its result")
    return torch.add(product, bias, alpha=beta)


@implements("Einsum")
def _einsum(call: OnnxCall, *operands: Tensor) -> Tensor:
    """Contract from left to right, starting at the input, so that no two weights are merged."""
    left, arrow, right = call["equation"].partition("->")
    terms = list(zip(left.split(","), operands, strict=True))
    terms.sort(key=lambda term: call.varies(term[1]), reverse=True)
    equation = ",".join(letters for letters, _ in terms) + arrow + right
    # torch.einsum would choose an order of its own.
    return torch.ops.aten.einsum(equation, [operand for _, operand in terms])
