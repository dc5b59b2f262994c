"""Version 1 of VNN-LIB, which the published benchmarks use: a small part of SMT-LIB."""

import re
from collections.abc import Iterator

from dagnorm._common.wording import quote_text
from dagnorm.verification.vnnlib.formulas import (
    MOST_DEPTH,
    Expression,
    Formula,
    FormulaError,
    Variable,
)

_TOKEN = re.compile(r"[()]|[^\s()]+")
_VARIABLE = re.compile(r"([XY])_(0|[1-9]\d{0,8})")
_IGNORED_COMMANDS = {"set-logic", "set-info", "set-option", "check-sat", "get-model", "exit"}


def parse(text: str) -> Formula:
    variables: dict[str, Variable] = {}
    assertions = []
    for command in _commands(text):
        name, *arguments = command.items or [""]
        if name == "assert" and len(arguments) == 1 and isinstance(arguments[0], Expression):
            assertions.append(arguments[0])
        elif name == "declare-const":
            match = _VARIABLE.fullmatch(str(arguments[0])) if arguments[1:] == ["Real"] else None
            if not match:
                raise FormulaError(
                    command.line,
                    "Declare inputs as (declare-const X_0 Real), and outputs likewise as Y_0.",
                )
            variables[match[0]] = Variable(match[1] == "X", int(match[2]), command.line)
        elif not isinstance(name, str) or name not in _IGNORED_COMMANDS:
            raise FormulaError(command.line, "Expected (declare-const ...) or (assert (...)).")
    return Formula(variables, assertions)


def _commands(text: str) -> Iterator[Expression]:
    """Yield the outermost expressions."""
    unclosed: list[Expression] = []
    for number, line in enumerate(text.split("\n"), 1):
        for token in _TOKEN.findall(line.partition(";")[0]):
            if token == "(":
                unclosed.append(Expression([], number))
                if len(unclosed) > MOST_DEPTH:
                    raise FormulaError(number, f"More than {MOST_DEPTH} brackets are open.")
            elif not unclosed:
                raise FormulaError(number, f"Expected '(', not {quote_text(token)}.")
            elif token != ")":
                unclosed[-1].items.append(token)
            elif len(unclosed) > 1:
                inner = unclosed.pop()
                unclosed[-1].items.append(inner)
            else:
                yield unclosed.pop()
    if unclosed:
        raise FormulaError(unclosed[0].line, "This bracket is never closed. Is the file cut short?")
