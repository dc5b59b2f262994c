"""Non-negative numbers with an unlimited exponent, since a deep path norm can overflow a float.

`Magnitude` is one such number, and `Magnitudes` is an array of them.
"""

from __future__ import annotations

import decimal
import math
import operator
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from fractions import Fraction
from functools import cache
from numbers import Real
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from dagnorm._common.errors import DagnormError

_LOG10_2 = math.log10(2)
_BEYOND_FLOAT = 1100  # 2 to this power overflows a float, and its inverse rounds to zero
_SAFE_EXPONENT = 1000  # a float holds 2 to any power between minus this and this
# The factor that turns log10 into each of NumPy's logarithms.
_LOGARITHMS: dict[np.ufunc, float] = {np.log: math.log(10), np.log2: math.log2(10), np.log10: 1}
_OPERATORS: dict[np.ufunc, Callable[..., object]] = {
    np.add: operator.add, np.subtract: operator.sub, np.multiply: operator.mul,
    np.divide: operator.truediv, np.power: operator.pow, np.sqrt: lambda x: x**0.5,
    np.maximum: max, np.minimum: min, np.equal: operator.eq, np.not_equal: operator.ne,
    np.less: operator.lt, np.less_equal: operator.le,
    np.greater: operator.gt, np.greater_equal: operator.ge,
}  # fmt: skip


def _decimal_context(digits: int, rounding: str = decimal.ROUND_HALF_EVEN) -> decimal.Context:
    return decimal.Context(digits, rounding, Emin=decimal.MIN_EMIN, Emax=decimal.MAX_EMAX)


class _FloatIfItFits(type):
    """A metaclass that makes a magnitude an instance of ``float`` too, if a float can hold it.

    NumPy, pandas and json read a float's bits directly. If every magnitude were a float, they
    would silently read a huge one as inf and a tiny one as 0.
    """

    def __call__(cls, value: Any = 0.0, exponent: int = 0) -> Any:
        if isinstance(value, Magnitude):
            value, exponent = value.mantissa, exponent + value.exponent
        elif not 0 <= value < math.inf:
            raise DagnormError(f"A magnitude must be finite and at least 0, not {value}.")
        elif isinstance(value, int):  # it may be too large for a float
            shift = value.bit_length()
            value, exponent = value / (1 << shift), exponent + shift
        mantissa, shift = math.frexp(abs(value))
        exponent = int(exponent) + shift if value else 0
        kind: Any = _without_float(cls)
        if sys.float_info.min_exp <= exponent <= sys.float_info.max_exp:
            self = float.__new__(_with_float(kind), math.ldexp(mantissa, exponent))
        else:
            self = object.__new__(kind)
        self.mantissa, self.exponent = mantissa, exponent
        return self


@cache
def _with_float(kind: type) -> Any:
    """Return the subclass of ``kind`` that also inherits from float."""
    return _FloatIfItFits(kind.__name__, (kind, float), {"__module__": __name__})


def _without_float(kind: type) -> type:
    """Undo `_with_float`."""
    return kind.__bases__[0] if issubclass(kind, float) else kind


if TYPE_CHECKING:  # type checkers should accept a magnitude wherever a float is expected
    _Number = float
else:
    _Number = object


