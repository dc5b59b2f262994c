"""Pruning or shrinking a captured model, and writing the result to a new file."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dagnorm._common.errors import DagnormError
from dagnorm.frontends.torch.weights import fold_masks, has_weights_from
from dagnorm.graph import Graph
from dagnorm.io.checkpoint import write_checkpoint
from dagnorm.io.disk import check_writable
from dagnorm.io.program import write_program
from dagnorm.network import Network
from dagnorm.pruning.masking import Pruning, prune
from dagnorm.pruning.shrinking import Shrinking

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Shrinkage:
    """What `shrink_to_file` removed."""

    parameters_before: int
    parameters_after: int
    narrowed: dict[str, tuple[Shape, Shape]]
    """The shapes before and after, for each weight that lost channels."""
    left_whole: dict[str, str]
    """The reason for each layer that could not be narrowed."""

    def to_json(self) -> dict[str, object]:
        narrowed = {
            name: {"before": before, "after": after}
            for name, (before, after) in self.narrowed.items()
        }
        return {
            "parameters": {"before": self.parameters_before, "after": self.parameters_after},
            "narrowed": narrowed,
            "left_whole": self.left_whole,
        }


def prune_to_file(network: Graph | Network, path: Path, **options: Any) -> Pruning:
    """Prune with the ``options`` of `prune`. Write an edge list, or a checkpoint without masks."""
    if isinstance(network, Graph):
        check_writable(path, "edge list")
        result = prune(network, **options)
        network.to_csv(path)
        return result
    check_writable(path, "checkpoint")
    names = [] if network.model is None else list(network.model.state_dict())
    result = prune(network, **options)
    assert network.model is not None  # prune refuses a network without a model
    write_checkpoint(path, fold_masks(network.model.state_dict(), names))
    return result


def shrink_to_file(
    network: Graph | Network, path: Path, amount: float, x_range: tuple[float, float] | None
) -> Shrinkage:
    """Write a narrower copy of a captured model as an exported program."""
    if not isinstance(network, Network) or network.model is None:
        raise DagnormError("--shrink needs a PyTorch model. Name it: file.py:factory or timm:NAME.")
    shrinking = Shrinking(network, x_range)
    small = shrinking.run(amount)
    write_program(small, shrinking.batch, path)
    before = {name: tuple(weight.shape) for name, weight in network.model.named_parameters()}
    narrowed = {
        name: (before[name], tuple(weight.shape))
        for name, weight in small.named_parameters()
        if weight.ndim > 1 and weight.shape != before[name]
    }
    return Shrinkage(
        parameters_before=sum(weight.numel() for weight in network.model.parameters()),
        parameters_after=sum(weight.numel() for weight in small.parameters()),
        narrowed=narrowed,
        left_whole=shrinking.left_whole,
    )


def check_is_not_source(network: Graph | Network, path: Path) -> None:
    """Refuse to replace the output of an earlier run if the user's code has loaded it since."""
    model = network.model if isinstance(network, Network) else None
    if model is not None and has_weights_from(model, path):
        raise DagnormError(
            f"That would overwrite {path}, which holds the weights that the model has now. Give a "
            "new file name to write to."
        )
