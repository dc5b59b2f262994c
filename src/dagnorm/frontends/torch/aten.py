"""How each of PyTorch's ATen operators translates into ops.

A rule gets the `AtenCall`, then the operator's arguments in schema order with defaults filled in.
It returns the value of the first result, or a list for all. Views that have no rule here are still
followed, through their strides.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dagnorm._common.errors import UnsupportedModelError
from dagnorm.frontends.common import arithmetic, moves, refusal, spelled, windows
from dagnorm.frontends.common.activations import activation
from dagnorm.frontends.common.arithmetic import add, matmul
from dagnorm.frontends.common.moves import Value, reshape, select
from dagnorm.frontends.common.windows import per_axis
from dagnorm.network.constants import Constant
from dagnorm.network.ops import Node, Softmax
from dagnorm.network.position_classes import Shape


@dataclass(frozen=True)
class AtenCall:
    """An operator that has just run."""

    name: str
    function: Callable[..., Any]
    results: Sequence[Tensor]

    @property
    def shape(self) -> Shape:
        return tuple(self.results[0].shape)


RULES: dict[str, Callable[..., Any]] = {}
NORMALISATIONS = "layer_norm", "group_norm", "batch_norm", "fused_rms_norm"
LEARNED = "weight", "bias", "running_mean", "running_var"  # their arguments that a cut leaves out
COMPARISONS = "gt", "ge", "lt", "le"  # the only rules whose result is not a float


def _rule(*names: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(rule: Callable[..., Any]) -> Callable[..., Any]:
        RULES.update(dict.fromkeys(names, rule))
        return rule

    return register


def _fixed(*values: Any) -> None:
    if any(isinstance(value, Node) for value in values):
        raise UnsupportedModelError(refusal.PRODUCT)


def _positions(index: Value) -> Tensor:
    if isinstance(index, Node):
        raise UnsupportedModelError("an index that depends on the input cannot be followed")
    return index.example.cpu()


# Sums and products


@_rule("add", "sub", "rsub")
def _add(call: AtenCall, a: Any, b: Any, alpha: float = 1) -> Node:
    scales = {"add": (1, alpha), "sub": (1, -alpha), "rsub": (-alpha, 1)}[call.name]
    return add(a, b, *scales)


@_rule("mul", "neg")
def _multiply(call: AtenCall, a: Any, b: Any = -1.0) -> Node:
    return spelled.multiply(a, b)


@_rule("div")
def _divide(call: AtenCall, a: Any, b: Any, rounding: str | None = None) -> Node:
    if rounding is not None:
        raise UnsupportedModelError(refusal.JUMP)
    return spelled.divide(a, b)


@_rule("pow")
def _power(call: AtenCall, x: Any, exponent: Any) -> Node:
    return spelled.power(x, exponent)


@_rule("glu")
def _glu(call: AtenCall, x: Node, axis: int) -> Node:
    value, gate = moves.split(x, axis, [x.shape[axis] // 2] * 2)
    return spelled.multiply(value, activation("sigmoid", gate))


@_rule("addcmul")
def _add_product(call: AtenCall, a: Value, b: Value, c: Value, scale: float) -> Node:
    varies = isinstance(b, Node) or isinstance(c, Node)
    return add(a, spelled.multiply(b, c) if varies else Constant.derived(torch.mul, b, c), 1, scale)


@_rule("mm", "bmm", "mv", "dot")
def _matmul(call: AtenCall, a: Value, b: Value) -> Node:
    return matmul(a, b)


@_rule("addmm", "baddbmm", "addmv")
def _add_matmul(call: AtenCall, bias: Value, a: Value, b: Value, beta: float, alpha: float) -> Node:
    return add(matmul(a, b), bias if beta else 0.0, alpha, beta)


@_rule("convolution", "_convolution")
def _convolution(call: AtenCall, x: Node, weight: Any, bias: Any, *settings: Any) -> Node:
    if isinstance(weight, Node) or isinstance(bias, Node):
        raise UnsupportedModelError(refusal.KERNEL)
    stride, padding, dilation, transposed, extra, groups = settings[:6]
    extra = extra if transposed else None
    return windows.convolution(
        x, weight, bias, stride, padding, dilation, groups=groups, output_padding=extra
    )


@_rule("native_batch_norm", "_native_batch_norm_legit", "cudnn_batch_norm", "miopen_batch_norm")
def _batch_norm(call: AtenCall, x: Node, weight: Any, bias: Any, *rest: Any) -> Node:
    *statistics, training, _, epsilon = rest
    if training or len(statistics) != 2 or None in statistics:
        reason = f"{refusal.BATCH_STATISTICS}. Instance norm is refused likewise"
        raise UnsupportedModelError(reason)
    _fixed(weight, bias, *statistics)
    return arithmetic.batch_norm(x, weight, bias, statistics[0], statistics[1], epsilon)


@_rule("_native_batch_norm_legit_no_training", "_batch_norm_no_update")
def _frozen_batch_norm(call: AtenCall, *arguments: Any) -> Node:
    return _batch_norm(call, *arguments[:5], False, *arguments[5:])


@_rule("where")
def _where(call: AtenCall, condition: Value, a: Value, b: Value) -> Node:
    return spelled.where(condition, a, b)


@_rule("masked_fill")
def _masked_fill(call: AtenCall, x: Value, mask: Value, value: Any) -> Node:
    return spelled.where(mask, value, x)


# Nonlinearities besides the registered activations


@_rule("clamp", "hardtanh", "clamp_min", "clamp_max")
def _clamp(call: AtenCall, x: Node, low: Any, high: Any = None) -> Node:
    return arithmetic.clamp(x, *((None, low) if call.name == "clamp_max" else (low, high)))


@_rule("rrelu_with_noise")
def _rrelu(
    call: AtenCall, x: Node, _: Any, lower: float, upper: float, training: bool, *__: Any
) -> Node:
    if training:
        raise UnsupportedModelError(refusal.RANDOM)
    return activation("leaky_relu", x, (lower + upper) / 2)


@_rule("maximum", "minimum", "fmax", "fmin")
def _extreme(call: AtenCall, a: Value, b: Value) -> Node:
    return arithmetic.extreme(a, b, smallest="min" in call.name)


@_rule("_softmax", "_log_softmax", "_safe_softmax")
def _softmax(call: AtenCall, x: Node, axis: int, *_: Any) -> Node:
    op = Softmax(refusal.INNER_SOFTMAX, axis % len(x.shape), "log" in call.name)
    return Node(op, (x,), x.shape)


@_rule(*spelled.FUNCTIONS)
def _step(call: AtenCall, x: Node) -> Node:
    return spelled.function(call.name, x)


@_rule(*COMPARISONS)
def _compare(call: AtenCall, a: Any, b: Any) -> Node:
    return spelled.compare(a, b, greater=call.name in ("gt", "ge"))


# Windows


@_rule("sum", "mean")
def _total(call: AtenCall, x: Node, axes: Any = None, *_: Any) -> Node:
    over = windows.whole_axes(x, axes if isinstance(axes, list | tuple) else None)
    return reshape(windows.total(x, over, mean=call.name == "mean"), call.shape)


@_rule("amax", "amin", "max", "min")
def _maximum(call: AtenCall, x: Node, axes: Any = None, *_: Any) -> Node:
    over = windows.whole_axes(x, [axes] if isinstance(axes, int) else axes)
    return reshape(windows.maximum(x, over, smallest="min" in call.name), call.shape)


@_rule("max_pool2d_with_indices", "max_pool3d_with_indices")
def _max_pool(call: AtenCall, x: Node, kernel: Any, stride: Any, *rest: Any) -> Node:
    rank = 3 if "3d" in call.name else 2
    settings = (per_axis(setting, rank) for setting in (kernel, stride or kernel, *rest[:2]))
    return windows.max_pool(x, call.shape[-rank:], *settings)


@_rule("avg_pool2d", "avg_pool3d")
def _average_pool(
    call: AtenCall, x: Node, kernel: Any, stride: Any, padding: Any, *rest: Any
) -> Node:
    rank, (_, count_padding, divisor) = 3 if "3d" in call.name else 2, rest
    return windows.average_pool(
        x,
        call.shape[-rank:],
        per_axis(kernel, rank),
        per_axis(stride or kernel, rank),
        [(margin, margin) for margin in per_axis(padding, rank)],
        per_axis(1, rank),
        count_padding=count_padding,
        divisor=divisor,
    )


@_rule("_adaptive_avg_pool2d", "_adaptive_avg_pool3d", "adaptive_max_pool2d", "adaptive_max_pool3d")
def _adaptive_pool(call: AtenCall, x: Node, _: Any) -> Node:
    over = windows.adaptive_taps(x, call.shape[-3 if "3d" in call.name else -2 :])
    return windows.maximum(x, over) if "max" in call.name else windows.total(x, over, mean=True)


@_rule(*(f"{kind}{n}d" for kind in ("upsample_nearest", "_upsample_nearest_exact") for n in "123"))
@_rule("upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d", "upsample_bicubic2d")
def _upsample(call: AtenCall, x: Node, sizes: Sequence[int], *settings: Any) -> Node:
    rank, nearest = len(sizes), "nearest" in call.name
    corners, scales = settings[:-rank], settings[-rank:]
    # Which neighbour is nearest can hinge on the dtype's rounding, so that is probed in its own.
    dtype = torch.promote_types(call.results[0].dtype, torch.float32) if nearest else torch.float64

    def along(i: int) -> Callable[[Tensor], Tensor]:
        def only(value: Any, other: Any) -> list[Any]:
            return [value if j == i else other for j in range(rank)]

        return lambda probes: call.function(
            probes.to(dtype).view(len(probes), 1, *only(-1, 1)),
            only(sizes[i], 1),
            *corners,
            *only(scales[i], None),
        ).flatten(1)

    for i in range(rank):
        x = windows.resample(
            x, i - rank, 1 if nearest else 4 if "cubic" in call.name else 2, along(i)
        )
    return x


# Movements


@_rule("clone", "_to_copy", "detach", "alias", "lift_fresh", "_conj", "resolve_conj")
@_rule("view", "_unsafe_view", "_reshape_alias", "squeeze", "unsqueeze")
def _reshape(call: AtenCall, x: Node, target: Any = None, *_: Any) -> Node:
    if call.name == "view" and isinstance(target, torch.dtype):
        raise UnsupportedModelError("it reads the bits of a value as another type")
    return reshape(x, call.shape)


@_rule("native_dropout")
def _dropout(call: AtenCall, x: Node, rate: float, training: bool | None) -> Node:
    if rate and training is not False:
        raise UnsupportedModelError(refusal.RANDOM)
    return x


@_rule("expand")
def _expand(call: AtenCall, x: Node, *_: Any) -> Node:
    return moves.broadcast(x, call.shape)


@_rule("copy", "fill")
def _copy(call: AtenCall, _: Value, source: Any, *__: Any) -> Value:
    if isinstance(source, Node):
        return moves.broadcast(source, call.shape)
    if not isinstance(source, Constant):
        return Constant.of(call.results[0].clone())
    shape, dtype = call.shape, call.results[0].dtype
    return moves.rearranged(source, lambda tensor: tensor.to(dtype).expand(shape))


@_rule("permute")
def _permute(call: AtenCall, x: Node, order: Sequence[int]) -> Node:
    return moves.permute(x, order)


@_rule("t", "transpose")
def _transpose(call: AtenCall, x: Node, first: int = 0, second: int = -1) -> Node:
    order = list(range(len(x.shape)))
    if order:
        order[first], order[second] = order[second], order[first]
    return moves.permute(x, order)


@_rule("slice")
def _slice(
    call: AtenCall, x: Node, axis: int, start: int | None, end: int | None, step: int
) -> Node:
    if (start or 0) == 0 and (end is None or end >= 2**62) and step == 1:  # a bare ":"
        return x
    return select(x, axis, np.arange(x.shape[axis])[start:end:step])


@_rule("select")
def _select(call: AtenCall, x: Node, axis: int, position: int) -> Node:
    return reshape(select(x, axis, [position % x.shape[axis]]), call.shape)


@_rule("index_select")
def _index_select(call: AtenCall, x: Value, axis: int, index: Value) -> Node:
    if isinstance(x, Constant):
        raise UnsupportedModelError(refusal.EMBEDDING)
    positions = _positions(index).numpy()
    return reshape(select(x, axis, positions), call.shape)


@_rule("split", "split_with_sizes", "unsafe_split", "unsafe_split_with_sizes")
def _split(call: AtenCall, x: Node, _: Any, axis: int) -> list[Node]:
    return moves.split(x, axis, [part.shape[axis] for part in call.results])


@_rule("unbind")
def _unbind(call: AtenCall, x: Node, axis: int) -> list[Node]:
    return [reshape(part, call.shape) for part in moves.split(x, axis, [1] * x.shape[axis])]


@_rule("cat")
def _concatenate(call: AtenCall, values: Sequence[Value], axis: int) -> Node:
    return moves.concatenate(values, axis)


@_rule("stack")
def _stack(call: AtenCall, values: Sequence[Value], axis: int) -> Node:
    shape = list(call.shape)
    shape[axis] = 1
    return moves.concatenate([reshape(moves.broadcast(v, v.shape), shape) for v in values], axis)


@_rule("flip")
def _flip(call: AtenCall, x: Node, axes: Sequence[int]) -> Node:
    for axis in axes:
        x = select(x, axis, np.arange(x.shape[axis])[::-1])
    return x


@_rule("repeat")
def _repeat(call: AtenCall, x: Node, counts: Sequence[int]) -> Node:
    x = moves.with_rank(x, len(counts))
    for axis, count in enumerate(counts):
        x = select(x, axis, np.tile(np.arange(x.shape[axis]), count)) if count != 1 else x
    return x


@_rule("constant_pad_nd", *(f"{k}_pad{n}d" for k in ("reflection", "replication") for n in "123"))
def _pad(call: AtenCall, x: Node, widths: Sequence[int], value: float = 0) -> Node:
    mode = {"cons": "constant", "refl": "reflect", "repl": "edge"}[call.name[:4]]
    return arithmetic.pad(x, list(zip(widths[::2], widths[1::2], strict=True))[::-1], mode, value)


@_rule("pixel_shuffle", "pixel_unshuffle", "channel_shuffle", "roll", "im2col", "tril", "triu")
@_rule("index", "gather", "take", "diag_embed")
def _move(call: AtenCall, x: Value, *settings: Any) -> Value:
    def known(setting: Any) -> Any:
        if isinstance(setting, list | tuple):
            return [known(item) for item in setting]
        return _positions(setting) if isinstance(setting, Value) else setting

    if isinstance(x, Constant):
        raise UnsupportedModelError(refusal.EMBEDDING)
    arguments = known(settings[:2] if call.name == "gather" else settings)
    function = getattr(torch.ops.aten, call.name)
    return moves.moved(x, lambda positions: function(positions, *arguments))
