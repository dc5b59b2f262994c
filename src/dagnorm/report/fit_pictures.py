"""The pictures on a fit's page, with their captions."""

from functools import cache, partial

from matplotlib.figure import Figure

from dagnorm._common.document import Picture
from dagnorm.report import accuracy
from dagnorm.report.curves import bounds
from dagnorm.report.effects import Effects
from dagnorm.report.fit_results import FitResults
from dagnorm.report.fits import lambda_path

_MOST_EFFECTS, _LEAST_EFFECT = 6, 0.01
_DECILES = (
    "The rows in ten equal groups, from the lowest prediction to the highest. A useful model has "
    "bars that rise steeply, and a line that follows them."
)
_FOR_NUMBERS = {
    accuracy.deciles: _DECILES,
    accuracy.predicted_against_actual: "Each point is a row. A perfect one lies on the line.",
    accuracy.residuals: "Above zero the model guessed too low. The band holds 8 rows in 10.",
}
_FOR_CLASSES = {
    accuracy.confusion: "Rows counted by their true class. Right answers lie on the diagonal.",
    accuracy.calibration: "Points near the line mean that a stated chance can be trusted.",
}
_FOR_TWO_CLASSES = {
    accuracy.deciles: _DECILES,
    accuracy.lift: "What picking the likeliest rows gains over picking at random, which is 1.",
    accuracy.precision_against_recall: (
        "A lower threshold finds more, with more false alarms. The dot is this model's threshold, "
        "and the flat line is guessing."
    ),
} | _FOR_CLASSES


def of_accuracy(found: FitResults) -> list[Picture]:
    if not found.classes:
        captions = _FOR_NUMBERS
    elif len(found.classes) == 2:
        captions = _FOR_TWO_CLASSES
    else:
        captions = _FOR_CLASSES
    return [Picture(caption, partial(draw, found)) for draw, caption in captions.items()]


def of_effects(found: FitResults) -> list[Picture]:
    effects = cache(lambda: Effects.of(found.estimator, found.X))  # once, when first drawn

    def draw(name: str) -> Figure:
        return effects().figure([name])

    top = [it["name"] for it in found.features if it["importance"] >= _LEAST_EFFECT]
    return [Picture("", partial(draw, name)) for name in top[:_MOST_EFFECTS]]


def of_workings(found: FitResults) -> list[Picture]:
    return [
        Picture(
            "The networks tried on the way to the final one.", partial(lambda_path, found.estimator)
        ),
        Picture(
            "How each bound falls with the rows.", partial(bounds, found.estimator.certificate_)
        ),
    ]
