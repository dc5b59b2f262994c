"""Changing a network's neurons: removing dead ones, drawing new ones, and joining networks.

All of it works on the *wiring*: a matrix with a row for each neuron after the inputs, and a
column for each neuron that it may read.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from dagnorm._common.arrays import Floats
from dagnorm.tabular.training.spec import NetworkSpec
from dagnorm.tabular.training.weights import Weights

# A new neuron has few weights, of this Euclidean length together. A dense random one would have a
# large path norm, and the penalty would remove it before it learnt anything.
_NEW_EDGES, _NEW_LENGTH = 3, 0.4


def _wiring(network: Weights) -> tuple[Floats, Floats]:
    """Return the wiring, and the bias of each of its rows."""
    spec = network.spec
    matrix = np.zeros((spec.neurons - spec.d, spec.neurons))
    for layer, (weight, _) in zip(spec.layers, network.pairs, strict=True):
        matrix[layer.neurons.start - spec.d : layer.neurons.stop - spec.d, layer.reads] = weight
    return matrix, np.concatenate([bias for _, bias in network.pairs])


def _from_wiring(spec: NetworkSpec, matrix: Floats, biases: Floats) -> Weights:
    network = Weights(spec)
    for layer, (weight, bias) in zip(spec.layers, network.pairs, strict=True):
        rows = slice(layer.neurons.start - spec.d, layer.neurons.stop - spec.d)
        weight[:], bias[:] = matrix[rows, layer.reads], biases[rows]
    network.flat += 0.0  # turns −0 into 0
    return network


def _move_into(network: Weights, spec: NetworkSpec, places: NDArray[np.intp]) -> Weights:
    """Return a network of a larger ``spec``, with the hidden neurons at these places in it."""
    matrix, biases = _wiring(Weights(spec))
    _add(network, places, matrix, biases)
    return _from_wiring(spec, matrix, biases)


def _add(network: Weights, places: NDArray[np.intp], matrix: Floats, biases: Floats) -> None:
    """Add a network to the wiring of a larger one, with its hidden neurons at these places."""
    d, neurons = network.spec.d, matrix.shape[1]
    rows = np.concatenate([places, np.arange(neurons - network.spec.outputs, neurons)])
    own_matrix, own_biases = _wiring(network)
    biases[rows - d] += own_biases
    matrix[rows - d, :d] += own_matrix[:, :d]
    matrix[np.ix_(rows - d, rows)] += own_matrix[:, d:]


def _places(spec: NetworkSpec, widths: Sequence[int], skip: Sequence[int]) -> NDArray[np.intp]:
    """Return the places of some neurons in each hidden layer, after the first ``skip``."""
    starts = (layer.neurons.start + k for layer, k in zip(spec.layers, skip, strict=False))
    return np.concatenate([start + np.arange(n) for start, n in zip(starts, widths, strict=True)])


def remove_dead_neurons(network: Weights) -> Weights:
    """Return the same function with only the neurons that lie between an input and an output.

    A neuron that no input reaches is a constant, and moves into the biases that it feeds, which
    never raises the path norm.
    """
    spec, d = network.spec, network.spec.d
    matrix, biases = _wiring(network)
    hidden = [slice(layer.neurons.start - d, layer.neurons.stop - d) for layer in spec.layers[:-1]]
    # A neuron is `fed` if an input has a path to it, and `feeding` if it has one to an output.
    fed, feeding = np.ones(spec.neurons, bool), np.ones(spec.neurons, bool)
    for rows in hidden:
        fed[d:][rows] = matrix[rows][:, fed].any(axis=1)
    for rows in reversed(hidden):
        feeding[d:][rows] = matrix[:, d:][:, rows][feeding[d:]].any(axis=0)
    if fed.all() and feeding.all():
        return network
    constants = network.neuron_values(np.zeros((1, d)))[0, d:] * ~fed[d:]
    biases = biases + matrix[:, d:] @ constants
    kept = fed & feeding
    smaller = replace(spec, widths=tuple(int(kept[d:][rows].sum()) for rows in hidden))
    return _from_wiring(smaller, matrix[kept[d:]][:, kept], biases[kept[d:]])


def add_sparse_neurons(
    network: Weights,
    widths: tuple[int, ...],
    x: Floats,
    chances: Floats,
    rng: np.random.Generator,
) -> Weights:
    """Fill each layer up with new neurons, which have incoming weights and no outgoing ones.

    A dead neuron has no gradient, so without this a warm start could only ever lose neurons. Each
    new one bends at one of the rows of ``x``, and reads a few features, drawn by their
    ``chances`` among those that are not zero there, and a few of the earlier ReLUs if it can.
    """
    old, d = network.spec.widths, network.spec.d
    spec = replace(network.spec, widths=widths)
    network = _move_into(network, spec, _places(spec, old, [0] * len(old)))
    for layer, (weight, bias), kept in zip(spec.layers, network.pairs, old, strict=False):
        new = len(bias) - kept
        if new == 0:
            continue
        rows = x[rng.integers(len(x), size=new)]
        later = network.neuron_values(rows)[:, d:] if layer.reads.stop > d else rows[:, :0]
        values = np.hstack([rows, later])[:, layer.reads]

        # The earlier ReLUs together are as likely to be read as the features together.
        odds = np.concatenate([chances * (rows != 0), np.ones(later.shape)], axis=1)
        odds[:, d:] *= odds[:, :d].sum(axis=1, keepdims=True) / max(layer.reads.stop - d, 1) + 1e-9
        # Taking the shortest exponential waits draws without replacement, by the odds.
        waits = rng.standard_exponential(values.shape, np.float32) / (odds[:, layer.reads] + 1e-30)
        edges = min(_NEW_EDGES, values.shape[1])
        chosen = waits.argpartition(edges - 1, axis=1)[:, :edges]
        drawn = rng.normal(size=chosen.shape)
        drawn *= _NEW_LENGTH / np.linalg.norm(drawn, axis=1, keepdims=True)
        np.put_along_axis(weight[kept:], chosen, drawn, axis=1)
        bias[kept:] = -(weight[kept:] * values).sum(axis=1)
    return network


def add_dense_neurons(
    constant: Weights,
    widths: tuple[int, ...],
    spreads: Floats,
    centre: Floats,
    fan_in: float,
    rng: np.random.Generator,
) -> Weights:
    """Give a network without ReLUs new ones that read everything, and have no outgoing weights.

    Feature j's weights are drawn in proportion to ``spreads[j]``, and together the features count
    as ``fan_in`` inputs. Each new ReLU of the first layer bends at the ``centre``.
    """
    spec, d = replace(constant.spec, widths=widths), constant.spec.d
    network = _move_into(constant, spec, np.zeros(0, np.intp))
    for layer, (weight, bias) in zip(spec.layers[:-1], network.pairs, strict=False):
        inputs = weight.shape[1] - d + fan_in if layer.reads_inputs else weight.shape[1]
        weight[:] = rng.normal(0, inputs**-0.5, weight.shape)
        if layer.reads_inputs:
            weight[:, :d] *= spreads
            bias[:] = -weight[:, :d] @ centre
    return network


def weighted_sum(networks: Sequence[Weights], shares: Sequence[float]) -> Weights:
    """Return the one network that adds up the others, which share an architecture."""
    widths = np.array([network.spec.widths for network in networks])
    spec = replace(networks[0].spec, widths=tuple(widths.sum(axis=0).tolist()))
    matrix, biases = _wiring(Weights(spec))
    starts = widths.cumsum(axis=0) - widths  # of each network's neurons in each layer
    for network, share, start in zip(networks, shares, starts, strict=True):
        _add(
            network.scale_outputs(share), _places(spec, network.spec.widths, start), matrix, biases
        )
    return _from_wiring(spec, matrix, biases)


def join_networks(networks: Sequence[Weights], template: NetworkSpec) -> Weights:
    """Add up networks, each of which has one hidden layer or the template's depth."""
    parts = [embed_in_architecture(it, template) for it in networks if len(it.spec.widths) > 1]
    if shallow := [it for it in networks if len(it.spec.widths) == 1]:
        if any(it.spec.has_shortcuts for it in shallow):
            one_block = replace(template, architecture="densenet", widths=(1,))
            shallow = [embed_in_architecture(it, one_block) for it in shallow]
        # In the first block they need no weights from other ReLUs, which keeps the sum small.
        first_block = replace(template, widths=(1,) + (0,) * (len(template.widths) - 1))
        parts.append(embed_in_architecture(weighted_sum(shallow, [1] * len(shallow)), first_block))
    return remove_dead_neurons(weighted_sum(parts, [1] * len(parts)))