class Magnitude(_Number, metaclass=_FloatIfItFits):
    """The number ``value · 2**exponent``, which never overflows or underflows.

    Where its value fits a float it is one, so it can be logged, rounded and put in a table. Its
    arithmetic, comparisons, text, ``m.log10`` and ``np.log(m)`` are right at any size, and a result
    below 0 is a plain float. ``float(m)`` is ``inf`` or 0 where a float cannot hold it.
    """

    _rounding = decimal.ROUND_HALF_EVEN  # used when the number is printed
    mantissa: float
    exponent: int

    if TYPE_CHECKING:

        def __new__(cls, value: float = 0.0, exponent: int = 0) -> Magnitude: ...

    @classmethod
    def of(cls, number: float) -> Magnitude:
        """Return a number or a magnitude as a magnitude."""
        return number if isinstance(number, Magnitude) else cls(number)

    @classmethod
    def from_log10(cls, log10: float) -> Magnitude:
        """Return ``10**log10``."""
        return cls() if log10 == -math.inf else cls(10.0) ** log10

    @property
    def log10(self) -> float:
        """The decimal logarithm, which is ``-inf`` for zero."""
        if not self:
            return -math.inf
        if self._fits_float():
            return math.log10(float(self))
        return math.log10(self.mantissa) + self.exponent * _LOG10_2

    def to_json(self) -> dict[str, float | None]:
        """Return ``{"log10": ..., "value": ...}``, with None where a float cannot hold it."""
        return {
            "log10": self.log10 if self else None,
            "value": float(self) if self._fits_float() else None,
        }

    def rounded_up(self, digits: int = 6) -> str:
        """Return the number as text with ``digits`` significant digits, rounded up."""
        return self._text(digits, decimal.ROUND_CEILING)

    def item(self) -> float:
        """Return a plain float. Unlike ``float(m)``, raise `DagnormError` if it would overflow."""
        if self.exponent > sys.float_info.max_exp:
            raise DagnormError(f"{self} is too large for a float. Use its log10.")
        return float(self)

    def _fits_float(self) -> bool:
        return sys.float_info.min_exp <= self.exponent <= sys.float_info.max_exp

    def _decimal(self) -> decimal.Decimal:
        if self._fits_float():
            return decimal.Decimal(repr(float(self)))
        wide = _decimal_context(40)
        return wide.multiply(decimal.Decimal(self.mantissa), wide.power(2, self.exponent))

    def _text(self, digits: int, rounding: str) -> str:
        rounded = _decimal_context(digits, rounding).normalize(self._decimal())
        return format(rounded, "f" if -5 < rounded.adjusted() < digits else "e")

    def __str__(self) -> str:
        return self._text(6, self._rounding)

    def __repr__(self) -> str:
        return f"Magnitude({self._text(15, self._rounding)})"

    def __format__(self, spec: str) -> str:
        is_numeric_spec = any(mark in spec for mark in ".,+") or spec.endswith(tuple("eEfFgG%"))
        if not is_numeric_spec:  # only a width or an alignment
            return format(str(self), spec)
        return format(float(self) if self._fits_float() else self._decimal(), spec)

    def __reduce__(self) -> tuple[Any, ...]:
        return _without_float(type(self)), (self.mantissa, self.exponent)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        """Compute logarithms and scalar arithmetic at any size. Other ufuncs get plain floats."""
        if method == "__call__" and not options and not any(map(np.ndim, inputs)):
            if ufunc in _LOGARITHMS:
                return ufunc(float(self)) if self._fits_float() else self.log10 * _LOGARITHMS[ufunc]
            if ufunc in _OPERATORS:
                return _OPERATORS[ufunc](*(x.item() if hasattr(x, "dtype") else x for x in inputs))
        floats = (x.item() if isinstance(x, Magnitude) else x for x in inputs)
        return getattr(ufunc, method)(*floats, **options)

    def __bool__(self) -> bool:
        return self.mantissa != 0

    def __hash__(self) -> int:
        return hash(float(self))

    def _compare(self, other: Any) -> float:
        """Return a number with the sign of ``self − other``, or NaN."""
        if not isinstance(other, Magnitude):
            if not 0 <= other < math.inf:
                return -other  # negative, infinite or NaN, so it decides alone
            other = Magnitude(other)
        ours, theirs = ((bool(m), m.exponent, m.mantissa) for m in (self, other))
        return (ours > theirs) - (ours < theirs)

    def __eq__(self, other: object) -> bool:
        return self._compare(other) == 0 if isinstance(other, Magnitude | Real) else NotImplemented

    def __ne__(self, other: object) -> bool:
        return self._compare(other) != 0 if isinstance(other, Magnitude | Real) else NotImplemented

    def __lt__(self, other: float) -> bool:
        return self._compare(other) < 0 if isinstance(other, Magnitude | Real) else NotImplemented

    def __le__(self, other: float) -> bool:
        return self._compare(other) <= 0 if isinstance(other, Magnitude | Real) else NotImplemented

    def __gt__(self, other: float) -> bool:
        return self._compare(other) > 0 if isinstance(other, Magnitude | Real) else NotImplemented

    def __ge__(self, other: float) -> bool:
        return self._compare(other) >= 0 if isinstance(other, Magnitude | Real) else NotImplemented

    def __add__(self, other: Any) -> Magnitude:
        if not _is_valid_magnitude(other):
            return self.item() + other
        small, large = sorted((self, Magnitude.of(other)))
        tail = math.ldexp(small.mantissa, small.exponent - large.exponent)
        return Magnitude(large.mantissa + tail, large.exponent)

    def __sub__(self, other: Any) -> Any:
        if not _is_valid_magnitude(other):
            return self.item() - other
        small, large = sorted((self, Magnitude.of(other)))
        tail = math.ldexp(small.mantissa, small.exponent - large.exponent)
        gap = Magnitude(large.mantissa - tail, large.exponent)
        return -gap if self < other else gap

    def __mul__(self, other: Any) -> Magnitude:
        if not _is_valid_magnitude(other):
            return self.item() * other
        other = Magnitude.of(other)
        return Magnitude(self.mantissa * other.mantissa, self.exponent + other.exponent)

    __radd__ = __add__
    __rmul__ = __mul__

    def __truediv__(self, other: Any) -> Magnitude:
        if not _is_valid_magnitude(other):
            return self.item() / other
        other = Magnitude.of(other)
        return Magnitude(self.mantissa / other.mantissa, self.exponent - other.exponent)

    def __rtruediv__(self, other: Any) -> Magnitude:
        return Magnitude(other) / self if _is_valid_magnitude(other) else other / self.item()

    def __rsub__(self, other: Any) -> Any:
        return Magnitude(other) - self if _is_valid_magnitude(other) else other - self.item()

    def __neg__(self) -> float:
        return -self.item()

    def __float__(self) -> float:
        if self.exponent > sys.float_info.max_exp:
            return math.inf
        return math.ldexp(self.mantissa, self.exponent)

    def __abs__(self) -> Magnitude:
        return self

    def __pow__(self, power: float) -> Magnitude:  # type: ignore[override]
        if not self or power == 1:
            return Magnitude(self.mantissa**power, self.exponent)
        if abs(power) * (abs(self.exponent) + 1) < _SAFE_EXPONENT and self._fits_float():
            return Magnitude(float(self) ** power)
        # In floats, adding a huge exponent would round away the mantissa's digits.
        log2 = (self.exponent + Fraction(math.log2(self.mantissa))) * Fraction(power)
        return Magnitude(2.0 ** float(log2 % 1), math.floor(log2))


