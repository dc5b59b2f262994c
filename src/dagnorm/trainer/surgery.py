"""Changing the neurons of a stack: drawing new ones, averaging members, removing dead ones."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from dagnorm.trainer.spec import INPUT, OUTPUT, STATE, NetworkSpec
from dagnorm.trainer.stack import Stack

# A dense random neuron has a large path norm, and the penalty removes it before it learns.
_NEW_EDGES = 8


def _carriers(stack: Stack) -> Stack:
    """Return 1 at each weight that lies on a path from an input to the output, else 0."""
    pattern, through = stack.like((stack.flat != 0).double()), stack.like(stack.flat.double() * 0)
    for _, bias in pattern.pairs:
        bias.zero_()
    pattern.measure(1.0, through)
    return stack.like((pattern.flat * through.flat > 0).to(stack.flat.dtype))


def living(stack: Stack) -> dict[str, Tensor]:
    """Mark, as (members, neurons) for each group, the neurons on a path from input to output."""
    alive = {
        group: stack.flat.new_zeros(len(stack), size, dtype=torch.bool)
        for group, size in stack.layout.groups.items()
    }
    for layer, (carries, _) in zip(stack.layout.layers, _carriers(stack).pairs, strict=True):
        alive[layer.source][:, : layer.fan_in] |= carries.any(1).bool()
    alive[OUTPUT][:] = True
    return alive


def revive(stack: Stack, allowed: Stack, x: Tensor, generator: torch.Generator) -> None:
    """Give each dead neuron new incoming weights and no outgoing ones, in place.

    A dead neuron has no gradient, so without this a warm start could only ever lose neurons.
    Each new ReLU bends at one of the rows of ``x``.
    """
    alive = living(stack)
    alive[INPUT][:] = True
    rows = x[torch.randint(len(x), (max(stack.layout.widths),), generator=generator)]
    for i, layer in enumerate(stack.layout.layers):
        weight, bias = stack.pairs[i]
        weight *= alive[layer.source][:, None, : layer.fan_in]
        if layer.target == STATE and not (layer.source == INPUT or layer.rows.start):
            weight *= alive[STATE][:, :, None]  # a residual branch starts at zero
            continue
        order = torch.rand(weight.shape, generator=generator).to(weight) * allowed.pairs[i][0]
        least = order.topk(min(_NEW_EDGES, layer.fan_in)).values[..., -1:]
        drawn = torch.randn(weight.shape, generator=generator).to(weight) * (order >= least)
        drawn = torch.nn.functional.normalize(drawn * allowed.pairs[i][0], dim=2)
        dead = ~alive[layer.target][:, layer.rows, None]
        weight.copy_(drawn.where(dead, weight))
        bias.masked_fill_(dead, 0)
        if layer.relu:
            read = stack.forward(rows[: layer.fan_out])[1][i]
            bias -= dead * (weight * read.mT).sum(2, keepdim=True)


def mean_network(stacks: Sequence[Stack]) -> Stack:
    """Return the one float64 network, on the CPU, that computes the mean of all members."""
    # Dead neurons go first, as the joined layers grow with the square of their number.
    members = [
        without_dead(stack.like(row[None].cpu().double())) for stack in stacks for row in stack.flat
    ]
    first = members[0].layout
    joined = replace(
        first,
        widths=tuple(map(sum, zip(*(m.layout.widths for m in members), strict=True))),
        states=tuple(map(sum, zip(*(m.layout.states for m in members), strict=True))),
    )
    mean = Stack(joined, torch.zeros(1, joined.size, dtype=torch.float64))
    taken = [layer.rows.start for layer in joined.layers]
    for member in members:
        places = {INPUT: torch.arange(joined.d)}
        for i, (layer, (weight, bias)) in enumerate(
            zip(member.layout.layers, member.pairs, strict=True)
        ):
            rows, share = taken[i] + torch.arange(layer.fan_out), 1.0
            if layer.target == OUTPUT:
                share = 1 / len(members)
            else:
                taken[i] += layer.fan_out
            local = rows - joined.layers[i].rows.start
            mean.pairs[i][0][0, local[:, None], places[layer.source]] += share * weight[0]
            mean.pairs[i][1][0, local] += share * bias[0]
            places[layer.target] = torch.cat([places[STATE], rows]) if layer.rows.start else rows
    return without_dead(mean)


def without_dead(network: Stack) -> Stack:
    """Return a stack of one network with the same function and only the living neurons.

    A neuron that no input reaches is a constant, and moves into the biases that it feeds, which
    never raises the path norm. A layer with no living neuron keeps one whose weights are zero.
    """
    layout, carriers, alive = network.layout, _carriers(network), living(network)
    constants = network.forward(network.flat.new_zeros(1, layout.d))[1]
    alive[INPUT][:] = True
    kept = {group: marks[0].clone() for group, marks in alive.items()}
    for layer in layout.layers:
        kept[layer.target][layer.rows.start] |= ~kept[layer.target][layer.rows].any()
    pieces = []
    for i, layer in enumerate(layout.layers):
        (weight, bias), carries = network.pairs[i], carriers.pairs[i][0]
        bias = bias + (weight * (1 - carries)) @ constants[i]
        bias *= alive[layer.target][:, layer.rows, None]
        rows, columns = kept[layer.target][layer.rows], kept[layer.source][: layer.fan_in]
        pieces += [(weight * carries)[0, rows][:, columns].flatten(), bias[0, rows, 0]]
    smaller = replace(
        layout,
        widths=tuple(int(kept[layer.target].sum()) for layer in layout.layers if layer.relu),
        states=tuple(int(kept[STATE][:size].sum()) for size in layout.states),
    )
    return Stack(smaller, torch.cat(pieces)[None] + 0.0)  # adding 0 turns −0 into 0


def spread_inputs(network: Stack, positions: Tensor, d: int) -> Stack:
    """Return the network on ``d`` inputs that reads only those at ``positions``."""
    first = network.pairs[0][0]
    wider = first.new_zeros(*first.shape[:2], d)
    wider[..., positions] = first
    flat = torch.cat([wider.flatten(1), network.flat[:, first[0].numel() :]], dim=1)
    return Stack(replace(network.layout, d=d), flat)


def zero_network(layout: NetworkSpec) -> Stack:
    return without_dead(Stack(layout, torch.zeros(1, layout.size, dtype=torch.float64)))


def relu_count(network: Stack) -> int:
    """Count the living ReLUs."""
    alive = living(network)
    return sum(int(alive[layer.target].sum()) for layer in network.layout.layers if layer.relu)
