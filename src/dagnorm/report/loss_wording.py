"""What a report says for each loss: which scores it shows, and the sentence that it leads with."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from dagnorm._common.document import format_count
from dagnorm._common.wording import format_number, percent
from dagnorm.certificates.totals import amount_totals
from dagnorm.report.estimator import LOG_LINK_LOSSES
from dagnorm.report.fit_results import FitResults
from dagnorm.report.outcomes import cap_large_labels

_MARGIN_DELTA = 0.05
RARE_SHARE = 0.2
"""For a class with less of the rows, accuracy says little, so the headline gives the AUC."""


class Metric(NamedTuple):
    """A score's column in the report: its heading, its format, and a sentence on how to read it."""

    title: str
    write: Callable[[float], str]
    meaning: str = ""


class LossWording(NamedTuple):
    """The words for one loss.

    Attributes:
        metrics: The scores to show, by their names in `FitResults.scores`.
        headline: Says how good the model is, in words that follow "On 200 rows, ".
        lipschitz_of: The quantity whose change the Lipschitz bounds are about.
        at_zero: What the zero network predicts.
    """

    metrics: dict[str, Metric]
    headline: Callable[[FitResults], str]
    lipschitz_of: str = "the prediction"
    at_zero: str = "the middle of the labels' range"


def _three_decimals(value: float) -> str:
    return f"{round(value, 3) + 0:,.3f}"  # adding 0 turns −0 into 0


_four_digits = partial(format_number, digits=4)


def _written_scores(fit: FitResults, score: str, write: Callable[[float], str]) -> list[str]:
    """Write one score of the network, of the linear model and of the constant."""
    return [write(getattr(fit.scores[name], score)) for name in ("network", "linear", "constant")]


def _mean_headline(fit: FitResults) -> str:
    ours, linear, constant = _written_scores(fit, "mae", format_number)
    headline = (
        f"the model's predictions of {fit.target_name} are off by {ours} on average. A linear "
        f"model is off by {linear}, and always guessing the mean by {constant}."
    )
    own = fit.scores["network"]
    if any((it.mae - own.mae) * fit.lead_over(name) < 0 for name, it in fit.scores.items()):
        ours, linear, constant = _written_scores(fit, "rmse", format_number)
        headline += (
            f" The verdict goes by the RMSE, which stresses large errors: {ours} against {linear} "
            f"and {constant}."
        )
    return headline


def _deviance_headline(fit: FitResults) -> str:
    ours, linear, constant = _written_scores(fit, "deviance", _four_digits)
    headline = (
        f"the model's predictions of {fit.target_name} have a mean {fit.loss.title()} deviance of "
        f"{ours}, where lower is better. A linear model has {linear}, and a constant rate "
        f"{constant}."
    )
    if ratio := fit.scores["network"].predicted_over_actual:
        headline += f" The predicted total is {percent(ratio)} of the actual one{_leeway(fit)}."
    return headline


def _leeway(fit: FitResults) -> str:
    """Say how far chance, or a few very large labels, may have moved the ratio of the totals."""
    predictions, capped = fit.predictions["network"][:, 0], cap_large_labels(fit.y)
    if large := int((capped < fit.y).sum()):
        ratio = percent(predictions.sum() / capped.sum())
        return f", or {ratio} with {format_count(large, 'very large label')} capped"
    if not fit.has_margins:
        return ""
    for total in amount_totals(fit.y, predictions, _MARGIN_DELTA):
        if total.ratio_margin is not None and total.ratio_margin[0] > 0:
            low, high = total.ratio_margin  # of actual over predicted
            return f", with a margin of error from {1 / high:.0%} to {1 / low:.0%}"
    return ""


def _quantile_headline(fit: FitResults) -> str:
    assert fit.quantile is not None
    ours, linear, constant = _written_scores(fit, "pinball_loss", format_number)
    return (
        f"{fit.target_name} is at or below the model's prediction "
        f"{percent(fit.scores['network'].share_below)} of the time, where the aim is "
        f"{100 * fit.quantile:g}%. Its pinball loss is {ours}. A linear model has {linear}, and a "
        f"constant {constant}."
    )


def _accuracy_headline(fit: FitResults) -> str:
    ours, linear, constant = _written_scores(fit, "accuracy", percent)
    return (
        f"the model gets {fit.target_name} right {ours} of the time. A linear model scores "
        f"{linear}, and always giving the same answer scores {constant}."
    )


def _two_class_headline(fit: FitResults) -> str:
    rarer, ours = fit.rarer, fit.scores["network"]
    assert rarer is not None
    if ours.auc is None or (rarer.threshold is None and rarer.share >= RARE_SHARE):
        return _accuracy_headline(fit)
    headline = (
        f"the model ranks a row with {rarer.name!r} as {fit.target_name} above another row "
        f"{percent(ours.auc)} of the time (the AUC). A linear model scores "
        f"{percent(fit.scores['linear'].auc)}, and chance 50%. At a threshold of "
        f"{rarer.threshold or 0.5:g} it finds {percent(ours.recall)} of the {rarer.name!r} rows"
    )
    if ours.precision is not None:
        headline += f", and {percent(ours.precision)} of its finds are right"
    return f"{headline}."


_MEAN_METRICS = {
    "mae": Metric("mean absolute error", format_number),
    "rmse": Metric("RMSE", format_number, "RMSE stresses large errors."),
    "r2": Metric("R²", _three_decimals, "R² is 1 if perfect, and about 0 for a constant."),
}
_DEVIANCE_METRICS = {
    "deviance": Metric("mean deviance", _four_digits, "A lower deviance is better."),
    "predicted_over_actual": Metric(
        "predicted / actual", _three_decimals, "At 1 the predictions add up to the actual total."
    ),
}
_QUANTILE_METRICS = {
    "pinball_loss": Metric("pinball loss", format_number, "A lower pinball loss is better."),
    "share_below": Metric("labels at or below", percent),
}
_CLASS_METRICS = {
    "accuracy": Metric("right", percent),
    "log_loss": Metric("log loss", _three_decimals, "A lower log loss means better probabilities."),
}
_TWO_CLASS_METRICS = _CLASS_METRICS | {
    "auc": Metric(
        "AUC", _three_decimals, "AUC is 1 if every row is ranked right, and 0.5 by chance."
    ),
    "recall": Metric("recall", percent, "Recall is the share of the rarer class that is found."),
    "precision": Metric(
        "precision", percent, "Precision is the share of the finds that are right."
    ),
}

_LOG_LINK = LossWording(
    _DEVIANCE_METRICS, _deviance_headline, "the logarithm of the predicted rate", "the mean rate"
)
_CLASSES = LossWording(_CLASS_METRICS, _accuracy_headline, "a probability", "equal probabilities")

WORDING = {
    "squared_error": LossWording(_MEAN_METRICS, _mean_headline),
    "quantile": LossWording(_QUANTILE_METRICS, _quantile_headline),
    **dict.fromkeys(LOG_LINK_LOSSES, _LOG_LINK),
    "softmax": _CLASSES,
    "logistic": _CLASSES._replace(metrics=_TWO_CLASS_METRICS, headline=_two_class_headline),
}
