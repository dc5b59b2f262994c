"""The ops that a network's nodes can have, a file for each family. Read ``base.py`` first."""

from dagnorm.network.ops.affine import Affine
from dagnorm.network.ops.base import Edges, Input, Node, Op, Origin
from dagnorm.network.ops.linear import Convolution, Linear
from dagnorm.network.ops.nonlinear import Activation, Maximum
from dagnorm.network.ops.refused import Refused, Softmax
from dagnorm.network.ops.shape import Concatenate, InfiniteFill, Permute, Reshape
from dagnorm.network.ops.stencil import Stencil

__all__ = [
    "Activation",
    "Affine",
    "Concatenate",
    "Convolution",
    "Edges",
    "InfiniteFill",
    "Input",
    "Linear",
    "Maximum",
    "Node",
    "Op",
    "Origin",
    "Permute",
    "Refused",
    "Reshape",
    "Softmax",
    "Stencil",
]
