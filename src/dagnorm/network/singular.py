"""Upper bounds on the largest singular value of a matrix or a convolution, rounding included.

docs/background/methods.md has the proofs. Costs are in floating-point operations, never in seconds,
so that a bound does not depend on the machine.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from dagnorm._common.magnitude import Magnitude
from dagnorm.network.scaled_sum import ldexp

_EPSILON = 2.0**-52
_MOST_ROWS, _MOST_COST = 4096, 2**37  # a larger matrix is bounded in blocks of rows
_LANCZOS_ROWS = 500  # from here on, one eigenvalue is cheaper than all
MOST_ENTRIES = 2**24  # in a matrix or a spectrum that is made only to be measured
_FFT_ROUNDING = 1 + 1e-9
_SAFE_BITS = 200  # entries within 2**±this can be squared without overflow or underflow
_MARGIN_GROWTH = 32  # the factor on the margin after each proof that fails
_LANCZOS_STEPS, _STEPS_PER_CHECK = 400, 10
_BREAKDOWN = 1e-12  # a shorter residual, relative to the eigenvalue, ends the Krylov space
_CONVERGED = 1e-13  # the relative rise of the eigenvalue between two checks
_FINENESSES = 64, 16, 8, 6, 4, 3, 2  # points of the frequency grid for each degree, finest first


def largest_singular_value(matrices: Tensor) -> Magnitude:
    """Return a bound on the spectral norms of a stack of float64 or complex128 matrices."""
    matrices = matrices if matrices.shape[-2] <= matrices.shape[-1] else matrices.mT
    rows, columns = matrices.shape[-2:]
    step = min(_MOST_ROWS, max(1, _MOST_COST // (2 * rows * columns)))
    return sum(map(_squared_norm, matrices.split(step, -2)), Magnitude()) ** 0.5


def cost(count: int, rows: int, columns: int) -> int:
    """Return about what `largest_singular_value` costs for so many real matrices."""
    few, many = sorted((rows, columns))
    # The terms are the Gram matrix, its top eigenvalue, and the passes over the two matrices.
    return count * (few**2 * (2 * many + 8 * min(few, 512)) + 500 * few**2 + 40 * few * many)


def _squared_norm(matrices: Tensor) -> Magnitude:
    """Estimate the top eigenvalue t of ``A A*``, and prove it by factorising ``t I − A A*``."""
    rows, columns = matrices.shape[-2:]
    parts = torch.view_as_real(matrices) if matrices.is_complex() else matrices
    if not (largest := max(-float(parts.amin()), float(parts.amax()))):
        return Magnitude()
    bits = math.frexp(largest)[1]
    if abs(bits) <= _SAFE_BITS:
        bits = 0
    matrices = ldexp(matrices, -bits)
    gram = matrices @ matrices.mH
    top, margin = _top_eigenvalue(gram), 8 * rows * _EPSILON
    while True:
        trial, shifted = top * (1 + margin), -gram
        shifted.diagonal(0, -2, -1).add_(trial)
        if not torch.linalg.cholesky_ex(shifted).info.any():
            rounding = 2 * rows * (rows + columns + 16) * _EPSILON
            return Magnitude(trial * (1 + rounding), 2 * bits)
        margin *= _MARGIN_GROWTH


def _top_eigenvalue(gram: Tensor) -> float:
    if gram.shape[-1] < _LANCZOS_ROWS or gram.is_complex():
        return float(torch.linalg.eigvalsh(gram).max())
    return max(map(_lanczos, gram.reshape(-1, *gram.shape[-2:])))


def _lanczos(gram: Tensor) -> float:
    """Return the top eigenvalue on a Krylov space, grown until that value has settled."""
    size, top = len(gram), float(gram.diagonal().max())
    basis, images = gram.new_zeros(2, min(size, _LANCZOS_STEPS), size)
    vector = torch.randn(size, generator=torch.Generator().manual_seed(0), device="cpu").to(gram)
    for step in range(1, len(basis) + 1):
        basis[step - 1] = vector / vector.norm()
        vector = images[step - 1] = gram @ basis[step - 1]
        for _ in range(2):  # one pass of Gram-Schmidt leaves too much rounding error
            vector = vector - basis[:step] @ vector @ basis[:step]
        exhausted = not vector.norm() > _BREAKDOWN * top
        if exhausted or step % _STEPS_PER_CHECK == 0:
            before, now = top, float(torch.linalg.eigvalsh(basis[:step] @ images[:step].T)[-1])
            top = max(before, now)
            if exhausted or before <= now <= before * (1 + _CONVERGED):
                break
    return top


class KernelAxis(NamedTuple):
    """How a convolution slides along one axis."""

    outputs: int
    taps: int
    stride: int
    dilation: int

    @property
    def phases_and_shifts(self) -> tuple[np.ndarray, np.ndarray, int]:
        """Split the input by position modulo the stride, which leaves a convolution of stride 1.

        Return the part that each tap reads, its shift there, and how many outputs are coupled.
        """
        shifts, phases = np.divmod(np.arange(self.taps) * self.dilation, self.stride)
        unit = int(np.gcd.reduce(shifts)) or 1
        parts = np.unique(phases, return_inverse=True)[1]
        return parts, shifts // unit, math.ceil(self.outputs / unit)


def unfolded_bound(kernel: Tensor, axes: Sequence[KernelAxis]) -> Magnitude:
    """Bound a convolution by its ``kernel``, (groups, outputs, inputs, *taps), as one matrix."""
    reads = [min(int(np.bincount(axis.phases_and_shifts[0]).max()), axis.outputs) for axis in axes]
    return largest_singular_value(kernel.flatten(2)) * math.sqrt(math.prod(reads))


def fourier_bound(kernel: Tensor, axes: Sequence[KernelAxis], allowance: float) -> Magnitude | None:
    """Bound a convolution by its spectrum, on the finest grid that costs at most ``allowance``."""
    phases, shifts, coupled = zip(*(axis.phases_and_shifts for axis in axes), strict=True)
    degrees, parts = [int(s[-1]) for s in shifts], [int(p.max()) + 1 for p in phases]
    groups, outputs, inputs = kernel.shape[:3]
    columns = inputs * math.prod(parts)
    padded = [n + degree if degree else 1 for n, degree in zip(coupled, degrees, strict=True)]
    for fineness in _FINENESSES:
        grid = [min(n, fineness * degree or 1) for n, degree in zip(padded, degrees, strict=True)]
        count = groups * math.prod(grid[:-1]) * (grid[-1] // 2 + 1)
        fits = 2 * count * outputs * columns <= MOST_ENTRIES
        if fits and 4 * cost(count, outputs, columns) <= allowance:
            break
    else:
        return None
    split = kernel.new_zeros(groups, outputs, inputs, *parts, *(d + 1 for d in degrees))
    where: Any = (..., *np.ix_(*phases), *np.ix_(*shifts))
    split[where] = kernel
    spectrum = torch.fft.rfftn(split, grid).reshape(groups, outputs, columns, -1).movedim(-1, 0)
    coarse = sum(n < full for n, full in zip(grid, padded, strict=True))
    off_grid = math.cos(math.pi / (2 * fineness)) ** -coarse  # the most by which it misses a peak
    return largest_singular_value(spectrum.contiguous()) * off_grid * _FFT_ROUNDING
