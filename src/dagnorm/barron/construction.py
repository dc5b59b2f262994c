"""Theorem 1's construction: a two-layer network laid out over the blocks of a deep one."""

import copy
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from dagnorm._common.errors import DagnormError
from dagnorm.architectures import (
    Architecture,
    FullyConnected,
    ShortcutNetwork,
    TwoLayer,
    check_assumption_2,
)

Template = TypeVar("Template", bound=Architecture)


@torch.no_grad()
def construct(source: TwoLayer, architecture: Template) -> Template:
    """Return a copy of ``architecture`` with the function and the path norms of ``source``.

    ``source`` is a `TwoLayer` with one output. ``architecture`` has the same inputs and at least as
    many ReLUs, and meets Assumption 2. Neither is changed.
    The first d entries of the state carry the input along the shortcuts. Each block takes the
    next neurons, and adds their sum to a spare entry that the output reads. ReLUs left over get
    zero weights. The copy takes the number type and the device of ``source``.
    """
    _check_compatible(source, architecture)
    network: Any = copy.deepcopy(architecture).to(source.W.weight)
    for parameter in network.parameters():
        parameter.zero_()
    output = network.a if isinstance(network, TwoLayer) else network.u
    if isinstance(network, ShortcutNetwork):
        _fill_blocks(source, network)
    else:
        hidden = network.W if isinstance(network, TwoLayer) else network.W[0]
        _fill_layer(source, 0, hidden, np.arange(source.d), output.weight[0])
    if network.has_bias and source.has_bias:
        output.bias.copy_(source.a.bias)
    return network


def _fill_blocks(source: TwoLayer, network: Any) -> None:
    """Spread the neurons over the blocks of a `ShortcutNetwork` whose weights are all 0."""
    inputs = np.arange(source.d)  # the entries of the state that hold x
    sums = np.empty(0, int)  # the entries that hold the blocks' outputs
    placed = 0
    network.V.weight[inputs, inputs] = 1
    for W, U, S, state in zip(network.W, network.U, network.S, network.states[1:], strict=True):
        inputs_before, positions = inputs, np.array(S.positions)
        inputs, sums = positions[inputs], positions[sums]
        spare = np.setdiff1d(np.arange(state), inputs)[-1]
        # U writes the last entries of the state, so its rows are counted from the end.
        placed += _fill_layer(source, placed, W, inputs_before, U.weight[spare - state])
        sums = np.union1d(sums, [spare])
    network.u.weight[0, sums] = 1


def _fill_layer(
    source: TwoLayer, first: int, layer: nn.Linear, inputs: NDArray[np.intp], outer: Tensor
) -> int:
    """Fill a layer with the neurons from ``first`` on, and return how many it took."""
    neurons = slice(first, first + layer.out_features)
    taken = len(source.W.weight[neurons])
    layer.weight[:taken, inputs] = source.W.weight[neurons]
    outer[:taken] = source.a.weight[0, neurons]
    if layer.bias is not None and source.has_bias:
        layer.bias[:taken] = source.W.bias[neurons]
    return taken


def _check_compatible(source: TwoLayer, architecture: Architecture) -> None:
    if not isinstance(source, TwoLayer) or source.outputs > 1:
        raise DagnormError("The source must be a TwoLayer of one output, as `sample` returns.")
    if not isinstance(architecture, Architecture):
        raise DagnormError(
            f"construct fills in an architecture's layers, so it cannot take a "
            f"{type(architecture).__name__}. Pass a ResNet, DenseNet, ShortcutNetwork or TwoLayer, "
            "and call to_graph() on the result if you need a Graph."
        )
    if architecture.outputs > 1 or (
        isinstance(architecture, FullyConnected) and len(architecture.widths) > 1
    ):
        raise DagnormError(f"{check_assumption_2(architecture)} Theorem 1 needs it.")
    d, relus = source.d, source.widths[0]
    if architecture.d != d:
        raise DagnormError(f"The source has {d} inputs. Build the architecture with d = {d}.")
    if isinstance(architecture, ShortcutNetwork) and architecture.states[0] <= d:
        raise DagnormError(
            f"Assumption 2 needs room for the input and a sum. Give a state of at least {d + 1}."
        )
    if sum(architecture.widths) < relus:
        raise DagnormError(
            f"The source has {relus} ReLUs and the architecture {sum(architecture.widths)}. "
            "Add blocks or width, or sample fewer neurons."
        )
    biased = source.has_bias and (source.W.bias.any() or source.a.bias.any())
    if biased and not architecture.has_bias:
        raise DagnormError("The source has biases. Build the architecture with bias=True.")
