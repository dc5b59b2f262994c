"""One node of a file, checked against its operator's schema, as a torch call gets to see it."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import onnx
from onnx import AttributeProto, NodeProto, TensorProto
from onnx.defs import OpSchema
from torch import Tensor

from dagnorm._common.errors import UnsupportedModelError
from dagnorm.frontends.onnx.file import File
from dagnorm.frontends.onnx.graphs import domain_of, operator_name, require
from dagnorm.frontends.onnx.sizes import check_table_size

OLDEST_OPSET = 7  # before it, broadcasting had other rules
NEWEST_OPSET = 29  # an operator that changes after it may mean something else

OnnxValue = Tensor | list[Tensor]
"""What a name in a graph stands for: a tensor, or a sequence of them."""


@dataclass(frozen=True)
class OnnxCall:
    """Indexing gives an attribute, or its default in the file's opset, or None."""

    name: str
    version: int
    """The opset in which this form of the operator first appeared."""
    attributes: Mapping[str, Any]
    outputs: int
    varying: Sequence[Tensor]
    """The operands that depend on the model's input."""

    def __getitem__(self, attribute: str) -> Any:
        return self.attributes.get(attribute)

    def varies(self, operand: Tensor | None) -> bool:
        """Whether an operand depends on the model's input."""
        return any(operand is tensor for tensor in self.varying)

    def numbers(self, operand: Tensor) -> Any:
        """Return an operand that holds sizes, indices or settings, as `Tensor.tolist` does.

        It must be the operand itself: `varies` does not know a view of it.
        """
        if self.varies(operand):
            raise UnsupportedModelError(
                "a size or index that depends on the input cannot be followed"
            )
        check_table_size(operand.numel())
        return operand.tolist()

    def number(self, operand: Tensor) -> Any:
        """Return the one entry of an operand, of whatever rank."""
        return np.ravel(self.numbers(operand)).item()

    def setting(self, attribute: str, operand: Tensor | None) -> Any:
        """Return a setting that was an attribute in older opsets, and is an input in newer ones."""
        return self[attribute] if operand is None else self.numbers(operand)


def read_call(file: File, node: NodeProto, varying: Sequence[Tensor]) -> OnnxCall:
    """Check a node against its operator's schema, and fill in the default attributes."""
    domain, name = domain_of(node.domain), operator_name(node)
    require(domain in file.opsets, f"the file has no opset for the domain {domain!r}")
    opset = file.opsets[domain]
    schema = find_schema(node.op_type, opset, domain)
    if schema is None:
        if not domain:
            raise UnsupportedModelError(f"the file's opset, {opset}, has no such operator")
        return OnnxCall(name, 1, {}, len(node.output), varying)  # a vendor's own operator
    _check_version(schema, opset)
    inputs_fit = schema.min_input <= len(node.input) <= schema.max_input
    require(inputs_fit, "it has too few or too many inputs")

    types, defaults = _declared_attributes(schema)
    attributes = dict(defaults)
    for attribute in node.attribute:
        key = attribute.name
        require(types.get(key) == attribute.type, f"it has no attribute {key!r} of that type")
        if attribute.type == AttributeProto.TENSOR:
            tensor: TensorProto = attribute.t
            attributes[key] = file.tensor(tensor)
        else:
            attributes[key] = _plain_value(attribute)
        if math.isnan(attribute.f) and key != "replaced_value_float":  # an Imputer's may be NaN
            raise UnsupportedModelError(f"its {key} is NaN")
    return OnnxCall(name, schema.since_version, attributes, len(node.output), varying)


@cache
def find_schema(op_type: str, opset: int, domain: str) -> OpSchema | None:
    try:
        return onnx.defs.get_schema(op_type, opset, domain)
    except onnx.defs.SchemaError:
        return None


def _check_version(schema: OpSchema, opset: int) -> None:
    if schema.since_version > NEWEST_OPSET:
        raise UnsupportedModelError(
            f"its form is newer than opset {NEWEST_OPSET}; export with that one or an older"
        )
    if schema.domain or opset >= OLDEST_OPSET:
        return
    # skl2onnx writes the lowest opset that its nodes need, so an old opset alone is no fault.
    later = find_schema(schema.name, OLDEST_OPSET, "")
    if later is None or later.since_version != schema.since_version:
        raise UnsupportedModelError(
            f"its form is older than opset {OLDEST_OPSET}; export the model again, or convert it "
            "with onnx.version_converter"
        )


@cache
def _declared_attributes(schema: OpSchema) -> tuple[dict[str, int], dict[str, Any]]:
    """Return the type of each attribute of an operator, and the defaults of those with one."""
    types, defaults = {}, {}
    for key, declared in schema.attributes.items():
        types[key] = int(declared.type)  # type: ignore[call-overload]
        if declared.default_value.type:
            defaults[key] = _plain_value(declared.default_value)
    return types, defaults


def _plain_value(attribute: AttributeProto) -> Any:
    value = onnx.helper.get_attribute_value(attribute)
    if isinstance(value, float):
        return float(str(np.float32(value)))  # the 0.01 that was meant, not 0.009999999776
    return value.decode() if isinstance(value, bytes) else value
