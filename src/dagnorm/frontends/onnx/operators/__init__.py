"""Each ONNX operator as a torch call. Read `table.py` first.

A call only computes, on weights as on inputs. Whether it has a path norm is for the tracer to say.
"""

from dagnorm.frontends.common import refusal

# Importing these fills the table.
from dagnorm.frontends.onnx.operators import (  # noqa: F401
    constants,
    entrywise,
    movements,
    normalisations,
    products,
    resize,
    scikit_learn,
    windows,
)
from dagnorm.frontends.onnx.operators.table import BRANCH, RANDOM, TORCH_CALLS, Results

__all__ = ["BRANCH", "RANDOM", "TORCH_CALLS", "Results", "refusal_reason"]

_QUANTISED = "it rounds to integers; measure the model before it is quantised"
_TREES = "a tree model jumps at each split, so it has no path norm"

# Operators that are refused on the input, for a better reason than the tracer could give.
_REFUSED = {
    BRANCH: "If Loop Scan",
    RANDOM: "RandomNormal RandomNormalLike RandomUniform RandomUniformLike Bernoulli Multinomial",
    _QUANTISED: "QuantizeLinear DynamicQuantizeLinear DequantizeLinear QLinearConv QLinearMatMul "
    "ConvInteger MatMulInteger",
    _TREES: "ai.onnx.ml.TreeEnsemble ai.onnx.ml.TreeEnsembleClassifier "
    "ai.onnx.ml.TreeEnsembleRegressor",
    refusal.STEEP: "ReduceL2 LpPool",
    refusal.NOT_FLOAT: "IsNaN IsInf NonZero",
    refusal.JUMP: "Hardmax Mod",
    refusal.PRODUCT: "ReduceSumSquare",
}
_REASONS = {name: reason for reason, names in _REFUSED.items() for name in names.split()}


def refusal_reason(operator: str, *, reads_input: bool) -> str | None:
    """Return why a node is not given to a torch call, or None if it is."""
    can_run = operator in TORCH_CALLS or operator == "If"
    if operator in _REASONS and (reads_input or not can_run):
        return _REASONS[operator]
    return None if can_run else refusal.reason_for(operator)
