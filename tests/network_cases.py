"""Random small models, and their norms by a route that shares nothing with the tracer or sweep."""

import copy
import math
import random

import torch
from torch import nn
from torch.nn import functional as F


class Forward(nn.Module):
    """``function(self, *inputs)`` as a module. Tensors among ``parts`` become parameters."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, nn.Parameter(part) if isinstance(part, torch.Tensor) else part)

    def forward(self, *inputs):
        return self.function(self, *inputs)


def lifted(function):
    return Forward(lambda _, *inputs: function(*inputs))


def linear(*rows, bias=None):
    weight = torch.tensor(rows, dtype=torch.float64)
    layer = nn.Linear(*weight.shape[::-1], bias=bias is not None, dtype=torch.float64)
    layer.weight.data = weight
    if bias is not None:
        layer.bias.data = torch.tensor(bias, dtype=torch.float64)
    return layer


def scrambled(model, seed=0):
    """Give every parameter and running statistic a random value, of either sign where it may."""
    generator = torch.Generator().manual_seed(seed)
    for name, tensor in model.state_dict().items():
        if tensor.is_floating_point():
            values = torch.randn(tensor.shape, generator=generator)
            tensor.copy_(values.abs() + 0.1 if "running_var" in name else values)
    return model


class Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


class Dense(nn.Sequential):
    def forward(self, x):
        return torch.cat([x, super().forward(x)], 1)


def random_model(seed, *, maxima=True, largest=6, blocks=4):
    """Return a float64 ReLU network of random windows in 1 to 3 dimensions, and its input shape."""
    pick = random.Random(seed)
    rank = pick.choice([1, 2, 2, 3])

    def of_rank(name):
        return getattr(nn, f"{name}{rank}d")

    def each(*options):
        return tuple(pick.choice(options) for _ in range(rank))

    def convolution(channels, name="Conv", **more):
        groups = pick.choice([1, channels])
        kernel, outputs = each(1, 2, 3, 5), groups * pick.randint(1, 3)
        settings = each(1, 1, 2, 3), each(0, 1, 2)
        more |= {"dilation": each(1, 1, 2), "groups": groups, "bias": pick.random() < 0.7}
        return of_rank(name)(channels, outputs, kernel, *settings, **more)

    def same(channels):
        return of_rank("Conv")(channels, channels, 3, padding=1), nn.ReLU()

    def pool(name, **more):
        ceil = pick.random() < 0.5
        return of_rank(name)(each(2, 3), each(1, 2), each(0, 1), ceil_mode=ceil, **more)

    makers = [
        convolution,
        lambda c: nn.Sequential(convolution(c), of_rank("BatchNorm")(c), nn.ReLU(inplace=True)),
        lambda c: convolution(c, padding_mode=pick.choice(["reflect", "replicate", "circular"])),
        lambda c: nn.Sequential(convolution(c, "ConvTranspose"), nn.ReLU()),
        lambda c: Residual(*same(c), of_rank("BatchNorm")(c)),
        lambda c: Dense(*same(c)),
        lambda c: pool("AvgPool", count_include_pad=pick.random() < 0.5),
        lambda c: of_rank("AdaptiveAvgPool")(each(2, 3, 5)),
        lambda c: nn.Sequential(nn.Dropout(), nn.ReLU()),
        *[lambda c: pool("MaxPool")] * maxima,
    ]
    shape = (pick.randint(1, 3), *(pick.randint(2, largest) for _ in range(rank)))
    if rank == 3:
        shape = (*shape[:2], *(min(size, 5) for size in shape[2:]))
    layers, x = [], torch.zeros(1, *shape)
    while len(layers) < blocks:
        layer = pick.choice(makers)(x.shape[1]).eval()
        try:
            y = layer(x.clone())
        except RuntimeError:  # the window does not fit
            continue
        if 0 < y.numel() <= 8 * math.prod(shape):
            layers, x = [*layers, layer], y.detach()
    if pick.random() < 0.7:
        layers += [nn.Flatten(), nn.Linear(x.numel(), pick.randint(1, 3))]
    return scrambled(nn.Sequential(*layers), seed).double().eval(), shape


def symbol_of(model, base=3, q=1):
    """Return the linear model whose output on ones is the mass of each output, by module surgery.

    Average pooling is left as it is, so it is right for q = 1 only.
    """
    if isinstance(model, nn.ReLU):
        return lifted(lambda x: base**q * x)
    if isinstance(model, nn.modules.batchnorm._BatchNorm):
        scale = model.weight / (model.running_var + model.eps).sqrt()
        scale, shift = (t.abs() ** q for t in (scale, model.bias - model.running_mean * scale))
        return lifted(lambda x: (x.movedim(1, -1) * scale + shift).movedim(-1, 1))
    if isinstance(model, nn.modules.pooling._MaxPoolNd):
        return lifted(lambda x: _window_sums(model, x, base**q))
    twin = copy.copy(model)
    twin._parameters = {k: p if p is None else p.abs() ** q for k, p in model._parameters.items()}
    twin._modules = {name: symbol_of(child, base, q) for name, child in model._modules.items()}
    return twin


def _window_sums(pool, x, base):
    rank = x.ndim - 2

    def spread(setting, fill):
        return (fill,) * (3 - rank) + ((setting,) * rank if isinstance(setting, int) else setting)

    kernel, margins = spread(pool.kernel_size, 1), spread(pool.padding, 0)
    cube = x.reshape(*x.shape[:2], *[1] * (3 - rank), *x.shape[2:])
    cube = F.pad(cube, [n for m in reversed(margins) for n in (m, m + 3)])
    sums = F.avg_pool3d(cube, kernel, spread(pool.stride, 1), divisor_override=1)
    sums = sums[(slice(None), slice(None), *[0] * (3 - rank), *map(slice, pool(x).shape[2:]))]
    return sums * base ** math.ceil(math.log2(math.prod(kernel)))


def masses_of(model, shape, base=3, q=1):
    """Return each output's mass, differentiably in a float64 model's parameters."""
    return symbol_of(model, base, q)(torch.ones(1, *shape, dtype=torch.float64))[0]


def norm_of(model, shape, base=3, q=1):
    double = copy.deepcopy(model).double().eval()
    return masses_of(double, shape, base, q).sum().item() ** (1 / q)
