"""The one decision on whether rows count for a guarantee.

A guarantee needs independent rows from one distribution, which had no part in making the model.
Each route to a certificate records what it knows of its rows in `RowFacts`, and `find_doubt`
decides from those alone.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from dagnorm._common.wording import argument


@dataclass(frozen=True)
class RowFacts:
    """What is known against some rows. By default nothing is.

    Attributes:
        wrapper: The class of a pipeline or search that called the fit, and so saw every row.
        trained_model: Some of the rows trained the model.
        groups_trained_model: Other rows of their groups did.
        groups_missing: The model was fitted on rows in groups, and these came without theirs.
        grouped_training_rows: They are the training rows, and come in groups.
        fitted_encoding: They are the training rows, and the encoding was fitted on them.
        copies: The copy detector's description of the copies among them.
        half_precision: They are the training rows of a model that computes in half precision.
        ordered: They, or the model's training rows, come in an order such as that of time.
    """

    wrapper: str = ""
    trained_model: bool = False
    groups_trained_model: bool = False
    groups_missing: bool = False
    grouped_training_rows: bool = False
    fitted_encoding: bool = False
    copies: str = ""
    half_precision: bool = False
    ordered: bool = False

    def __or__(self, other: RowFacts) -> RowFacts:
        """Keep what is known against either. The result does not depend on their order."""
        both = {name: max(value, getattr(other, name)) for name, value in vars(self).items()}
        return RowFacts(**both)

    @property
    def can_calibrate(self) -> bool:
        """Whether the rows may set intervals. Ordered rows may, though without a guarantee."""
        return self in (RowFacts(), RowFacts(ordered=True))


def find_doubt(facts: RowFacts) -> str | None:
    """Return the first reason why the rows support no guarantee, or None if they count."""
    if facts.wrapper:
        return (
            f"A {facts.wrapper} called this fit, and may have used the same rows to prepare the "
            "columns or to choose the settings, so the scores are measured and not certified. For "
            "a guarantee, pass rows that it never saw to calibrate, or to dn.certify with the "
            f"whole {facts.wrapper}."
        )
    if facts.trained_model:
        return (
            "Some of these rows trained the model, so they are no hold-out and certify nothing. "
            "Give only rows that it has not seen."
        )
    if facts.groups_trained_model:
        return (
            "Some of these groups trained the model, so they are no hold-out and certify nothing. "
            "Give only groups that it has not seen. If each table numbers its groups afresh, "
            "rename these."
        )
    if facts.groups_missing:
        return (
            "The model was fitted on rows in groups, and rows of one group are not independent. "
            f"For a guarantee, pass each row's group as {argument('groups')} to its certify or "
            "calibrate."
        )
    if facts.copies:
        return facts.copies
    if facts.ordered:
        return (
            "The rows are in an order, and later ones need not be distributed like earlier ones, "
            "so these scores are measured and not certified."
        )
    if facts.grouped_training_rows:
        return "Rows of one group are not independent. For a guarantee, fit with a holdout."
    if facts.fitted_encoding:
        return (
            "The encoding was fitted on these rows. For a guarantee, certify on new rows, or fit "
            'with a holdout or select="certificate", or declare all ranges and categories.'
        )
    if facts.half_precision:
        return (
            "The model computes in half precision, whose rounding a bound from its norm does not "
            "cover. Convert it with .float(), or certify it on a hold-out."
        )
    return None


def one_row_of_each(groups: NDArray[np.intp], seed: int = 0) -> NDArray[np.intp]:
    """Draw the rows that count: one from each group. If the groups are independent, so are they."""
    shuffled = np.random.default_rng(seed).permutation(len(groups))
    _, first_of_each = np.unique(groups[shuffled], return_index=True)
    return np.sort(shuffled[first_of_each])
