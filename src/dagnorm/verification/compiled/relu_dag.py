"""What is left of a ReLU network on a box: the paper's DAG of the ReLUs whose sign is open.

On a box, a ReLU of known sign is a fixed edge or no edge. Once those are substituted away, each
open ReLU reads an affine function of the inputs and of the open ReLUs in earlier layers.

The *variables* of such a DAG are the constant 1, the inputs that vary, and then the open ReLUs.
"""

from functools import partial
from typing import NamedTuple

from dagnorm._common.arrays import Floats
from dagnorm._common.compiled import Kernel
from dagnorm.network.flat.maps import Indices

# The compiler may reorder sums and fuse products, as the allowance for rounding covers any order.
kernel = partial(Kernel, fastmath={"reassoc", "contract", "nsz"}, error_model="numpy")
# A function that only kernels call compiles faster without the code that lets Python call it.
subroutine = partial(kernel, no_cpython_wrapper=True, no_cfunc_wrapper=True)


class ReluDag(NamedTuple):
    """Open ReLUs in layers, and some affine functions of all the variables: the ``rows``.

    The errors bound how far the true values can be from those that the weights give, by our own
    rounding and, where that was asked for, by the model's.
    """

    inputs: int  # how many input variables there are, with the constant
    origins: Indices  # for a table model, the variable of each coordinate's knot 0: see inputs.py
    whole_from: Floats  # above this, a coordinate takes only whole values, as a category does
    starts: Indices  # the first ReLU of each layer, and last the number of ReLUs
    weights: Floats  # the matrices of all layers, end to end: see `layer_matrix`
    offsets: Indices  # where each layer's matrix starts among them
    errors: Floats
    rows: Floats
    row_errors: Floats


class Part(NamedTuple):
    """A part of the box, with the DAG that is left on it, and what was tuned for its parent."""

    dag: ReluDag
    low: Floats  # the ends of each coordinate, with the constant first
    high: Floats
    lower: Floats  # the bounds on what each ReLU reads
    upper: Floats
    sign: Floats  # 1 or −1 for a ReLU that was split, and otherwise 0
    alpha: Floats  # the slope of each ReLU's lower line
    beta: Floats  # the multiplier of each split's constraint
    mix: Floats  # the weight of each row


@subroutine
def layer_matrix(dag: ReluDag, layer: int) -> Floats:
    """Return a layer's weights, shaped (its ReLUs, the variables that come before it)."""
    start, stop = dag.starts[layer], dag.starts[layer + 1]
    weights = dag.weights[dag.offsets[layer] : dag.offsets[layer + 1]]
    return weights.reshape(stop - start, dag.inputs + start)


@subroutine
def own_rounding(dag: ReluDag) -> float:
    """Bound the error of our sums on a DAG, as a share of their terms' absolute sum."""
    return (dag.inputs + 2 * len(dag.errors) + len(dag.rows) + 16) * 2.0**-52


@subroutine
def is_needed(lower: float, upper: float, sign: float) -> bool:
    """Whether a ReLU is open, or was split and so holds a constraint."""
    return lower < 0 < upper or sign != 0


@subroutine
def copy_into(destination: Floats, source: Floats) -> None:
    """Fill the start of a vector. Assigning to a slice would take seconds to compile."""
    for k in range(len(source)):
        destination[k] = source[k]
