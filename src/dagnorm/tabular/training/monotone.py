"""Monotone networks: the signs that training keeps, and the proof from the stored weights.

Both rest on one fact. A ReLU never falls as its input rises, so if the weights along every path
from a column to the output multiply to a positive number, the output never falls as it rises.
"""

from __future__ import annotations

from collections.abc import Mapping
from numbers import Real
from typing import Any

import numpy as np

from dagnorm._common.arrays import Floats, Mask
from dagnorm._common.errors import DagnormError, suggestion
from dagnorm._common.wording import argument
from dagnorm.tabular.features.columns import Exposure
from dagnorm.tabular.features.encoding import Encoding
from dagnorm.tabular.training.weights import Weights

_ROUNDING = 1 + 1e-12  # a sum that is zero to within rounding may have either sign


def read_constraints(given: Any, names: list[str]) -> list[int]:
    """Return the direction that ``monotonic_cst`` asks of each column: 1, −1, or 0 for none."""
    option = argument("monotonic_cst")
    if given is None:
        return [0] * len(names)
    if hasattr(given, "items"):
        by_name: Mapping[str, Any] = {str(name): sign for name, sign in given.items()}
    elif np.ndim(given) == 1 and len(given) == len(names):
        by_name = dict(zip(names, given, strict=True))
    else:
        raise DagnormError(
            f"{option} must be a dict by column, such as {{{names[0]!r}: 1}}, or hold one sign for "
            f"each of the {len(names):,} columns."
        )
    for name, sign in by_name.items():
        if name not in names:
            hint = suggestion(name, names) or " Use a column's name, or its position in an array."
            raise DagnormError(f"{option} names {name!r}, which is not a column.{hint}")
        if not isinstance(sign, Real) or sign not in (-1, 0, 1):
            raise DagnormError(
                f"{option} gives {name!r} the direction {sign!r}. Use 1 for rising, -1 for "
                "falling, or 0 for no constraint."
            )
    return [int(by_name.get(name, 0)) for name in names]


def ordered_encoding(encoding: Encoding, directions: list[int], outputs: int) -> Encoding:
    """Refuse constraints that have no meaning, and leave a constrained date only its trend."""
    option = argument("monotonic_cst")
    if outputs > 1 and any(directions):
        raise DagnormError(
            f"{option} is for numbers and for two classes, and there are {outputs:,} classes. "
            "Drop it, or join the classes into two."
        )
    encoding = encoding.without_cycles(np.flatnonzero(directions).tolist())
    for column, direction in zip(encoding.columns, directions, strict=True):
        if direction and isinstance(column, Exposure):
            raise DagnormError(
                f"{option} names the exposure {column.name!r}, which always raises the prediction "
                "in proportion. Leave it out."
            )
        if direction and column.slopes() is None:
            raise DagnormError(
                f"{option} names {column.name!r}, which is read as categories and so has no order. "
                "Give it as numbers or as an ordered pandas Categorical, or leave it out."
            )
    return encoding


def feature_directions(encoding: Encoding, directions: list[int]) -> Floats:
    """Return for each feature whether the output must rise with it, fall with it, or neither."""
    result = np.zeros(encoding.size)
    parts = zip(encoding.columns, directions, encoding.by_column(result), strict=True)
    for column, direction, own in parts:
        if direction and (slopes := column.slopes()) is not None:
            own[:] = direction * slopes.any(axis=0)
    return result


def weight_signs(network: Weights, directions: Floats, rng: np.random.Generator) -> Weights:
    """Return the sign that each weight must keep for the output to follow the features' directions.

    Each ReLU gets a sign, which says whether the output rises with it. A weight must then have the
    product of the signs at its two ends. A ReLU that already feeds something keeps its sign. A new
    one takes the sign that suits the features that it reads, or else a random one.
    """
    spec, d = network.spec, network.spec.d
    layers = [*zip(spec.layers, network.pairs, strict=True)]
    neurons = np.ones(spec.neurons)  # the sign of each
    neurons[:d] = directions
    by_readers = np.zeros(spec.neurons)  # the sign that each one's outgoing weights imply, or 0
    for layer, (weight, _) in reversed(layers):
        if layer.relu:
            by_features = weight[:, :d] @ directions if layer.reads_inputs else 0
            guesses = np.where(by_features == 0, rng.random(len(weight)) - 0.5, by_features)
            implied = by_readers[layer.neurons]
            chosen = np.where(implied == 0, guesses, implied)
            neurons[layer.neurons] = np.where(chosen < 0, -1, 1)
        by_readers[layer.reads] += neurons[layer.neurons] @ weight
    signs = Weights(spec)
    for layer, (weight, _) in zip(spec.layers, signs.pairs, strict=True):
        weight[:] = np.outer(neurons[layer.neurons], neurons[layer.reads])
    return signs


def proved_directions(encoding: Encoding, network: Weights) -> tuple[Mask, Mask]:
    """Return for each column whether the outputs never fall with it, and whether they never rise.

    The sweep marks each neuron that may rise with a column, and each that may fall. A positive
    weight passes the marks on, and a negative one swaps them. It reads only the weights.
    """
    spec, d = network.spec, network.spec.d
    slopes = [column.slopes() for column in encoding.columns]
    rises, falls = np.zeros((2, len(slopes), spec.neurons - d), np.float32)
    for layer, (weight, _) in zip(spec.layers, network.pairs, strict=True):
        own = slice(layer.neurons.start - d, layer.neurons.stop - d)
        features = d if layer.reads_inputs else 0
        earlier = slice(layer.reads.start + features - d, layer.reads.stop - d)
        keeps = (weight[:, features:].T > 0).astype(np.float32)
        swaps = (weight[:, features:].T < 0).astype(np.float32)
        may_rise = rises[:, earlier] @ keeps + falls[:, earlier] @ swaps > 0
        may_fall = falls[:, earlier] @ keeps + rises[:, earlier] @ swaps > 0
        parts = encoding.by_column(weight[:, :d]) if layer.reads_inputs else []
        for j, part in enumerate(parts):
            if (pieces := slopes[j]) is not None and part.any():
                # A column's features add up to one piecewise linear function for each neuron.
                up, down = pieces @ part.clip(0).T, pieces @ (-part).clip(0).T
                may_rise[j] |= (up * _ROUNDING > down).any(axis=0)
                may_fall[j] |= (down * _ROUNDING > up).any(axis=0)
        rises[:, own], falls[:, own] = may_rise, may_fall
    has_order = np.array([pieces is not None for pieces in slopes])
    never_falls = ~falls[:, -spec.outputs :].any(axis=1)
    never_rises = ~rises[:, -spec.outputs :].any(axis=1)
    return has_order & never_falls, has_order & never_rises
