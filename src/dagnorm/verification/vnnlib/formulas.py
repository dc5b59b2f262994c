"""From the assertions of a VNN-LIB file to boxes, each with its unsafe sets of outputs.

The formula is multiplied out into *clauses*, any one of which describes a counterexample. A clause
is a list of linear inequalities. Those on inputs make a box, and those on outputs an unsafe set.
"""

from __future__ import annotations

import itertools
import math
from typing import NamedTuple

import numpy as np

from dagnorm._common.arrays import Floats
from dagnorm._common.document import format_count
from dagnorm._common.wording import quote_text
from dagnorm.verification.properties import MOST_NUMBERS, Property

MOST_CLAUSES = 100_000
MOST_DEPTH = 100  # of brackets
_NEGATIONS = {"<=": ">", "<": ">=", ">=": "<", ">": "<=", "=": "distinct", "distinct": "="}
_NEGATIONS |= {"and": "or", "or": "and"}


class Expression(NamedTuple):
    """An operator and its arguments, as they stand between two brackets."""

    items: list[str | Expression]
    line: int


class Variable(NamedTuple):
    is_input: bool
    position: int  # among the flat inputs or outputs
    line: int


class Tensors(NamedTuple):
    """The shapes that version 2 declares."""

    inputs: list[tuple[int, ...]]
    outputs: list[tuple[int, ...]]
    line: int


class Formula(NamedTuple):
    variables: dict[str, Variable]
    assertions: list[Expression]
    tensors: Tensors | None = None


class FormulaError(ValueError):
    def __init__(self, line: int, message: str) -> None:
        super().__init__(message)
        self.line = line


Linear = dict[Variable | None, float]
"""A coefficient for each variable, and the constant under None."""


class _Inequality(NamedTuple):
    """``Σ coefficient · variable ≤ limit``, or ``<`` if it is strict."""

    terms: list[tuple[Variable, float]]
    limit: float
    is_strict: bool
    line: int


Clause = list[_Inequality]


def to_properties(formula: Formula, inputs: int, outputs: int) -> list[Property]:
    """Return a property for each distinct box."""
    variables, assertions, _ = formula
    _check_count(variables, True, inputs)
    _check_count(variables, False, outputs)
    # Most assertions hold in every clause, and are read only once.
    common: Clause = []
    choices: list[tuple[list[Clause], int]] = []
    for assertion in assertions:
        if len(clauses := _clauses(assertion, variables)) == 1:
            common += clauses[0]
        else:
            choices.append((clauses, assertion.line))
            _check_alternatives(math.prod(len(each) for each, _ in choices), assertion.line)
    whole_box = np.array([np.full(inputs, -np.inf), np.full(inputs, np.inf)])
    common_rows = _narrow(whole_box, common)

    last_line = assertions[-1].line if assertions else 1
    found: dict[bytes, tuple[Floats, list[tuple[Floats, Floats]]]] = {}
    numbers, has_rows = 0, False
    for clause in _product(choices):
        line = clause[0].line if clause else last_line
        box = whole_box.copy()
        rows = common_rows + _narrow(box, clause)
        has_rows |= bool(rows)
        if (box[0] > box[1]).any():
            continue
        _check_bounded(box, variables)
        numbers += len(rows) * outputs + (0 if box.tobytes() in found else box.size)
        if numbers > MOST_NUMBERS:
            raise FormulaError(line, _too_large(f"{MOST_NUMBERS:,} numbers"))
        found.setdefault(box.tobytes(), (box, []))[1].append(_unsafe_set(rows, outputs))
    if not has_rows:
        raise FormulaError(last_line, "Nothing is asserted of the outputs. Say which are unsafe.")
    if not found:
        raise FormulaError(
            last_line, "No input meets the assertions. Is a lower end above an upper?"
        )
    return [Property(box[0], box[1], unsafe) for box, unsafe in found.values()]


def _clauses(
    formula: Expression, variables: dict[str, Variable], negated: bool = False
) -> list[Clause]:
    """Return the clauses of a formula or, if ``negated``, of its negation."""
    operator, *arguments = formula.items or [""]
    inner = [argument for argument in arguments if isinstance(argument, Expression)]
    if operator == "not" and len(inner) == len(arguments) == 1:
        return _clauses(inner[0], variables, not negated)
    if not isinstance(operator, str) or operator not in _NEGATIONS:
        raise FormulaError(formula.line, "Expected a comparison such as <=, or and, or or not.")
    operator = _NEGATIONS[operator] if negated else operator
    if operator in ("and", "or"):
        if not inner or len(inner) < len(arguments):
            raise FormulaError(formula.line, "The arguments of and and or must be formulas.")
        choices, total = [], 0
        for argument in inner:
            choices.append((_clauses(argument, variables, negated), argument.line))
            total += len(choices[-1][0]) - (1 if operator == "and" else 0)
            _check_alternatives(total, argument.line)  # before more are multiplied out
        if operator == "and":
            return _product(choices)
        return [clause for clauses, _ in choices for clause in clauses]

    if len(arguments) != 2:
        raise FormulaError(formula.line, "A comparison takes two terms. Join several by and.")
    left, right = (_linear(argument, variables, formula.line) for argument in arguments)
    is_strict = operator in ("<", ">", "distinct")
    sides = {"<": [(left, right)], ">": [(right, left)]}.get(
        operator[0], [(left, right), (right, left)]
    )
    found = [_at_most(small, large, is_strict, formula.line) for small, large in sides]
    return [[one] for one in found] if operator == "distinct" else [found]


