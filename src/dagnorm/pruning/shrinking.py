"""A narrower copy of a model: without its useless channels, and then without its weakest."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import cached_property, reduce
from numbers import Real
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from dagnorm._common.arrays import Mask
from dagnorm._common.errors import DagnormError, first_line, notify
from dagnorm._common.ranges import Range
from dagnorm.frontends import capture
from dagnorm.frontends.torch.capturing import fresh_dag, signature_of
from dagnorm.graph.module import GraphModule
from dagnorm.measure import noise, surgery
from dagnorm.measure.tensor_level import TensorLevel
from dagnorm.network import Network
from dagnorm.network.batch_norms import shift_of
from dagnorm.network.constants import Constant, ancestry, without_autocast
from dagnorm.network.dag import as_real
from dagnorm.network.ops import Affine
from dagnorm.network.rule import Rule
from dagnorm.pruning.channel_choice import Ranking, by_input, readers, shares, valid
from dagnorm.pruning.channels import FIXED, Channels, Layer

M = TypeVar("M", bound=nn.Module)

_NAMED = 6  # layers in a notice
_NOTICED_EXCESS = 0.05  # a notice says if this share of the parameters went beyond the amount


def shrink(model: M, example: Any = None, amount: float = 0) -> M:
    """Return a narrower copy of a model, of the same class. The model is left as it was.

    With ``amount=0`` only what changes nothing goes: neurons and channels that reach no output, and
    constant ones that the next bias can take in. With an ``amount``, that share of the parameters
    goes, by the channels of least path mass, even if more could go for free. No layer is emptied.

    Pruning masks become plain zeros. A notice names the layers that had to be left whole.
    ``example`` is as in `capture`. Give real inputs unless they lie in about [−1, 1], since the
    ranking takes their scale from it.
    """
    if not isinstance(model, nn.Module) or isinstance(model, GraphModule | torch.jit.ScriptModule):
        raise DagnormError(
            f"shrink takes an nn.Module with layers of its own, not {type(model).__name__}. Pass "
            "the PyTorch model and an example input."
        )
    if not (isinstance(amount, Real) and 0 <= float(amount) <= 1):
        raise DagnormError(f"The amount is a fraction from 0 to 1, such as 0.5, not {amount!r}.")
    with torch.inference_mode(False):
        network = capture(surgery.without_masks(model), example, unsupported="open")
        originals = set(surgery.tensors_of(model).values())
        if any(c.name and c.function() in originals for c in fresh_dag(network).whole.program):
            raise DagnormError(
                "A copy of this model still calls the original's layers, through a hook, a global "
                "or a stored function. Reach them through self in forward."
            )
        return Shrinking(network).run(float(amount))


class Shrinking:
    """The work of `shrink` on a captured model, which it copies and does not change."""

    @torch.no_grad()
    def __init__(self, network: Network, x_range: Range = None) -> None:
        assert network.model is not None
        self.model, self.signature = network.model, signature_of(network)
        self.level = TensorLevel(network, x_range, just_captured=True)
        self.dag, self.whole = self.level.dag, self.level.dag.whole
        self.values = self.dag.values() | self.whole.values()
        self.channels = Channels(self.whole, surgery.tensors_of(self.model))
        self.left_whole = dict(self.channels.left_whole)
        self.biases = self._biases()
        tensors = surgery.tensors_of(self.model).values()
        rows = [self.signature.sample(tensors, seed) for seed in range(4)]
        rows[-1] = [8 * x if x.is_floating_point() else x for x in rows[-1]]
        self.rows, self.batch = rows, list(map(torch.cat, zip(*rows, strict=True)))
        self.constants, self.needs = self._constant_inputs()

    @torch.no_grad()
    def run(self, amount: float) -> nn.Module:
        total = _size(self.model)
        names = {name for name, _ in self.model.named_parameters(remove_duplicate=False)}
        inputs = noise.input_masses(self.dag, self.level.likely_ranges)
        ranking = Ranking(self.dag, self.values, self.channels, names, inputs)
        allowed, goal = np.arange(self.channels.count) != FIXED, math.ceil(amount * total)
        while True:
            useful = self._useful(allowed)
            if 0 < goal < ranking.saved(useful):
                # More is useless than was asked for, as where branches start at zero. Keep the
                # rest, which training may yet put to use.
                useful = self._useful(~ranking.choose(np.ones_like(useful), ~useful, goal))
            kept = ranking.choose(useful, allowed, goal)
            if not (fault := self._fault(useful, kept)):
                break
            # Sizes that are written into the model's code do not show in its DAG. Trials find them.
            for part, cause in self._faulty(kept, self._parts(kept)) or [(~kept, fault)]:
                allowed &= ~part
                layers = [layer for layer in self.channels.layers if part[layer.outputs].any()]
                self.left_whole |= dict.fromkeys((layer.name for layer in layers), cause)
        small = self._narrowed(useful, kept)
        self._report(amount, 1 - _size(small) / max(1, total), short=total - _size(small) < goal)
        return small

    # What can go without changing the outputs

    def _constant_inputs(self) -> tuple[dict[Any, Tensor], dict[Any, Tensor]]:
        """Return each layer's constant inputs, and the (output, input) pairs that need theirs.

        A pair does not need its input if that reaches no output this way, or if it is a constant
        that the layer's bias can take in exactly.
        """
        carrying = shares(self.dag, self.values, Rule("output"))
        varying = shares(self.dag, self.values, Rule("lipschitz"))
        batches = [
            torch.stack([as_real(x).cpu() for x in own]) for own in zip(*self.rows, strict=True)
        ]
        layers = {layer.node: layer for layer in readers(self.channels)}
        if any(map(self._meets_only_padding, self.channels.layers)):
            # Those weights count at a larger input, so the shares at this one prove nothing.
            return {}, {node: self._taps(layer).any(2) for node, layer in layers.items()}
        constants, needs = {}, {}
        for node, x in noise.layer_inputs(self.whole, self.values, batches):
            if (layer := layers.get(node)) is None:
                continue
            weight = layer.op.weight
            low, high = noise.by_channel(node, x).double().aminmax(dim=1)
            same = high - low <= 4 * torch.finfo(x.dtype).eps * high.abs()
            if weight not in carrying:  # it lies inside a cut of an opened network
                needs[node] = torch.ones(weight.shape[:2], dtype=torch.bool)
                continue
            constant = same & torch.from_numpy(by_input(layer, varying[weight]) == 0)
            exact = node in self.biases and bool((_tap_shares(layer) == 1).all())
            foldable = constant & ((high == 0) | exact)
            constants[node] = torch.where(foldable, high, 0)
            needs[node] = (carrying[weight] > 0) & ~noise.by_weight(layer.op, foldable)
        return constants, needs

    def _taps(self, layer: Layer) -> Tensor:
        """Return a layer's weight as (outputs, inputs, entries of the kernel)."""
        weight = self.values[layer.op.weight].detach().cpu().double()
        return weight.reshape(*weight.shape[:2], -1)

    def _meets_only_padding(self, layer: Layer) -> bool:
        """Whether all the nonzero weights between some two channels read padding alone."""
        if (inside := _tap_shares(layer) > 0).all():
            return False
        taps = self._taps(layer)
        return bool((taps.any(2) & ~taps[..., inside].any(2)).any())

    def _useful(self, allowed: Mask) -> Mask:
        """Return the channels that must stay for the outputs to be the same."""
        kept, before = ~allowed, -1
        while (count := kept.sum()) != before:
            before = count
            for layer in readers(self.channels)[::-1]:
                needed = self.needs[layer.node] & torch.from_numpy(kept[layer.outputs])[:, None]
                kept[layer.inputs[by_input(layer, needed) > 0]] = True
            kept = valid(self.channels, kept) if kept.sum() == before else kept
        return kept

    def _biases(self) -> dict[Any, tuple[str, int]]:
        """Return for each layer the tensor that can shift its outputs alone, and with which sign.

        That is its bias, or else the running mean of the batch norm after it.
        """
        following = defaultdict(list)
        for node in self.whole.nodes:
            for source in node.inputs:
                following[source].append(node)
        uses = Counter(c.name for node in self.whole.nodes for c in ancestry(node.op.constants))
        tensors, found = surgery.tensors_of(self.model), {}
        for layer in self.channels.layers:
            after, *others = following[layer.node] or [layer.node]
            op, alone = after.op, not others and layer.node not in self.whole.outputs
            if alone and isinstance(op, Affine) and isinstance(op.shift, Constant):
                normalises = op.shift.function is shift_of
                tensor = (op.shift.args[1] if normalises else op.shift).origin
                axes = self.channels.axes.get(name := str(tensor.name), {})
                fits = math.prod(tensor.shape) == len(layer.outputs) and len(axes) < 2
                own = name in tensors and uses[name] == 1
                if fits and own and (normalises or op.scales == (1,)):
                    found[layer.node] = name, -1 if normalises else 1
        return found

    # Cutting, and checking the result

    def _shifts(self, useful: Mask, kept: Mask) -> dict[str, Tensor]:
        """Return what the biases take in: constant channels, and the mean of the weak ones."""
        shifts = {}
        for layer in readers(self.channels):
            if layer.node not in self.biases or kept[layer.inputs].all():
                continue
            gone, weak = (torch.from_numpy(m[layer.inputs]) for m in (~kept, useful & ~kept))
            means = self.constants.get(layer.node, 0) * gone
            if weak.any() and layer.op in self._moments:
                means = torch.where(weak, self._moments[layer.op].mean, means)
            name, sign = self.biases[layer.node]
            sums = (self._taps(layer) * _tap_shares(layer)).sum(2)
            shifts[name] = sign * (sums * noise.by_weight(layer.op, means)).sum(1)
        return shifts

    @cached_property
    def _moments(self) -> dict[Any, noise.Moments]:
        if not noise.has_batch_norm(self.dag):
            return {}
        return noise.input_moments(self.dag, self.values, self.level.likely_ranges)

    def _narrowed(self, useful: Mask, kept: Mask) -> nn.Module:
        small = surgery.shifted(self.model, self._shifts(useful, kept))
        surgery.narrow(small, self.channels, kept)
        return small

    def _fault(self, useful: Mask, kept: Mask) -> str | None:
        """Say how the narrowed model differs from the whole one with those channels cut off."""
        if kept.all():
            return None
        reference = surgery.copied(self.model)
        if (useful != kept).any():
            reference = surgery.shifted(reference, self._shifts(useful, kept))
            surgery.silence(reference, self.channels, kept)
        expected, trains = self._outputs(reference), self._trains
        try:
            small = self._narrowed(useful, kept)
            found = self._outputs(small)
            if trains:
                self._outputs(small, training=True)
        except MemoryError:
            raise
        except Exception as error:
            return f"the model fails at another width ({first_line(error.__cause__ or error, 80)})"
        same = len(found) == len(expected) and all(map(_agree, found, expected))
        return None if same else "the model computes something else at another width"

    @cached_property
    def _trains(self) -> bool:
        """Whether the model runs in training mode, where it may use layers that the DAG lacks."""
        try:
            self._outputs(surgery.copied(self.model), training=True)
        except DagnormError:
            return False
        return True

    def _outputs(self, model: nn.Module, *, training: bool = False) -> list[Tensor]:
        model.train(training)
        batches = [self.batch] if training else self.rows
        with torch.random.fork_rng(), without_autocast():
            return [y for x in batches for y in self.signature.call(model, [t.clone() for t in x])]

    def _parts(self, kept: Mask) -> list[Mask]:
        """Return the channels of each layer that loses some. Layers that share any are one part."""
        parts: list[Mask] = []
        for layer in self.channels.layers:
            if not kept[layer.outputs].all() and not layer.depthwise:
                own = np.isin(np.arange(len(kept)), layer.outputs[layer.outputs != FIXED])
                joined = np.any([own, *(part for part in parts if (part & own).any())], axis=0)
                parts = [*(part for part in parts if not (part & own).any()), joined]
        return parts

    def _faulty(self, kept: Mask, parts: list[Mask]) -> list[tuple[Mask, str]]:
        """Find by halving the parts whose narrowing causes a fault."""
        tried = np.any(parts, axis=0)
        useful = self._useful(tried)
        fault = self._fault(useful, valid(self.channels, (kept | ~tried) & useful))
        if not fault:
            return []
        halves = parts[: len(parts) // 2], parts[len(parts) // 2 :]
        found = [f for half in halves * (len(parts) > 1) for f in self._faulty(kept, half)]
        return found or [(tried, fault)]

    def _report(self, amount: float, removed: float, *, short: bool) -> None:
        by_reason = defaultdict(list)
        for name, reason in self.left_whole.items():
            by_reason[reason].append(name)
        named = [f"{_listed(names)}, as {reason}" for reason, names in by_reason.items()]
        notices = [f"Left whole: {_listed(named, '; ')}."] * bool(named)
        read = {id(c.function()) for c in self.whole.program if c.name}
        idle = [
            name
            for name, module in self.model.named_modules()
            if (own := set(map(id, module.parameters(recurse=False)))) and not own & read
        ]
        if idle and removed:
            notices.append(
                f"The forward does not use {_listed(idle)}, which kept the old sizes and may no "
                "longer fit. Shrink a module whose forward calls every part that you need."
            )
        if short:
            notices.append(f"Only {removed:.1%} of the parameters could go, not {amount:.1%}.")
        elif amount and removed > amount + _NOTICED_EXCESS:
            notices.append(
                f"{removed:.1%} of the parameters went, not {amount:.1%}, as single channels hold "
                "that many."
            )
        if notices:
            notify(" ".join(notices))


def _listed(items: Sequence[str], joint: str = ", ") -> str:
    return joint.join(items[:_NAMED]) + f" and {len(items) - _NAMED} more" * (len(items) > _NAMED)


def _size(model: nn.Module) -> int:
    return sum(parameter.numel() for parameter in model.parameters())


def _tap_shares(layer: Layer) -> Tensor:
    """Return for each entry of a kernel how often it reads the input, and not the padding."""
    inside = ((windows.table >= 0).mean(0) for windows in getattr(layer.op, "taps", ()))
    return torch.from_numpy(reduce(np.multiply.outer, inside, np.ones(1)).ravel())


def _agree(found: Tensor, expected: Tensor) -> bool:
    if found.shape != expected.shape or not expected.is_floating_point():
        return torch.equal(found, expected)
    tolerance = torch.finfo(expected.dtype).eps ** 0.55
    size = float(expected.nan_to_num(0, 0, 0).abs().max()) if expected.numel() else 0
    return torch.allclose(found, expected, rtol=0, atol=tolerance * size, equal_nan=True)
