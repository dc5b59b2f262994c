"""The records that the measurements return."""

from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any, Literal

from dagnorm._common.arrays import Floats
from dagnorm._common.magnitude import Magnitude
from dagnorm.graph import EdgeCounts

if TYPE_CHECKING:
    from dagnorm.network.dag import Opening

Per = Literal["input", "output"] | None
Ends = tuple[Floats, Floats]  # the low and the high end of a range


@dataclass(frozen=True)
class LayerMass:
    """One row of `layer_masses`."""

    name: str
    """The module's path, or for a graph the number of ReLUs that lead to these nodes."""
    op: str
    neurons: int
    mass: Magnitude
    """The summed mass of its neurons."""
    growth: Magnitude | None
    """That mass over the mass of what the layer reads, unless that is 0."""
    opened: bool = False
    """Whether these are masses of an opened network, which bound nothing about its model."""

    def to_json(self) -> dict[str, Any]:
        growth = None if self.growth is None else self.growth.to_json()
        return _drop_empty_opened({**vars(self), "mass": self.mass.to_json(), "growth": growth})


@dataclass(frozen=True)
class HeavyPath:
    """One path of `heaviest_paths`."""

    neurons: tuple[str, ...]
    """From an input or the constant to an output: node names, or ``module[index]``."""
    mass: Magnitude
    share: Magnitude
    """Its mass over the norm."""

    def to_json(self) -> dict[str, Any]:
        return {
            "neurons": list(self.neurons),
            "mass": self.mass.to_json(),
            "share": self.share.to_json(),
        }


@dataclass(frozen=True)
class Summary:
    """The counts that `summary` returns."""

    inputs: int
    """The scalars in one row of input, without the constant."""
    outputs: int
    uses_constant: bool
    """Whether a bias edge exists, even a zero one, or an activation has an offset."""
    relu_depth: int
    """The most activations on one path."""
    depth: int
    """The most gates on one path: its activations, and ⌈log2 k⌉ for each maximum of k values."""
    nonlinear: int
    """The neurons that are an activation or a maximum. For a graph, its ReLU edges."""
    parameters: int
    """The trainable numbers that the measured outputs depend on. Tied ones count once."""
    edges: EdgeCounts | None = None
    """A graph's edges by kind."""
    opened: tuple["Opening", ...] = ()
    """Where the model was opened. Depths, neurons and parameters are the opened network's."""
    live: int | None = None
    """The nonlinear neurons on a path of nonzero weights from an input to an output. It is None
    for a network of more than 2**27 values, where counting would take too much memory."""

    def to_json(self) -> dict[str, Any]:
        return _drop_empty_opened(asdict(self))


def _drop_empty_opened(fields: dict[str, Any]) -> dict[str, Any]:
    """Leave the field ``opened`` out for a network that was measured whole."""
    return {name: value for name, value in fields.items() if name != "opened" or value}