def _product(choices: list[tuple[list[Clause], int]]) -> list[Clause]:
    """Return every way to take one clause from each choice. A choice comes with its line."""
    count, length = 1, 0
    for clauses, line in choices:
        count, length = count * len(clauses), length + max(map(len, clauses))
        _check_alternatives(count, line)
        if count * length > MOST_NUMBERS:
            raise FormulaError(line, _too_large(f"{MOST_NUMBERS:,} comparisons"))
    ways = itertools.product(*(clauses for clauses, _ in choices))
    return [list(itertools.chain.from_iterable(way)) for way in ways]


def _check_alternatives(count: int, line: int) -> None:
    if count > MOST_CLAUSES:
        raise FormulaError(line, _too_large(f"{MOST_CLAUSES:,} alternatives"))


def _too_large(size: str) -> str:
    return f"Multiplied out, the formula has more than {size}. Split it into several files."


def _linear(term: str | Expression, variables: dict[str, Variable], line: int) -> Linear:
    if isinstance(term, str):
        if term in variables:
            return {variables[term]: 1.0}
        try:
            return {None: float(term)}
        except ValueError:
            raise FormulaError(
                line, f"{quote_text(term)} is no number or declared variable."
            ) from None
    operator, *arguments = term.items or [""]
    if operator not in ("+", "-", "*", "/") or not arguments:
        raise FormulaError(term.line, "Only linear terms can be read, written with + - * and /.")
    total, *others = (_linear(argument, variables, term.line) for argument in arguments)
    if operator == "-" and not others:
        return _add({}, total, -1)
    for other in others:
        if operator in ("+", "-"):
            total = _add(total, other, 1 if operator == "+" else -1)
        elif operator == "*" and total.keys() == {None}:
            total = _add({}, other, total[None])
        elif other.keys() == {None} and (operator == "*" or other[None]):
            total = _add({}, total, other[None] if operator == "*" else 1 / other[None])
        else:
            raise FormulaError(
                term.line, "This term is not linear. Multiply and divide only by numbers."
            )
    return total


def _add(total: Linear, other: Linear, factor: float) -> Linear:
    """Add a multiple of one linear function to another, in place."""
    for variable, coefficient in other.items():
        total[variable] = total.get(variable, 0.0) + factor * coefficient
    return total


def _at_most(small: Linear, large: Linear, is_strict: bool, line: int) -> _Inequality:
    difference = _add(dict(small), large, -1)
    if not all(map(math.isfinite, difference.values())):
        raise FormulaError(line, "Numbers must be finite.")
    terms = [(variable, c) for variable, c in difference.items() if variable is not None and c]
    if len(terms) > 1 and any(variable.is_input for variable, _ in terms):
        raise FormulaError(
            line, "The inputs must lie in boxes, so compare an input only with a number."
        )
    return _Inequality(terms, -difference.get(None, 0.0), is_strict, line)


def _narrow(box: Floats, clause: Clause) -> Clause:
    """Narrow a box by a clause's inequalities on inputs, and return those on outputs."""
    on_outputs = []
    for inequality in clause:
        if not (inequality.terms and inequality.terms[0][0].is_input):
            on_outputs.append(inequality)
            continue
        ((variable, coefficient),) = inequality.terms
        end = inequality.limit / coefficient + 0.0  # without a negative zero
        if inequality.is_strict:
            end = math.nextafter(end, -coefficient * math.inf)
        if coefficient > 0:
            box[1, variable.position] = min(box[1, variable.position], end)
        else:
            box[0, variable.position] = max(box[0, variable.position], end)
    return on_outputs


def _unsafe_set(rows: Clause, outputs: int) -> tuple[Floats, Floats]:
    """Return A and b. Without rows every output is unsafe, which one row of zeros says."""
    A, b = np.zeros((max(len(rows), 1), outputs)), np.zeros(max(len(rows), 1))
    for at, row in enumerate(rows):
        b[at] = math.nextafter(row.limit, -math.inf) if row.is_strict else row.limit
        for variable, coefficient in row.terms:
            A[at, variable.position] = coefficient
    return A, b


def _check_count(variables: dict[str, Variable], is_input: bool, size: int) -> None:
    own = [variable for variable in variables.values() if variable.is_input == is_input]
    noun = "input" if is_input else "output"
    if len(own) != size:
        raise FormulaError(
            own[min(size, len(own) - 1)].line if own else 1,
            f"The property declares {format_count(len(own), noun)}, but the network has {size:,}. "
            "Check that the two belong together.",
        )
    for variable in own:
        if variable.position >= size:
            raise FormulaError(variable.line, f"Number the {noun}s from 0 to {size - 1}.")


def _check_bounded(box: Floats, variables: dict[str, Variable]) -> None:
    if np.isfinite(box).all():
        return
    side, position = np.argwhere(~np.isfinite(box))[0]
    for name, variable in variables.items():
        if variable.is_input and variable.position == position:
            raise FormulaError(
                variable.line,
                f"{name} has no {'upper' if side else 'lower'} end. Assert both of its ends.",
            )
