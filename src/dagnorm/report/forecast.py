"""The picture of a fit on rows in an order: what happened, and what was forecast, over time."""

import pandas as pd
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from dagnorm.report.canvas import BLUE, MUTED, ORANGE, canvas, name_text, plain_ticks, styled
from dagnorm.report.fit_results import BAND_COVERAGE, FitResults

_MOST_POINTS = 1500
_ROWS_FOR_A_SHARE = 50  # the share of a class is drawn for stretches of this many rows
_FEWEST_SHARES = 10


def caption(found: FitResults) -> str:
    assert found.timeline is not None
    text = "The forecast was made from the rows before the dotted line alone."
    if found.timeline.band is not None:
        text += (
            " The band is as wide as the model's intervals. That width was set by these errors, so "
            "later rows may fall outside it more often."
        )
    if len(_points(found)) < len(found.timeline.y):
        text += " Each point is the mean of several rows."
        if found.timeline.band is not None:
            text += " The band is still for a single row."
    return text


@styled
def over_time(found: FitResults) -> Figure:
    assert found.timeline is not None
    points = _points(found)
    ahead = points[points["held"]]
    marker = "o" if len(ahead) == 1 else ""  # one point makes no line

    figure, (panel,) = canvas("Actual and forecast", 3.8)
    panel.plot(points["time"], points["actual"], color=BLUE, linewidth=1, label="actual")
    panel.plot(ahead["time"], ahead["forecast"], color=ORANGE, marker=marker, label="forecast")
    if found.timeline.band is not None:
        label = f"{BAND_COVERAGE:.0%} interval"
        low, high = ahead["low"], ahead["high"]
        panel.fill_between(ahead["time"], low, high, color=ORANGE, alpha=0.2, lw=0, label=label)
    panel.axvline(points["time"][~points["held"]].max(), color=MUTED, linestyle=":", linewidth=1)

    if points["time"].dtype.kind == "M":
        plain_ticks(panel)
        locator = AutoDateLocator(minticks=4, maxticks=9)
        panel.xaxis.set_major_locator(locator)
        panel.xaxis.set_major_formatter(ConciseDateFormatter(locator))
    else:
        plain_ticks(panel, points["time"].to_numpy().round())
    if found.rarer is None:
        panel.set_ylabel(name_text(found.target_name, 24))
    else:
        panel.set_ylabel(f"share that is '{name_text(found.rarer.name, 16)}'")
        panel.yaxis.set_major_formatter(PercentFormatter(1))
    panel.set_xlabel(name_text(found.timeline.name))
    figure.legend(loc="outside lower center", ncols=3)
    return figure


def _points(found: FitResults) -> pd.DataFrame:
    """Average the rows of each time, or of each stretch of time if there are many."""
    assert found.timeline is not None
    timeline, most = found.timeline, _MOST_POINTS
    rows = pd.DataFrame({"time": timeline.times, "actual": timeline.y, "held": timeline.held})
    forecast = found.predictions["network"][:, 0]
    if found.rarer is not None:
        rows["actual"] = (timeline.y == found.rarer.position).astype(float)
        forecast = found.predictions["network"][:, found.rarer.position]
        most = min(max(len(rows) // _ROWS_FOR_A_SHARE, _FEWEST_SHARES), most)
    rows.loc[timeline.held, "forecast"] = forecast
    if timeline.band is not None:
        rows.loc[timeline.held, ["low", "high"]] = timeline.band

    places = rows["time"].rank(method="dense") - 1
    count = places.max() + 1
    stretch = (places * min(most, count) // count).rename("stretch")
    return rows.groupby(["held", stretch]).mean().reset_index()
