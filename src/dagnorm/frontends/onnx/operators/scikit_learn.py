"""The operators of the ``ai.onnx.ml`` domain, as skl2onnx writes them for scikit-learn's models."""

import math

import torch
from onnx import GraphProto, NodeProto
from onnx.helper import get_attribute_value
from torch import Tensor

from dagnorm._common.errors import UnsupportedModelError
from dagnorm.frontends.common import refusal
from dagnorm.frontends.onnx.call import OnnxCall
from dagnorm.frontends.onnx.graphs import operator_name
from dagnorm.frontends.onnx.operators.movements import take
from dagnorm.frontends.onnx.operators.table import implements


def _floats(numbers: list[float]) -> Tensor:
    return torch.tensor(numbers, dtype=torch.float32)


@implements("ai.onnx.ml.Scaler")
def _scaler(call: OnnxCall, x: Tensor) -> Tensor:
    return (x - _floats(call["offset"])) * _floats(call["scale"])


@implements("ai.onnx.ml.Imputer")
def _imputer(call: OnnxCall, x: Tensor) -> Tensor:
    """Filling in NaN changes no real input. Replacing any other value is a jump."""
    if not math.isnan(call["replaced_value_float"]):
        raise UnsupportedModelError(refusal.JUMP)
    return x


@implements("ai.onnx.ml.ZipMap")
def _zip_map(call: OnnxCall, x: Tensor) -> Tensor:
    """It only pairs each probability with the label of its class."""
    return x


@implements("ai.onnx.ml.ArrayFeatureExtractor")
def _columns(call: OnnxCall, x: Tensor, index: Tensor) -> Tensor:
    picked = take(call, x, x.ndim - 1, index)
    return picked.reshape(*(x.shape[:-1] or [1]), index.numel())


@implements("ai.onnx.ml.LinearRegressor")
def _linear_regressor(call: OnnxCall, x: Tensor) -> Tensor:
    return _linear_model(call, x)


@implements("ai.onnx.ml.LinearClassifier")
def _linear_classifier(call: OnnxCall, x: Tensor) -> tuple[None, Tensor]:
    """Its results are the label, which has no path norm, and the score of each class."""
    classes = len(call["classlabels_ints"] or call["classlabels_strings"] or ())
    if len(call["coefficients"]) != classes * x.shape[-1]:
        raise UnsupportedModelError("it is read only with coefficients for each class")
    return None, _linear_model(call, x)


def _linear_model(call: OnnxCall, x: Tensor) -> Tensor:
    features = x.shape[-1]
    weight = _floats(call["coefficients"]).view(-1, features)
    bias = _floats(call["intercepts"] or [0.0])
    rows = x.reshape(-1, features)
    if not rows.is_floating_point():
        rows = rows.float()
    scores = torch.addmm(bias.to(rows.dtype), rows, weight.to(rows.dtype).t())
    transform = call["post_transform"]
    if transform == "NONE":
        return scores
    if transform == "LOGISTIC":
        return scores.sigmoid()
    if transform == "SOFTMAX":
        return scores.softmax(1)
    raise UnsupportedModelError(f"the post_transform {transform} is not read")


def drop_idle_normalizers(graph: GraphProto) -> None:
    """Turn each Normalizer of probabilities that already add up to 1 into the identity.

    skl2onnx ends a logistic regression with one. It would be refused, as a division by the input.
    """
    normalizers = [node for node in graph.node if node.op_type == "Normalizer"]
    if not normalizers:
        return
    probabilities = {name for node in filter(_sums_to_one, graph.node) for name in node.output[1:]}
    for node in normalizers:
        if _attributes(node).get("norm") == b"L1" and probabilities.issuperset(node.input):
            # A ZipMap is the identity of this domain, for which the file is sure to have an opset.
            node.op_type = "ZipMap"
            del node.attribute[:]


def _sums_to_one(node: NodeProto) -> bool:
    """Whether a node is a linear classifier whose scores are the probabilities of its classes."""
    if operator_name(node) != "ai.onnx.ml.LinearClassifier":
        return False
    attributes = _attributes(node)
    if attributes.get("post_transform") != b"LOGISTIC":
        return attributes.get("post_transform") == b"SOFTMAX"
    # Two sigmoids add up to 1 if their arguments are opposite.
    weights = torch.tensor(attributes.get("coefficients", []))
    biases = torch.tensor(attributes.get("intercepts", []))
    if len(biases) != 2:
        return False
    return not biases.sum() and not weights.view(2, -1).sum(0).any()


def _attributes(node: NodeProto) -> dict[str, object]:
    return {attribute.name: get_attribute_value(attribute) for attribute in node.attribute}