def embed_in_architecture(network: Weights, template: NetworkSpec) -> Weights:
    """Return the function of a network with one hidden layer, in the template's architecture.

    With shortcuts this is Theorem 1: the ReLUs fill the blocks in turn, and the norm stays. In a
    fully connected network the later layers pass them on, each at the price of the base.
    A fully connected network of the template's depth also fits, with shortcuts of zero.
    """
    depth, architecture = len(template.widths), template.architecture
    if (network.spec.architecture, len(network.spec.widths)) == (architecture, depth):
        return network
    if len(network.spec.widths) > 1:
        return _from_wiring(replace(network.spec, architecture=architecture), *_wiring(network))
    if template.has_shortcuts:
        (width,) = network.spec.widths
        stretch = math.ceil(width / sum(template.widths))  # if the template has too few ReLUs
        ends = np.minimum(np.cumsum(template.widths) * stretch, width)
        widths = tuple(np.diff(ends, prepend=0).tolist())
        spec = replace(network.spec, architecture=architecture, widths=widths)
        return _from_wiring(spec, *_wiring(network))
    (weight, bias), (outer, offset) = network.pairs
    if network.spec.has_shortcuts:
        # Features lie in [−1, 1], so a ReLU with a large enough bias passes a shortcut on.
        shortcut, outer = np.hsplit(outer, [network.spec.d])
        lift = np.abs(shortcut).sum(axis=1)
        weight, bias = np.vstack([weight, shortcut]), np.concatenate([bias, lift])
        outer, offset = np.hstack([outer, np.eye(len(offset))]), offset - lift
    pairs = [
        (weight, bias),
        *[(np.eye(len(bias)), np.zeros(len(bias)))] * (depth - 1),
        (outer, offset),
    ]
    spec = replace(network.spec, architecture=architecture, widths=(len(bias),) * depth)
    return Weights(spec, np.concatenate([array.ravel() for pair in pairs for array in pair]))


def path_price(spec: NetworkSpec, base: float) -> float:
    """Return the factor by which `embed_in_architecture` raises a two-layer network's norm."""
    return 1.0 if spec.has_shortcuts else base ** (len(spec.widths) - 1)


def convert_inputs(network: Weights, convert: Callable[[Floats], Floats]) -> Weights:
    """Return the network with each row of input weights converted to weights on other inputs."""
    matrix, biases = _wiring(network)
    first = convert(matrix[:, : network.spec.d])
    spec = replace(network.spec, d=first.shape[1])
    return _from_wiring(spec, np.hstack([first, matrix[:, network.spec.d :]]), biases)
