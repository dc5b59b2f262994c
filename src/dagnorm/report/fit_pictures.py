"""The pictures on a fit's page, with their captions."""

import math
from collections.abc import Callable
from functools import cache, partial

from matplotlib.figure import Figure

from dagnorm._common.document import Block, Paragraph, Picture
from dagnorm.report import accuracy, expected, forecast
from dagnorm.report.curves import bounds
from dagnorm.report.effects import Effects
from dagnorm.report.fit_results import FitResults
from dagnorm.report.fits import lambda_path
from dagnorm.report.levels import as_numbers
from dagnorm.report.outcomes import Outcomes

Captions = dict[Callable[[FitResults], Figure], str]

_MOST_EFFECTS, _LEAST_EFFECT = 6, 0.01
_DECILES = (
    "Ten equal groups, from the lowest prediction to the highest. A useful model has bars that "
    "rise steeply, and a line that follows them."
)
_CHANCE = " If the model is right, about 19 bars in 20 end within the thin lines."
_SCATTER = "Each point is a row. A perfect one lies on the line."
_FOR_NUMBERS: Captions = {
    expected.deciles: _DECILES,
    accuracy.predicted_against_actual: _SCATTER,
    accuracy.residuals: "Above zero the model guessed too low. The band holds 8 rows in 10.",
}
_FOR_RARE_EVENTS: Captions = {expected.deciles: _DECILES}
_FOR_LOG_LINKS: Captions = _FOR_RARE_EVENTS | {accuracy.predicted_against_actual: _SCATTER}
_FOR_CLASSES: Captions = {
    accuracy.confusion: "Rows counted by their true class. Right answers lie on the diagonal.",
    accuracy.calibration: "Points near the line mean that a stated chance can be trusted.",
}
_FOR_TWO_CLASSES: Captions = {
    expected.deciles: _DECILES,
    accuracy.lift: "What picking the likeliest rows gains over picking at random, which is 1.",
    accuracy.precision_against_recall: (
        "A lower threshold finds more, with more false alarms. The dot is this model's threshold, "
        "and the flat line is guessing."
    ),
} | _FOR_CLASSES
_EFFECTS = (
    "Each chart under a column's name shows {what} when that column alone changes. Lines and bars "
    "are means, and dots are rows. This is what the model does, which need not be cause and effect."
)
_BY_LEVEL = (
    " Next to it, bars show what actually happened at each level of the column, and orange dots "
    "what the model expected."
)
_LARGE_LABELS = " The grey part of a bar comes from one very large label, and may be cut off."


def of_accuracy(found: FitResults) -> list[Picture]:
    if found.rarer is not None:
        captions = _FOR_TWO_CLASSES
    elif found.classes:
        captions = _FOR_CLASSES
    elif found.has_rare_events:
        captions = _FOR_RARE_EVENTS
    elif found.power is not None:
        captions = _FOR_LOG_LINKS
    else:
        captions = _FOR_NUMBERS
    if found.timeline is not None and len(found.classes) <= 2:
        captions = {forecast.over_time: forecast.caption(found)} | captions
    if expected.deciles in captions and Outcomes.of(found).variance is not None:
        captions = captions | {expected.deciles: _DECILES + _CHANCE}
    return [Picture(caption, partial(draw, found)) for draw, caption in captions.items()]


def of_effects(found: FitResults) -> list[Block]:
    """Show what each main column does, and for rates and chances also how that fits the labels."""
    top = [it["name"] for it in found.features if it["importance"] >= _LEAST_EFFECT]
    if not top:
        return []
    effects = cache(lambda: Effects.of(found.estimator, found.X))  # once, when first drawn

    def draw(name: str) -> Figure:
        return effects().figure([name])

    def draw_actual(name: str) -> Figure:
        order: list[str] = []
        if as_numbers(effects().rows[name], found.estimator.column_kinds_[name]) is None:
            order = effects().by_category(name)[0][::-1]  # as in the chart beside it
        return expected.by_level(found, name, order)

    if found.power is None:
        text = _EFFECTS.format(what="how far the prediction moves from its average")
    else:
        text = _EFFECTS.format(what="the factor by which a typical prediction is multiplied")
    has_rates = found.power is not None or found.rarer is not None
    if has_rates:
        text += _BY_LEVEL
        if found.has_margins:
            text += _CHANCE
        if Outcomes.of(found).large_labels:
            text += _LARGE_LABELS
    blocks: list[Block] = [Paragraph("What each column does", text)]
    for name in top[:_MOST_EFFECTS]:
        blocks.append(Picture("", partial(draw, name)))
        if has_rates:
            blocks.append(Picture("", partial(draw_actual, name)))
    return blocks


def of_workings(found: FitResults) -> list[Picture]:
    draw_path = partial(lambda_path, found.estimator)
    pictures = [Picture("The networks tried on the way to the final one.", draw_path)]
    has_bounds = found.estimator.certificate_.risk < math.inf  # they need a range for the labels
    if has_bounds and not found.ordered:
        draw_bounds = partial(bounds, found.estimator.certificate_)
        pictures.append(Picture("How each bound falls with the rows.", draw_bounds))
    return pictures
