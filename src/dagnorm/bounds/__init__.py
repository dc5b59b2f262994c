"""Generalisation bounds as formulas on plain numbers.

Arguments with the same name mean the same in every function:

- ``n`` is the number of rows.
- ``d`` is the number of inputs, plus 1 if the network has biases. Inputs lie in [−1, 1].
- ``delta`` is the probability that the bound fails.
- A norm is a number or a `Magnitude`.

``R`` is the true risk and ``R_S`` the mean loss on the sample. Results are floats rounded to the
safe side, and ``inf`` past a float's range. A bound that is a sum also gives its parts:
``a_posteriori.terms(6, d=11, n=10**5)``.

Read ``paper`` first, which has the paper's theorems. ``sharper`` improves on them. ``means`` and
``bets`` bound a mean loss without any norm. ``inverse`` solves a bound for a size, and ``planner``
serves ``dagnorm bound``. ``arguments``, ``formula`` and ``rounding`` are shared helpers.
"""

from dagnorm.bounds.bets import betting
from dagnorm.bounds.inverse import blocks_needed, relus_needed, rows_needed
from dagnorm.bounds.means import (
    baseline_error,
    bernstein,
    compression,
    kl,
    kl_low,
    kl_up,
    r2,
    variance_low,
)
from dagnorm.bounds.paper import (
    a_posteriori,
    a_priori,
    approximation,
    densenet_a_priori,
    densenet_relus,
    least_lambda,
    rademacher,
    uniform_deviation,
)
from dagnorm.bounds.sharper import (
    base_aware,
    base_aware_margin,
    base_aware_rademacher,
    depth_aware,
    depth_aware_margin,
    depth_aware_rademacher,
)

__all__ = [
    "a_posteriori",
    "a_priori",
    "approximation",
    "base_aware",
    "base_aware_margin",
    "base_aware_rademacher",
    "baseline_error",
    "bernstein",
    "betting",
    "blocks_needed",
    "compression",
    "densenet_a_priori",
    "densenet_relus",
    "depth_aware",
    "depth_aware_margin",
    "depth_aware_rademacher",
    "kl",
    "kl_low",
    "kl_up",
    "least_lambda",
    "r2",
    "rademacher",
    "relus_needed",
    "rows_needed",
    "uniform_deviation",
    "variance_low",
]
