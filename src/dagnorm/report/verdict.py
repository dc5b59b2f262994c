"""The first line of a fit's report: whether the model is of use, for a reader who stops there."""

import numpy as np

from dagnorm._common.document import format_count
from dagnorm._common.wording import argument, percent
from dagnorm.report.fit_results import MOST_LARGE_LABELS, FitResults
from dagnorm.report.outcomes import Outcomes

_MINORITY = 0.25  # for a class with less of the rows, the verdict says how many the top tenth holds
_FEWEST_ROWS_FOR_TENTHS = 100
_DECISIVE_SHARE = 0.2  # of the loss
_VISIBLE_GAP = 0.05  # between two losses: a larger one is not called "about as well"


def in_short(fit: FitResults) -> str:
    """Compare the model with the baselines, in words that the scores bear out."""
    if not fit.holdout_rows:
        return ""
    if fit.lead_over("constant") <= 0:
        return f"In short: {_no_lead(fit)}"
    if fit.class_weighted:
        lead = "the model tells the classes apart clearly better than chance"
    else:
        lead = "the model predicts clearly better than a constant guess"
    sentences = f"In short: {lead}{_beside_linear(fit)}", _top_tenth(fit), _shifted_chances(fit)
    return " ".join(filter(None, sentences))


def _no_lead(fit: FitResults) -> str:
    losses = np.sort(fit.losses["network"])
    few_rows_decide = losses[-MOST_LARGE_LABELS:].sum() > _DECISIVE_SHARE * losses.sum()
    if few_rows_decide and fit.typical_lead_over("constant") > 0:
        return (
            "a few rows with very large errors decide the scores, and on them a constant guess "
            "does as well. On the other rows the model predicts clearly better."
        )
    verdict = "the model is not shown to predict better than a constant guess."
    if fit.is_gap_large("constant") and fit.gain_over("constant") > 0:
        gain = percent(fit.gain_over("constant"))
        verdict += f" Its {_loss(fit)} is {gain} lower, which may be chance."
        verdict += f" {_top_tenth(fit)}"
    return verdict.strip()


def _beside_linear(fit: FitResults) -> str:
    lead, gain = fit.lead_over("linear"), fit.gain_over("linear")
    if lead > 0:
        return ", and better than a linear model."
    if lead < 0:
        return ", but worse than a linear model."
    if abs(gain) < _VISIBLE_GAP or not fit.is_gap_large("linear"):
        return ", and about as well as a linear model."
    side = "below" if gain > 0 else "above"
    return f". Its {_loss(fit)} is {abs(gain):.0%} {side} a linear model's, which may be chance."


def _loss(fit: FitResults) -> str:
    return "weighted loss" if fit.has_weighted_loss or fit.class_weighted else "loss"


def _top_tenth(fit: FitResults) -> str:
    """Say how much of a rare class, a count or a cost the highest predicted rates point to."""
    if fit.rarer is not None and fit.rarer.share < _MINORITY:
        what = f"the {fit.rarer.name!r} rows"
    elif fit.power is not None:
        what = f"the total of {fit.target_name}"
    else:
        return ""
    outcomes = Outcomes.of(fit)
    if len(fit.y) < _FEWEST_ROWS_FOR_TENTHS or not outcomes.capped.any():
        return ""
    if outcomes.large_labels:
        what += f", with {format_count(outcomes.large_labels, 'very large label')} capped"
    share = outcomes.capped[outcomes.tenths()[-1]].sum() / outcomes.capped.sum()
    whole = "rows" if fit.exposure_name is None else "exposure"
    return f"The tenth of the {whole} that it ranks highest holds {share:.0%} of {what}."


def _shifted_chances(fit: FitResults) -> str:
    if not fit.class_weighted:
        return ""
    warning = f"But {argument('class_weight')} has shifted its probabilities"
    if fit.rarer is not None:
        outcomes = Outcomes.of(fit)
        rows = outcomes.exposure.sum()
        warning += (
            f": it expects {percent(outcomes.expected.sum() / rows)} of the rows to be "
            f"{fit.rarer.name!r}, and {percent(outcomes.actual.sum() / rows)} are"
        )
    if fit.scores["network"].log_loss > fit.scores["constant"].log_loss:
        return f"{warning}. So its log loss is worse than a constant's."
    return f"{warning}."
