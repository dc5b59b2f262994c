"""A narrower copy of a model: without its useless channels, and then without its weakest."""

import math
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from numbers import Real
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from dagnorm._common.arrays import Mask
from dagnorm._common.declared_ranges import Range
from dagnorm._common.errors import DagnormError, first_line, notify
from dagnorm.frontends import capture
from dagnorm.frontends.torch.capturing import fresh_dag, signature_of
from dagnorm.graph.module import GraphModule
from dagnorm.measure.networks import MeasurableNetwork, input_masses
from dagnorm.network import Network
from dagnorm.network.constants import without_autocast
from dagnorm.network.ops import Op
from dagnorm.pruning import noise, surgery
from dagnorm.pruning.channel_choice import ChannelRanking, make_valid, reading_layers
from dagnorm.pruning.channels import FIXED, Channels
from dagnorm.pruning.idle_channels import IdleChannels, kernel_of, unpadded_shares

M = TypeVar("M", bound=nn.Module)

_SAMPLE_ROWS = 4  # on which a narrowed model is checked
_LARGE_ROW = 8  # the last of them is scaled by this, to reach neurons that are rarely active
_TOLERANCE_POWER = 0.55  # outputs agree if they share this part of their digits
_NAMED = 6  # layers in a notice
# A notice says if more went than was asked, by this share of the amount and of all parameters.
_NOTICED_SHARE_OF_AMOUNT, _NOTICED_SHARE_OF_ALL = 0.2, 0.03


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
    """The work of `shrink` on a captured model, which it copies and does not change.

    Three masks over the channels recur. ``allowed`` may go, ``useful`` affect the outputs, and
    ``kept`` are those of the useful ones that stay.
    """

    @torch.no_grad()
    def __init__(self, network: Network, x_range: Range = None) -> None:
        assert network.model is not None
        self.model, self.signature = network.model, signature_of(network)
        measured = MeasurableNetwork(network, x_range, just_captured=True)
        self.dag, self.ranges = measured.dag, noise.likely_ranges(measured)
        self.values = self.dag.values() | self.dag.whole.values()
        tensors = surgery.tensors_of(self.model)
        self.channels = Channels(self.dag.whole, tensors)
        self.left_whole = dict(self.channels.left_whole)
        """The layers that cannot be narrowed, each with the reason."""

        self.rows = [self.signature.sample(tensors.values(), seed) for seed in range(_SAMPLE_ROWS)]
        self.rows[-1] = [_LARGE_ROW * x if x.is_floating_point() else x for x in self.rows[-1]]
        self.batch = [torch.cat(samples) for samples in zip(*self.rows, strict=True)]
        self.idle = IdleChannels(self.dag, self.values, self.channels, tensors, self.rows)

    def run(self, amount: float) -> nn.Module:
        """Return a copy of the model without the share ``amount`` of its parameters."""
        total = _parameter_count(self.model)
        goal = math.ceil(amount * total)
        # As a decorator, no_grad would put a frame of torch between the notice and the user's line.
        with torch.no_grad():
            small = self._narrow(*self._choose(goal))
        left = _parameter_count(small)
        self._give_notice(amount, 1 - left / max(1, total), short=total - left < goal)
        return small

    def _choose(self, goal: int) -> tuple[Mask, Mask]:
        """Return the useful channels, and those that stay when ``goal`` parameters go."""
        names = {name for name, _ in self.model.named_parameters(remove_duplicate=False)}
        inputs = input_masses(self.dag, self.ranges)
        ranking = ChannelRanking(self.dag, self.values, self.channels, names, inputs)
        allowed = np.arange(self.channels.count) != FIXED
        while True:
            useful = self.idle.useful(allowed)
            if 0 < goal < ranking.saved(useful):
                # More is useless than was asked for, as where branches start at zero. Keep the
                # rest, which training may yet put to use.
                useful = self.idle.useful(~ranking.choose(np.ones_like(useful), ~useful, goal))
            kept = ranking.choose(useful, allowed, goal)
            fault = self._fault(useful, kept)
            if fault is None:
                return useful, kept
            # A size that is written into the model's code does not show in its DAG. Find by trial
            # which layers have one, and choose again without them.
            culprits = self._faulty_parts(kept, self._parts(kept)) or [(~kept, fault)]
            for part, cause in culprits:
                allowed &= ~part
                for layer in self.channels.layers:
                    if part[layer.outputs].any():
                        self.left_whole[layer.name] = cause

    # Cutting

    def _narrow(self, useful: Mask, kept: Mask) -> nn.Module:
        """Return a copy of the model that has only the kept channels."""
        small = surgery.shift_biases(self.model, self._bias_shifts(useful, kept))
        surgery.narrow(small, self.channels, kept)
        return small

    def _bias_shifts(self, useful: Mask, kept: Mask) -> dict[str, Tensor]:
        """Return what the biases take in: constant channels, and the mean of the weak ones."""
        shifts = {}
        for layer in reading_layers(self.channels):
            if layer.node not in self.idle.biases or kept[layer.inputs].all():
                continue
            gone = torch.from_numpy(~kept[layer.inputs])
            weak = gone & torch.from_numpy(useful[layer.inputs])
            means = self.idle.constants.get(layer.node, 0) * gone
            if weak.any() and layer.op in self._moments:
                means = torch.where(weak, self._moments[layer.op].mean, means)
            name, sign = self.idle.biases[layer.node]
            sums = (kernel_of(layer, self.values) * unpadded_shares(layer)).sum(2)
            shifts[name] = sign * (sums * noise.by_weight(layer.op, means)).sum(1)
        return shifts

    @cached_property
    def _moments(self) -> dict[Op, noise.Moments]:
        if not noise.has_batch_norm(self.dag):
            return {}
        return noise.input_moments(self.dag, self.values, self.ranges)

    # Checking the result

    def _fault(self, useful: Mask, kept: Mask) -> str | None:
        """Say how the narrowed model differs from the whole one with those channels set to 0."""
        if kept.all():
            return None
        reference = surgery.copy_model(self.model)
        if (useful != kept).any():
            reference = surgery.shift_biases(reference, self._bias_shifts(useful, kept))
            surgery.zero_channels(reference, self.channels, kept)
        expected, trains = self._outputs(reference), self._trains
        try:
            small = self._narrow(useful, kept)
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
            self._outputs(surgery.copy_model(self.model), training=True)
        except DagnormError:
            return False
        return True

    def _outputs(self, model: nn.Module, *, training: bool = False) -> list[Tensor]:
        """Run a model on the sample rows: as one batch in training, and otherwise one by one."""
        model.train(training)
        batches = [self.batch] if training else self.rows
        outputs: list[Tensor] = []
        with torch.random.fork_rng(), without_autocast():
            for inputs in batches:
                outputs += self.signature.call(model, [x.clone() for x in inputs])
        return outputs

    def _parts(self, kept: Mask) -> list[Mask]:
        """Return the channels of each layer that loses some. Layers that share any are one part."""
        parts: list[Mask] = []
        for layer in self.channels.layers:
            if kept[layer.outputs].all() or layer.depthwise:
                continue
            outputs = np.isin(np.arange(len(kept)), layer.outputs[layer.outputs != FIXED])
            overlapping = [part for part in parts if (part & outputs).any()]
            parts = [part for part in parts if not (part & outputs).any()]
            parts.append(np.any([outputs, *overlapping], axis=0))
        return parts

    def _faulty_parts(self, kept: Mask, parts: list[Mask]) -> list[tuple[Mask, str]]:
        """Find by halving the parts whose narrowing causes a fault. Return each with its fault."""
        tried = np.any(parts, axis=0)
        useful = self.idle.useful(tried)
        fault = self._fault(useful, make_valid(self.channels, (kept | ~tried) & useful))
        if fault is None:
            return []
        found = []
        if len(parts) > 1:
            middle = len(parts) // 2
            found += self._faulty_parts(kept, parts[:middle])
            found += self._faulty_parts(kept, parts[middle:])
        return found or [(tried, fault)]

    # Telling the user

    def _give_notice(self, amount: float, removed: float, *, short: bool) -> None:
        """Say what was left whole, and whether the share that was removed missed the amount."""
        notices = []
        by_reason = defaultdict(list)
        for name, reason in self.left_whole.items():
            by_reason[reason].append(name)
        if by_reason:
            named = [f"{_join_first(names)}, as {reason}" for reason, names in by_reason.items()]
            notices.append(f"Left whole: {_join_first(named, '; ')}.")
        unused = self._unused_modules()
        if unused and removed:
            notices.append(
                f"The forward does not use {_join_first(unused)}, which kept the old sizes and may "
                "no longer fit. Shrink a module whose forward calls every part that you need."
            )
        excess = max(_NOTICED_SHARE_OF_AMOUNT * amount, _NOTICED_SHARE_OF_ALL)
        if short:
            notices.append(f"Only {removed:.1%} of the parameters could go, not {amount:.1%}.")
        elif amount and removed > amount + excess:
            notices.append(
                f"{removed:.1%} of the parameters went, not {amount:.1%}, as single channels hold "
                "that many."
            )
        if notices:
            notify(" ".join(notices))

    def _unused_modules(self) -> list[str]:
        """Name the modules that have parameters, none of which the forward reads."""
        read = {id(constant.function()) for constant in self.dag.whole.program if constant.name}
        unused = []
        for name, module in self.model.named_modules():
            parameters = {id(parameter) for parameter in module.parameters(recurse=False)}
            if parameters and parameters.isdisjoint(read):
                unused.append(name)
        return unused


def _join_first(items: Sequence[str], separator: str = ", ") -> str:
    """List the first few items, and count the rest."""
    text = separator.join(items[:_NAMED])
    if len(items) > _NAMED:
        text += f" and {len(items) - _NAMED} more"
    return text


def _parameter_count(model: nn.Module) -> int:
    return sum(parameter.numel() for parameter in model.parameters())


def _agree(found: Tensor, expected: Tensor) -> bool:
    """Whether two outputs are equal up to rounding, relative to the largest expected entry."""
    if found.shape != expected.shape or not expected.is_floating_point():
        return torch.equal(found, expected)
    tolerance = torch.finfo(expected.dtype).eps ** _TOLERANCE_POWER
    size = float(expected.nan_to_num(0, 0, 0).abs().max()) if expected.numel() else 0
    return torch.allclose(found, expected, rtol=0, atol=tolerance * size, equal_nan=True)