def _is_valid_magnitude(value: Any) -> bool:
    """Whether a `Magnitude` can hold the value. If not, arithmetic falls back to floats."""
    if isinstance(value, Magnitude):
        return True
    is_number = isinstance(value, float | int | np.floating | np.integer)
    return is_number and 0 <= value < math.inf


class _UpperBound(Magnitude):
    """A magnitude whose text is rounded up in any format, so that the text is a bound too."""

    __slots__ = ()
    _rounding = decimal.ROUND_CEILING

    def __format__(self, spec: str) -> str:
        digits, kind = re.findall(r"(?:\.(\d+))?([efg%]?)$", spec.lower())[0]
        if not (digits or kind):
            return super().__format__(spec)
        places = int(digits or 6)
        if kind == "%":  # a percentage shows two more decimals of the number
            places, kind = places + 2, "f"
        # Round up first. Formatting the rounded number by the full spec then changes no digit.
        with decimal.localcontext(rounding=self._rounding):
            text = format(self._decimal(), f".{places}{kind or 'g'}")
        return format(float(text) if self._fits_float() else decimal.Decimal(text), spec)


class Magnitudes:
    """An array of magnitudes, ``values · 2**exponents``.

    Indexing gives a `Magnitude` or a smaller array. ``numpy.asarray`` gives floats, which may
    overflow; ``log10`` does not.
    """

    __slots__ = ("exponents", "mantissas")
    _entry_type = Magnitude

    def __init__(self, values: ArrayLike, exponents: ArrayLike = 0) -> None:
        mantissas, shifts = np.frexp(np.asarray(values, dtype=np.float64))
        self.mantissas: NDArray[np.float64] = np.asarray(mantissas)
        self.exponents: NDArray[np.int64] = np.where(
            mantissas == 0, 0, shifts + np.asarray(exponents, dtype=np.int64)
        )

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the array."""
        return self.mantissas.shape

    @property
    def log10(self) -> NDArray[np.float64]:
        """The decimal logarithms, with ``-inf`` for zeros."""
        with np.errstate(divide="ignore"):
            return np.log10(2 * self.mantissas) + (self.exponents - 1) * _LOG10_2

    def sum(self) -> Magnitude:
        """Return the sum of all entries."""
        values, top = split_exponent(self)
        return self._entry_type(float(values.sum()), top)

    def largest(self) -> Magnitude:
        """Return the largest entry."""
        values, top = split_exponent(self)
        return self._entry_type(float(values.max(initial=0)), top)

    def reshape(self, *shape: int) -> Magnitudes:
        """Return the same entries in another shape."""
        return type(self)(self.mantissas.reshape(shape), self.exponents.reshape(shape))

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        return np.asarray(_ldexp(self.mantissas, self.exponents), dtype=dtype)

    def __len__(self) -> int:
        return len(self.mantissas)

    def __getitem__(self, index: Any) -> Any:
        mantissas, exponents = self.mantissas[index], self.exponents[index]
        if np.ndim(mantissas) == 0:
            return self._entry_type(float(mantissas), int(exponents))
        return type(self)(mantissas, exponents)

    def __iter__(self) -> Iterator[Any]:
        return (self[i] for i in range(len(self)))

    def __mul__(self, other: Magnitudes | Magnitude | ArrayLike) -> Magnitudes:
        if isinstance(other, Magnitude):
            other = Magnitudes(other.mantissa, other.exponent)
        elif not isinstance(other, Magnitudes):
            other = Magnitudes(other)
        return Magnitudes(self.mantissas * other.mantissas, self.exponents + other.exponents)

    def __pow__(self, power: float) -> Magnitudes:
        if power == 1:
            return self
        nonzero = self.mantissas != 0
        log2_mantissas = np.log2(np.where(nonzero, self.mantissas, 1))
        whole, fraction = np.divmod(self.exponents * power, 1.0)
        carry, fraction = np.divmod(fraction + power * log2_mantissas, 1.0)
        return Magnitudes(np.exp2(fraction) * nonzero, whole + carry)

    def __repr__(self) -> str:
        # NumPy lays out and abbreviates an array of indices, and each prints as its entry.
        text = np.array2string(
            np.arange(self.mantissas.size).reshape(self.shape),
            separator=", ",
            threshold=50,
            formatter={"int": lambda i: str(self[np.unravel_index(i, self.shape)])},
        )
        return f"Magnitudes({text})"


class _UpperBounds(Magnitudes):
    __slots__ = ()
    _entry_type = _UpperBound


def upper_bound(value: Any) -> Any:
    """Return the same `Magnitude` or `Magnitudes`, which will round up when printed."""
    if isinstance(value, Magnitudes):
        return _UpperBounds(value.mantissas, value.exponents)
    return _UpperBound(value)


def split_exponent(magnitudes: Magnitudes) -> tuple[NDArray[np.float64], int]:
    """Return floats below 1 and one exponent e, such that the entries are ``floats · 2**e``.

    Entries far below the largest underflow to 0.
    """
    present = magnitudes.exponents[magnitudes.mantissas != 0]
    top = int(present.max()) if present.size else 0
    return _ldexp(magnitudes.mantissas, magnitudes.exponents - top), top


def concatenate_flat(parts: Sequence[Magnitudes]) -> Magnitudes:
    """Flatten each array and concatenate them."""
    return Magnitudes(
        np.concatenate([part.mantissas.ravel() for part in parts]),
        np.concatenate([part.exponents.ravel() for part in parts]),
    )


def _ldexp(mantissas: NDArray[np.float64], exponents: NDArray[np.int64]) -> NDArray[np.float64]:
    with np.errstate(over="ignore", under="ignore"):
        return np.ldexp(mantissas, exponents.clip(-_BEYOND_FLOAT, _BEYOND_FLOAT).astype(np.int32))
