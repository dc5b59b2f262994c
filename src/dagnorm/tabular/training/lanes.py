"""A Numba type for `WIDTH` float32 numbers that stay in the processor's vector registers.

Left to itself, the compiler stores a running sum of rows after every addition, and checks for
overlap before every short loop. With this type a kernel says what stays in registers. Arithmetic
works between two of them, and with a number on either side.

Each function here is a Numba *intrinsic*: it returns a signature, and a function that emits LLVM
code. Numba's types and builders have no annotations, hence the ``Any``.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import (
    intrinsic,
    lower_builtin,
    models,
    overload_method,
    register_model,
    type_callable,
)

WIDTH = 32
_VECTOR = ir.VectorType(ir.FloatType(), WIDTH)


class _LanesType(types.Type):
    def __init__(self) -> None:
        super().__init__("Lanes")


_LANES = _LanesType()


@register_model(_LanesType)
class _Model(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Any) -> None:
        super().__init__(manager, kind, _VECTOR)


def _broadcast(context: Any, builder: Any, value: Any, kind: Any) -> Any:
    if kind == _LANES:
        return value
    number, first = context.cast(builder, value, kind, types.float32), ir.IntType(32)(0)
    single = builder.insert_element(_VECTOR(None), number, first)
    return builder.shuffle_vector(single, single, ir.VectorType(first.type, WIDTH)(None))


def _address(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    start = context.make_array(signature.args[0])(context, builder, arguments[0]).data
    row = context.cast(builder, arguments[1], signature.args[1], types.intp)
    return builder.gep(builder.bitcast(start, _VECTOR.as_pointer()), [row])


@intrinsic
def load(_: Any, array: Any, row: Any) -> Any:
    """Read a row of a contiguous float32 array whose rows have `WIDTH` entries."""

    def emit(context: Any, builder: Any, signature: Any, given: Any) -> Any:
        return builder.load(_address(context, builder, signature, given), align=4)

    return _LANES(array, row), emit


@intrinsic
def number(_: Any, array: Any, place: Any) -> Any:
    """Read one entry of a contiguous array as if it were flat. The place is not checked."""

    def emit(context: Any, builder: Any, signature: Any, given: Any) -> Any:
        start = context.make_array(array)(context, builder, given[0]).data
        return builder.load(
            builder.gep(start, [context.cast(builder, given[1], place, types.intp)])
        )

    return array.dtype(array, place), emit


@intrinsic
def store(_: Any, array: Any, row: Any, value: Any) -> Any:
    """Write a row that `load` can read. A single number fills the whole row."""

    def emit(context: Any, builder: Any, signature: Any, given: Any) -> None:
        vector = _broadcast(context, builder, given[2], signature.args[2])
        builder.store(vector, _address(context, builder, signature, given), align=4)

    return types.void(array, row, value), emit


def _emitter(instruction: Callable[..., Any]) -> Callable[..., Any]:
    def emit(context: Any, builder: Any, signature: Any, given: Any) -> Any:
        pairs = zip(given, signature.args, strict=True)
        return instruction(builder, *(_broadcast(context, builder, *pair) for pair in pairs))

    return emit


def _binary(instruction: Callable[..., Any]) -> Any:
    return intrinsic(lambda _, left, right: (_LANES(left, right), _emitter(instruction)))


def _call(builder: Any, name: str, result: Any, *given: Any) -> Any:
    kind = ir.FunctionType(result, [value.type for value in given])
    function = cgutils.get_or_insert_function(builder.module, kind, f"llvm.{name}.v{WIDTH}f32")
    return builder.call(function, given, fastmath=("fast",))


def _overload(symbol: Callable[..., Any], name: str) -> None:
    """Emit an operator's instruction in place. Numba's ``overload`` would compile a function."""
    type_callable(symbol)(lambda _: lambda left, right: _LANES if _LANES in (left, right) else None)
    emit = _emitter(lambda builder, *pair: getattr(builder, name)(*pair, flags=("fast",)))
    lower_builtin(symbol, _LanesType, types.Any)(emit)
    lower_builtin(symbol, types.Number, _LanesType)(emit)


_overload(operator.add, "fadd")
_overload(operator.sub, "fsub")
_overload(operator.mul, "fmul")

# Lane by lane: max(x, y), min(x, y), x / √y, and y where x > 0 and else 0.
larger = _binary(lambda b, x, y: b.select(b.fcmp_ordered(">", x, y), x, y))
smaller = _binary(lambda b, x, y: b.select(b.fcmp_ordered("<", x, y), x, y))
over_root = _binary(lambda b, x, y: b.fdiv(x, _call(b, "sqrt", _VECTOR, y), flags=("fast",)))
where_positive = _binary(
    lambda b, x, y: b.select(b.fcmp_ordered(">", x, _VECTOR(None)), y, _VECTOR(None))
)


@overload_method(_LanesType, "clip", strict=False)
def _clip(value: Any, low: Any, high: Any) -> Any:
    return lambda value, low, high: smaller(larger(value, low), high)


@intrinsic
def total(_: Any, value: Any) -> Any:
    """Add up the lanes."""

    def emit(context: Any, builder: Any, signature: Any, given: Any) -> Any:
        single = ir.FloatType()
        return _call(builder, "vector.reduce.fadd", single, single(0), given[0])

    return types.float32(value), emit


@intrinsic
def call_gradient(_: Any, address: Any, outputs: Any, targets: Any, parameter: Any) -> Any:
    """Call a loss's compiled gradient by its address, so that one kernel serves every loss."""

    def emit(context: Any, builder: Any, signature: Any, given: Any) -> None:
        kind = ir.FunctionType(context.get_value_type(types.void), [v.type for v in given[1:]])
        builder.call(builder.inttoptr(given[0], kind.as_pointer()), given[1:])

    return types.void(address, outputs, targets, parameter), emit
