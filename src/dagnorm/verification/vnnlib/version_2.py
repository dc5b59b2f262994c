"""Version 2 of VNN-LIB, as parsed by the ``vnnlib`` package of the standard's authors."""

import math
import re
from typing import Any

import numpy as np

from dagnorm._common.errors import import_extra
from dagnorm.verification.vnnlib.formulas import (
    MOST_DEPTH,
    Expression,
    Formula,
    FormulaError,
    Tensors,
    Variable,
)

_MOST_VARIABLES = 2**20
_REAL_TYPES = {"Real", "F16", "BF16", "F32", "F64"}
_OPERATORS = {
    "And": "and",
    "Or": "or",
    "LessThan": "<",
    "LessEqual": "<=",
    "GreaterThan": ">",
    "GreaterEqual": ">=",
    "Equal": "=",
    "NotEqual": "distinct",
    "Plus": "+",
    "Minus": "-",
    "Negate": "-",
    "Multiply": "*",
}


def parse(text: str) -> Formula:
    """Tensors are flattened in their declared order."""
    vnnlib = import_extra("vnnlib", extra="vnnlib", feature="Version 2 of VNN-LIB")
    _check_depth(text)
    try:
        query = vnnlib.parse_query_string(text)
    except vnnlib.VNNLibException as error:
        report = str(error)  # a sentence for wrong syntax, and otherwise JSON
        place = re.search(r'line"?:? (\d+)', report)
        reason = re.search(r'"message": "(.*)"', report)
        raise FormulaError(
            int(place[1]) if place else 1, f"{reason[1] if reason else report}."
        ) from None

    line = text.count("\n", 0, text.rindex("declare-network")) + 1
    network, *others = query.networks
    if others or network.hidden:
        raise FormulaError(line, "Only the inputs and outputs of one network can be constrained.")
    variables: dict[str, Variable] = {}
    for is_input, tensors in (True, network.inputs), (False, network.outputs):
        if sum(math.prod(tensor.shape) for tensor in tensors) > _MOST_VARIABLES:
            raise FormulaError(line, f"The limit is {_MOST_VARIABLES:,} inputs or outputs.")
        if any(tensor.dtype.name not in _REAL_TYPES for tensor in tensors):
            raise FormulaError(line, "Declare the inputs and outputs as floats, such as float32.")
        names = [f"{it.name}{list(at)}" for it in tensors for at in np.ndindex(*it.shape)]
        variables |= {name: Variable(is_input, at, line) for at, name in enumerate(names)}
    inputs = [tuple(tensor.shape) for tensor in network.inputs]
    outputs = [tuple(tensor.shape) for tensor in network.outputs]
    assertions = [_expression(assertion.expr) for assertion in query.assertions]
    return Formula(variables, assertions, Tensors(inputs, outputs, line))


def _expression(node: Any) -> Expression:
    items: list[str | Expression] = [_OPERATORS[type(node).__name__]]
    lines = []
    for child in node.children():
        if child.children():
            items.append(inner := _expression(child))
            lines.append(inner.line)
        else:  # only variables and numbers know their lines
            is_variable = hasattr(child, "indices")
            items.append(f"{child.name}{child.indices}" if is_variable else child.lexeme)
            lines.append(child.line)
    return Expression(items, min(lines))


def _check_depth(text: str) -> None:
    """The package's parser is recursive, and a formula that is too deep would crash it."""
    depth = 0
    for number, line in enumerate(text.split("\n"), 1):
        for bracket in re.findall("[()]", line.partition(";")[0]):
            depth += 1 if bracket == "(" else -1
            if depth > MOST_DEPTH:
                raise FormulaError(number, f"More than {MOST_DEPTH} brackets are open.")
