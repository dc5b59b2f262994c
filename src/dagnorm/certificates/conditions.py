"""The hypotheses that a certificate states, because no code can check them."""

from collections.abc import Iterator

from dagnorm.certificates.statistics import Statistics


def standing_conditions(statistics: Statistics) -> Iterator[str]:
    setting, scale = statistics.setting, statistics.setting.y_range
    yield (
        "The rows are independent draws from one distribution, and the risk is about new rows "
        "from that distribution."
    )
    if setting.norms is None:
        yield (
            "These rows were not used for training or tuning: they chose no weight, setting, "
            "stopping time, range or encoding, nor this model among others."
        )
    else:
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
        yield f"Labels and predictions are clipped to [{scale.low:.12g}, {scale.high:.12g}]."
    elif setting.outputs == 1:
        yield "The output is a logit: above 0 is class 1, below 0 is class 0, and 0 is an error."
    else:
        yield "The prediction is the class with the largest output, and a tie is an error."
    yield from sorted(statistics.remarks)
