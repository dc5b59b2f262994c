"""A trained network as the PyTorch module of its architecture."""

from __future__ import annotations

import numpy as np
import torch

from dagnorm._common.arrays import Floats
from dagnorm.architectures import Architecture, FullyConnected, ShortcutNetwork, TwoLayer
from dagnorm.tabular.training.spec import NetworkSpec
from dagnorm.tabular.training.weights import Weights


def as_module(network: Weights) -> Architecture:
    """Return a float64 module with the same function and norm. An empty layer gets one neuron."""
    spec = network.spec
    with torch.device("meta"):
        module = _empty_module(spec)
    module = module.double().to_empty(device="cpu").eval()
    pairs = {layer.name: pair for layer, pair in zip(spec.layers, network.pairs, strict=True)}
    if spec.states:  # a layer U.i holds the shortcut beside U, and the module holds U alone
        for i, (before, width) in enumerate(zip(spec.states, spec.widths, strict=False)):
            weight, bias = pairs[f"U.{i}"]
            written = before if spec.architecture == "densenet" else 0
            pairs[f"U.{i}"] = np.pad(weight[written:, -width:], ((written, 0), (0, 0))), bias
    elif spec.has_shortcuts:
        pairs |= _state_maps(spec)
    with torch.no_grad():
        for name, (weight, bias) in pairs.items():
            linear = module.get_submodule(name)
            assert isinstance(linear, torch.nn.Linear)
            rows, columns = weight.shape
            linear.weight.zero_()[:rows, :columns] = torch.tensor(weight)
            linear.bias.zero_()[:rows] = torch.tensor(bias)
    return module


def _empty_module(spec: NetworkSpec) -> Architecture:
    widths = [max(width, 1) for width in spec.widths]
    if spec.architecture == "two_layer":
        return TwoLayer(spec.d, *widths, outputs=spec.outputs)
    if spec.architecture == "fully_connected":
        return FullyConnected(spec.d, widths, outputs=spec.outputs)
    # Assumption 2 asks for an entry for each input and the constant, and one more.
    states = (spec.d + 2 + np.cumsum([0, *widths])).tolist()
    if spec.architecture == "resnet":
        states = [states[-1]] * len(states)
    return ShortcutNetwork(spec.d, spec.states or states, widths, outputs=spec.outputs)


def _state_maps(spec: NetworkSpec) -> dict[str, tuple[Floats, Floats]]:
    """Return the maps V and U that give the inputs and each ReLU an entry of the state."""
    maps = {"V": (np.eye(spec.d), np.zeros(spec.d))}
    for i, layer in enumerate(spec.layers[:-1]):
        stop, width = layer.neurons.stop, layer.shape[0]
        maps[f"U.{i}"] = np.eye(stop, width, width - stop), np.zeros(stop)
    return maps
