"""The picture of actual over predicted, for all rows and for each segment or class."""

from matplotlib.figure import Figure

from dagnorm.certificates.records import (
    HIGHEST_RATIO,
    LOWEST_RATIO,
    Findings,
    Total,
    level_text,
    worst_total,
)
from dagnorm.report.canvas import BLUE, FAINT, MUTED, ORANGE, canvas, name_text, styled

_MOST_LINES = 21
_LEAST_REACH = 1.6  # of the axis
_ROOM = 1.5  # A margin is cut off at this multiple of the largest ratio.


def ratios_to_draw(cert: Findings) -> list[tuple[str, Total]]:
    """Return the totals that have a ratio and a margin, with their names, the worst first."""
    if cert.segments:
        named = [("all rows", worst_total(cert.totals))]
        named += [(level_text(it), worst_total(part.totals)) for it, part in cert.segments.items()]
    else:
        by_badness = sorted(cert.totals, key=lambda total: total.badness, reverse=True)
        named = [(str(total.label), total) for total in by_badness]
    return [(name, total) for name, total in named if total and total.ratio_margin][:_MOST_LINES]


@styled
def draw_ratios(named: list[tuple[str, Total]], can_fail: bool) -> Figure:
    """Draw each ratio as a dot on its margin, over the band in which a total is right."""
    figure, (panel,) = canvas("Actual over predicted", 1.2 + 0.27 * len(named))
    panel.axvspan(LOWEST_RATIO, HIGHEST_RATIO, color=FAINT, lw=0)
    panel.axvline(1, color=MUTED, lw=0.8)
    right = max(_LEAST_REACH, _ROOM * max(total.ratio or 0 for _, total in named))
    for line, (_, total) in enumerate(named):
        assert total.ratio is not None and total.ratio_margin is not None
        low, high = total.ratio_margin
        colour = ORANGE if can_fail and total.outcome == "broken" else BLUE
        panel.plot([low, min(high, right)], [line, line], color=colour, lw=2)
        panel.plot([total.ratio], [line], "o", color=colour, clip_on=False)
        if high > right:
            panel.plot([right], [line], ">", color=colour, clip_on=False)
    panel.set_yticks(range(len(named)), [name_text(name, 28) for name, _ in named])
    panel.set(xlim=(0, right), ylim=(len(named) - 0.4, -0.6))
    panel.set_xlabel("actual / predicted (above 1, the model predicts too little)")
    return figure
