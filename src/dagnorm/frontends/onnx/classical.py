"""The operators of ai.onnx.ml that scikit-learn's pipelines export to."""

import math

import torch

from dagnorm.errors import UnsupportedModelError
from dagnorm.frontends.common import arithmetic, refusal
from dagnorm.frontends.common.moves import Value
from dagnorm.frontends.onnx.call import OnnxCall, rule
from dagnorm.frontends.onnx.movements import permute, reshape, take
from dagnorm.network.constants import Constant
from dagnorm.network.ops import Node


@rule("ai.onnx.ml.ZipMap", constants=True)
def _zip_map(call: OnnxCall, x: Value) -> Value:
    return x


@rule("ai.onnx.ml.Scaler")
def _scaler(call: OnnxCall, x: Node) -> Node:
    offset, scale = (Constant.of(torch.tensor(call[name])) for name in ("offset", "scale"))
    return arithmetic.multiply(arithmetic.add(x, offset, 1, -1), scale)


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
    return arithmetic.add(product, Constant.of(torch.tensor(call["intercepts"] or 0.0)))
