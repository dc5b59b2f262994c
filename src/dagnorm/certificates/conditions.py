"""The hypotheses that a certificate states, and the signs in the rows that one of them fails."""

from collections.abc import Iterator

from dagnorm.certificates.copies import times_copied
from dagnorm.certificates.statistics import Statistics


def doubts(statistics: Statistics) -> Iterator[str]:
    """Yield each reason why these rows support no guarantee."""
    yield from sorted(statistics.doubts)
    if (times := times_copied(statistics.sums.rows.counts.astype(int))) > 1:
        yield (
            f"Most rows occur {times} times or a multiple of that, so they are copies and not "
            "independent draws. Pass each row once."
        )


def standing_conditions(statistics: Statistics) -> Iterator[str]:
    setting, scale = statistics.setting, statistics.setting.y_range
    yield (
        "The rows are independent draws from one distribution, and the guarantee is about new rows "
        "from that distribution."
    )
    if setting.sample == "holdout":
        yield (
            "These rows were not used for training or tuning: they chose no weight, setting, "
            "stopping time, range or encoding, nor this model among others."
        )
    elif setting.norms is not None:
        yield (
            f"The base ({setting.norms.base:g}), the ranges, the choice and encoding of the "
            "inputs, and whether there are biases were fixed without looking at these rows."
        )
        yield "The bounds are about the stored weights in exact arithmetic."
    if setting.x_range is not None:
        yield "Inputs are clipped to x_range before the model sees them."
    elif setting.norms is not None:
        yield "Inputs lie in [-1, 1], or are clipped to it before the model sees them."
    if setting.task == "regression":
        if scale.bounded:
            but = ", except for the 9 in 10 statement" * (setting.sample == "holdout")
            span = f"the range {scale.low:,.12g} to {scale.high:,.12g}"
            yield f"Labels and predictions are clipped to {span}{but}."
    elif setting.predicts_labels:
        yield "The output is the predicted class, and it is an error unless it equals the label."
    elif setting.outputs == 1:
        low, high = setting.class_names or (0, 1)
        yield (
            f"The output is a logit: above 0 is class {high}, below 0 is class {low}, and 0 is an "
            "error."
        )
    else:
        yield "The prediction is the class with the largest output, and a tie is an error."
    yield from sorted(statistics.remarks)
