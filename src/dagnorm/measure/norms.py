"""Path norms and the output bound, and what a norm is made of: layers, paths and shares."""

from numbers import Integral
from typing import TYPE_CHECKING, Any

from dagnorm._common.declared_ranges import Range
from dagnorm._common.errors import DagnormError, import_extra
from dagnorm.measure.results import HeavyPath, LayerMass, Per, Summary
from dagnorm.measure.subject import Subject, measurable
from dagnorm.network.collector import collector_paused
from dagnorm.network.rule import Rule

if TYPE_CHECKING:
    import torch

MAX_PATHS = 10_000


def weighted_path_norm(
    subject: Subject,
    example: Any = None,
    *,
    base: float = 3,
    q: float = 1,
    dtype: "torch.dtype | None" = None,
    x_range: Range = None,
    per: Per = None,
) -> Any:
    """Return ``(Σ_paths (base**relus · Π abs(w))**q)**(1/q)`` as a `Magnitude` (Definition 2).

    ``subject`` is a `Graph`, a `Network`, or a module followed by its example input. An input
    declared to lie in ``x_range=(lo, hi)`` starts its paths with ``max(abs lo, abs hi)``.
    ``dtype=torch.float32`` runs a network's matrix products in float32, not float64, with
    the same range.

    ``per="output"`` or ``"input"`` returns `Magnitudes`: the norm of the paths that end, or
    start, at each entry, always in float64. Paths that start at a bias belong to no input.
    """
    rule, float32 = Rule("norm", base, q), _is_float32(dtype)
    check_per(per)
    with collector_paused():
        mass = measurable(subject, example, x_range).mass(rule, per, float32=float32)
    return mass ** (1 / q)


def path_norm(
    subject: Subject,
    example: Any = None,
    *,
    q: float = 1,
    dtype: "torch.dtype | None" = None,
    x_range: Range = None,
    per: Per = None,
) -> Any:
    """Return the classical path norm: `weighted_path_norm` at base 1."""
    return weighted_path_norm(subject, example, base=1, q=q, dtype=dtype, x_range=x_range, per=per)


def output_bound(
    subject: Subject, example: Any = None, *, x_range: Range = None, per: Per = None
) -> Any:
    """Return a bound on ``‖f(x)‖₁`` for every x in ``x_range``, by default [−1, 1].

    ``per="output"`` bounds the size of each output.
    """
    check_per(per)
    with collector_paused():
        return measurable(subject, example, x_range).bound(Rule("output"), per)


def check_per(per: Per) -> None:
    if per not in (None, "input", "output"):
        raise DagnormError(f'per must be None, "input" or "output", not {per!r}.')


def layer_masses(
    subject: Subject, example: Any = None, *, base: float = 3, x_range: Range = None
) -> list[LayerMass]:
    """Return the mass after each layer, in the order they run, from the inputs on."""
    return list(measurable(subject, example, x_range).layers(Rule("norm", base)))


def heaviest_paths(
    subject: Subject, example: Any = None, *, k: int = 5, base: float = 3, x_range: Range = None
) -> list[HeavyPath]:
    """Return the ``k`` paths that add most to the norm, heaviest first.

    In a convolutional network they are often one path at neighbouring positions, of equal mass.
    """
    if not isinstance(k, Integral) or not 0 <= k <= MAX_PATHS:
        raise DagnormError(f"The number of paths must be from 0 to {MAX_PATHS:,}, not {k!r}.")
    network, rule = measurable(subject, example, x_range), Rule("norm", base)
    if k == 0:
        return []
    norm = network.mass(rule)
    return [HeavyPath(neurons, mass, mass / norm) for neurons, mass in network.heaviest(rule, k)]


def saliency(
    subject: Subject,
    example: Any = None,
    *,
    base: float = 1,
    dtype: "torch.dtype | None" = None,
    x_range: Range = None,
) -> dict[str, Any]:
    """Return ``abs(w) · ∂P/∂abs(w) / P`` for each parameter, by name and in its shape.

    That is the share of the norm P whose paths use the weight, so a layer that every path
    crosses once sums to 1, and rescaling a neuron changes nothing. Batch norm's ``weight`` and
    ``bias`` get the shares of its scale and bias edges. A graph has one entry, ``"weight"``, over
    its trainable edges.

    The factors of a reparametrisation get their shares by the chain rule, so those can be negative.
    On a ReLU network without max pooling or batch norm, the shares are proportional to SynFlow's.
    """
    torch = import_extra("torch", extra="torch", feature="saliency")
    rule, float32 = Rule("norm", base), _is_float32(dtype)
    shares = measurable(subject, example, x_range).shares(rule, float32=float32)
    return {
        name: torch.as_tensor(share).to(dtype or torch.float64) for name, share in shares.items()
    }


def summary(subject: Subject, example: Any = None) -> Summary:
    """Count a network's inputs, outputs, depth, nonlinear neurons and parameters."""
    return measurable(subject, example).summary()


def _is_float32(dtype: object) -> bool:
    """Check a dtype by its name, so that measuring a graph does not import torch."""
    if str(dtype) not in ("None", "torch.float32", "torch.float64"):
        raise DagnormError(f"dtype must be torch.float32 or torch.float64, not {dtype!r}.")
    return str(dtype) == "torch.float32"
