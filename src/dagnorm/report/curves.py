"""The plot of a certificate's bounds against the number of rows."""

import math

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from dagnorm._common.errors import DagnormError
from dagnorm._common.wording import format_number
from dagnorm.bounds.rounding import text_above
from dagnorm.certificates import Bound, Certificate
from dagnorm.certificates.display import bound_label
from dagnorm.certificates.projection import baseline_at, value_at
from dagnorm.certificates.records import LARGEST_LOSS
from dagnorm.report.canvas import (
    BLUE,
    FAINT,
    GREEN,
    INK,
    MUTED,
    ORANGE,
    PURPLE,
    YELLOW,
    canvas,
    log_ticks,
    styled,
)

_COLOURS = {
    "a_posteriori": ORANGE,
    "a_priori": PURPLE,
    "base_aware": BLUE,
    "depth_aware": YELLOW,
    "compression": GREEN,
    "betting": GREEN,
    "binomial": GREEN,
    "kl": BLUE,
    "bernstein": ORANGE,
}
_MOST_DECADES = 9  # to the right of the user's n
_LARGEST_VISIBLE = 1e4  # the y axis is not stretched for a bound above this
_LOWEST_VISIBLE = 1e-12
_TINY, _HUGE = 1e-30, 1e30  # stand for 0 and infinity, which a log axis cannot show


@styled
def bounds(certificate: Certificate, *, true_risk: float | None = None) -> Figure:
    """Plot how each of a certificate's bounds would fall with more rows, and return the figure.

    The curves keep the measured losses fixed, so only the points at the certificate's own n are
    certified. Shading marks where a bound is vacuous, and where it beats the best constant.

    Args:
        certificate: What `certify` returned, or a regressor's ``certificate_``.
        true_risk: The true risk, if it is known from a simulation. It is drawn in place of the
            measured one.
    """
    if not isinstance(certificate, Certificate):
        raise DagnormError(
            f"Pass a Certificate, not a {type(certificate).__name__}: what certify returned, or a "
            "regressor's certificate_."
        )
    if certificate.risk == math.inf:
        raise DagnormError("Labels without a range have no bounds on the risk. Pass a y_range.")
    cert, largest = certificate, LARGEST_LOSS[certificate.task]
    drawn = [bound for bound in cert.bounds.values() if bound.status != "inapplicable"]
    rows = _row_counts(cert, drawn)
    curves = [[value_at(cert, bound, n) for n in rows] for bound in drawn]
    risk = cert.empirical_risk if true_risk is None else true_risk
    levels = [largest / 10, risk, cert.baseline, *(curve[-1] for curve in curves)]
    top = 3 * max(
        [3 * largest, *(bound.value for bound in drawn if bound.value < _LARGEST_VISIBLE)]
    )
    bottom = max(min(level for level in levels if level > 0) / 2, _LOWEST_VISIBLE)

    figure, (panel,) = canvas("Each bound against the number of rows", 5.2)
    panel.set(xscale="log", yscale="log", xlabel="rows, n")
    panel.set_ylabel("risk (half the MSE)" if cert.task == "regression" else "error rate")
    for bound, curve in zip(drawn, curves, strict=True):
        colour, indicative = _COLOURS[bound.name], bound.status == "indicative"
        label = f"{bound_label(bound.name)}: {text_above(bound.value, 3)}"
        if indicative:
            label += ", indicative"
        if curve[-1] > top:
            label += ", off the chart"
        line = "--" if indicative else "-"
        panel.plot(rows, np.minimum(curve, _HUGE), line, color=colour, linewidth=2, label=label)
        panel.plot(cert.n, min(bound.value, _HUGE), "o", color=colour, mec="white", ms=8, zorder=4)
    name = "measured" if true_risk is None else "true risk"
    panel.axhline(
        max(risk, _TINY), color=INK, linestyle=":", label=f"{name}: {format_number(risk)}"
    )
    _shade_regions(panel, cert, rows, top)
    log_ticks(panel.xaxis, math.log10(rows[0]), math.log10(rows[-1]))
    log_ticks(panel.yaxis, math.log10(bottom), math.log10(top))
    panel.grid()
    figure.legend(loc="outside lower center", ncols=2, columnspacing=1.2)
    return figure


def _row_counts(cert: Certificate, drawn: list[Bound]) -> list[int]:
    """Return the x values, which extend until each bound that can beats the best constant."""
    goal = baseline_at(cert, cert.n * 10**_MOST_DECADES) or LARGEST_LOSS[cert.task] / 4
    decades = 2
    for bound in drawn:
        further = range(1, _MOST_DECADES)
        needed = next((k for k in further if value_at(cert, bound, cert.n * 10**k) < goal), 0)
        decades = max(decades, needed + 1)
    rows = np.geomspace(max(cert.n / 300, 2), cert.n * 10.0**decades, 120)
    return sorted({max(cert.n, 2), *map(round, rows.tolist())})


def _shade_regions(panel: Axes, cert: Certificate, rows: list[int], top: float) -> None:
    largest = LARGEST_LOSS[cert.task]
    label = f"vacuous from {largest:g} up"
    panel.axhspan(largest, top, color=FAINT, alpha=0.7, linewidth=0, zorder=0, label=label)
    if any(levels := [baseline_at(cert, n) for n in rows]):
        label = "certified to beat a constant"
        tops = np.maximum(levels, _TINY)
        panel.fill_between(rows, _TINY, tops, color=GREEN, alpha=0.12, lw=0, zorder=0, label=label)
    here = max(cert.n, 2)
    panel.axvline(here, color=MUTED, linewidth=1)
    panel.annotate(
        f"n = {cert.n:,}",
        (here, 1),
        (0, 3),
        xycoords=panel.get_xaxis_transform(),
        textcoords="offset points",
        ha="center",
    )
