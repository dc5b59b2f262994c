"""The rules for sums and products with a constant, and for what scikit-learn's pipelines use."""

import math
import re
from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np
import torch

from dagnorm._common.errors import UnsupportedModelError
from dagnorm.frontends.common import arithmetic, moves, refusal, spelled, windows as sliding
from dagnorm.frontends.common.arithmetic import add, multiply
from dagnorm.frontends.common.moves import Value
from dagnorm.frontends.onnx.call import OnnxCall, check_table, rule
from dagnorm.frontends.onnx.file import require
from dagnorm.frontends.onnx.movements import expand, permute, reshape, take
from dagnorm.network.constants import Constant
from dagnorm.network.ops import Node

Labelled = tuple[Any, list[str]]
"""An operand of an einsum, and the letter of each of its axes."""


@rule("Add", "Sub")
def _add(call: OnnxCall, a: Value, b: Value) -> Node:
    return add(a, b, 1, 1 if call.name == "Add" else -1)


@rule("Sum", "Mean")
def _sum(call: OnnxCall, *terms: Value) -> Node:
    total: Any = reduce(add, sorted(terms, key=lambda term: isinstance(term, Constant)))
    return total if call.name == "Sum" else multiply(total, 1 / len(terms))


@rule("Mul", "Neg")
def _multiply(call: OnnxCall, a: Value, b: Value | float = -1.0) -> Node:
    return spelled.multiply(a, b, call.dtype)


@rule("Div")
def _divide(call: OnnxCall, a: Value, b: Value) -> Node:
    if any(isinstance(x, Constant) and not x.example.is_floating_point() for x in (a, b)):
        raise UnsupportedModelError(refusal.JUMP)  # integers are rounded
    return spelled.divide(a, b)


@rule("Pow")
def _power(call: OnnxCall, x: Value, exponent: Value) -> Node:
    return spelled.power(x, exponent)


@rule("MatMul")
def _matmul(call: OnnxCall, a: Value, b: Value) -> Node:
    require(a.shape[-1] == b.shape[-2:][0], f"{a.shape} and {b.shape} cannot be multiplied")
    return arithmetic.matmul(a, b)


@rule("Gemm")
def _gemm(call: OnnxCall, a: Value, b: Value, bias: Value | None = None) -> Node:
    if call["transA"] and (rank := len(a.shape)) > 1:
        a = permute(a, [*range(rank - 2), -1, -2])
    b = permute(b, [1, 0]) if call["transB"] else b
    product = _matmul(call, a, b)
    term = bias if bias is not None and call["beta"] else 0.0
    result = add(product, term, call["alpha"], call["beta"])
    require(result.shape == product.shape, "its bias does not fit its result")
    return result


@rule("Einsum")
def _einsum(call: OnnxCall, *values: Value) -> Node:
    if sum(isinstance(value, Node) for value in values) > 1:
        raise UnsupportedModelError(refusal.PRODUCT)
    terms, result = _letters(call["equation"], [len(value.shape) for value in values])
    if any(len(set(term)) < len(term) for term in terms):
        raise UnsupportedModelError("an einsum is read only if it takes no diagonal")
    x, *weights = sorted(zip(values, terms, strict=True), key=lambda v: isinstance(v[0], Constant))
    for i, weight in enumerate(weights):
        later = {*result, *(letter for _, term in weights[i + 1 :] for letter in term)}
        x = _contracted(_summed(x, later | {*weight[1]}), _summed(weight, later | {*x[1]}), later)
    node, term = _summed(x, {*result})
    return permute(node, [term.index(letter) for letter in result])


