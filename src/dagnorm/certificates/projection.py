"""What a certificate would say on another number of rows that looked the same."""

import math

from dagnorm.bounds.bets import betting_from_costs, variance_by_moments
from dagnorm.bounds.means import baseline_error, binomial, compression
from dagnorm.certificates.records import LARGEST_LOSS, Bound, Findings, SampleMeans

_FALLING = ("complexity", "confidence", "variance")  # the terms that fall like 1/√n
_MOST_ROWS = 10**12


def baseline_from(means: SampleMeans, n: int, delta: float) -> float:
    """Return the lower bound on the best constant's risk."""
    if means.classes:
        return baseline_error(means.top_frequency, classes=means.classes, n=n, delta=delta)
    fourth = means.label_fourth_moment
    return variance_by_moments(means.label_variance, fourth=fourth, n=n, delta=delta) / 2


def baseline_at(cert: Findings, n: int) -> float:
    """Return the baseline on n rows. A certificate without sample means keeps its own."""
    if cert.means is None or not cert.baseline_delta:
        return cert.baseline
    return baseline_from(cert.means, n, cert.baseline_delta)


def value_at(cert: Findings, bound: Bound, n: int) -> float:
    """Return what a bound would be on n rows with the same losses and margins."""
    if "deviation" not in bound.terms:
        factors = dict.fromkeys(_FALLING, math.sqrt(cert.n / n))
        factors["range"] = (cert.n - 1) / (n - 1)  # Bernstein's term that falls like 1/n
        return sum(term * factors.get(name, 1) for name, term in bound.terms.items())
    largest, bits = LARGEST_LOSS[cert.task], float(bound.given.get("bits", 0))
    if bound.name == "binomial":
        return binomial(cert.empirical_risk * n, n=n, delta=bound.delta)
    if bound.name != "kl" and cert.means is not None and cert.means.bet_costs:
        return largest * betting_from_costs(cert.means.bet_costs, n=n, delta=bound.delta, bits=bits)
    return largest * compression(cert.empirical_risk / largest, bits=bits, n=n, delta=bound.delta)


def rows_to_beat_a_constant(cert: Findings) -> int | None:
    """Return about how many such rows would make the certificate informative, to two digits.

    It is None if the certificate is informative already, or if no number would do.
    """
    certified = [bound for bound in cert.bounds.values() if bound.status == "certified"]
    if cert.informative or cert.means is None or not cert.baseline_delta:
        return None

    def enough(n: int) -> bool:
        level = baseline_at(cert, n)
        return any(value_at(cert, bound, n) < level for bound in certified)

    low, high = cert.n, _MOST_ROWS
    if not enough(high):
        return None
    while high > 1.01 * low + 1:  # bisect on a log scale, to within 1%
        middle = max(math.isqrt(low * high), low + 1)
        low, high = (low, middle) if enough(middle) else (middle, high)
    unit = 10 ** max(len(str(high)) - 2, 0)
    return math.ceil(high / unit) * unit