def _letters(equation: str, ranks: Sequence[int]) -> tuple[list[list[str]], list[str]]:
    """Return the letters of each operand and of the result. An ellipsis becomes numbers."""
    left, arrow, right = equation.replace(" ", "").partition("->")

    def written_out(term: str, dotted: int) -> list[str]:
        require(re.fullmatch(r"[a-zA-Z]*(\.\.\.)?[a-zA-Z]*", term), "its equation is malformed")
        before, dots, after = term.partition("...")
        return [*before, *map(str, range(dotted if dots else 0, 0, -1)), *after]

    pairs = list(zip(left.split(","), ranks, strict=True))
    terms = [written_out(term, rank - len(term) + 3) for term, rank in pairs]
    require(list(map(len, terms)) == list(ranks), "its equation does not fit its inputs")
    if not arrow:
        right = "..." + "".join(sorted(c for c in left if c.isalpha() and left.count(c) == 1))
    return terms, written_out(right, max(sum(map(str.isdigit, term)) for term in terms))


def _summed(operand: Labelled, kept: set[str]) -> Labelled:
    """Sum over the axes that nothing else has a use for."""
    value, term = operand
    axes = [axis for axis, letter in enumerate(term) if letter not in kept]
    if not axes:
        return operand
    if isinstance(value, Node):
        check_table(max(value.shape))
        total = sliding.total(value, sliding.whole_axes(value, axes), mean=False)
        value = moves.reshape(total, [n for i, n in enumerate(value.shape) if i not in axes])
    else:
        value = Constant.derived(torch.sum, value, axes)
    return value, [letter for letter in term if letter in kept]


def _contracted(x: Labelled, weight: Labelled, kept: set[str]) -> Labelled:
    """Multiply as stacks of matrices: (stack, rows, inner) by (stack, inner, columns)."""
    sizes: dict[str, int] = {}
    for value, term in x, weight:
        for letter, size in zip(term, value.shape, strict=True):
            (sizes[letter],) = np.broadcast_shapes(size, sizes.get(letter, 1))
    shared = [letter for letter in x[1] if letter in weight[1]]
    stack, inner = [c for c in shared if c in kept], [c for c in shared if c not in kept]
    rows, columns = ([c for c in term if c not in shared] for _, term in (x, weight))

    def matrices(operand: Labelled, first: list[str], second: list[str]) -> Value:
        value, term = operand
        value = expand(value, [sizes[letter] for letter in term])
        value = permute(value, [term.index(letter) for letter in (*stack, *first, *second)])
        groups = [stack, first, second] if stack else [first, second]
        return reshape(value, [math.prod(sizes[letter] for letter in group) for group in groups])

    product = arithmetic.matmul(matrices(x, rows, inner), matrices(weight, inner, columns))
    term = [*stack, *rows, *columns]
    return reshape(product, [sizes[letter] for letter in term]), term


@rule("ai.onnx.ml.Scaler")
def _scaler(call: OnnxCall, x: Node) -> Node:
    offset, scale = (Constant.of(torch.tensor(call[name])) for name in ("offset", "scale"))
    return multiply(add(x, offset, 1, -1), scale)


@rule("ai.onnx.ml.Imputer")
def _imputer(call: OnnxCall, x: Node) -> Node:
    """Filling in NaN changes no real input. Replacing any other value is a jump."""
    if not math.isnan(call["replaced_value_float"]):
        raise UnsupportedModelError(refusal.JUMP)
    return x


@rule("ai.onnx.ml.ArrayFeatureExtractor", constants=True)
def _columns(call: OnnxCall, x: Value, index: Value) -> Value:
    picked = take(x, len(x.shape) - 1, index)
    return reshape(picked, (*(x.shape[:-1] or (1,)), math.prod(index.shape)))


@rule("ai.onnx.ml.LinearRegressor")
def _linear_regressor(call: OnnxCall, x: Node) -> Node:
    if call["post_transform"] != "NONE":
        raise UnsupportedModelError("it is read only without a post_transform")
    weight = Constant.of(torch.tensor(call["coefficients"]).view(call["targets"], x.shape[-1]))
    product = arithmetic.matmul(
        reshape(x, (x.size // x.shape[-1], x.shape[-1])), permute(weight, [1, 0])
    )
    return add(product, Constant.of(torch.tensor(call["intercepts"] or 0.0)))
