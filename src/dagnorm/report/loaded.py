"""A model that a command has loaded, with what a report says about its source."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from dagnorm._common.document import Table
from dagnorm.graph import Graph

if TYPE_CHECKING:
    from dagnorm.network import Network
    from dagnorm.network.dag import Opening
    from dagnorm.report.estimator import FittedEstimator

ONNX_CONDITION = "Exporters fold batch norm into the layer before, which can lower the norm."
_LISTED_MODULES = 3


@dataclass(frozen=True)
class LoadedModel:
    name: str
    network: Graph | Network
    weights: str
    """Where the weights came from."""
    conditions: tuple[str, ...] = ()
    """What a reader must know to understand its norm."""
    from_user_code: bool = False

    @property
    def opened(self) -> tuple[Opening, ...]:
        return () if isinstance(self.network, Graph) else self.network.opened

    def openings_table(self) -> Table:
        """Say where the model was opened, with one row for each kind of place."""
        kinds: dict[str, list[Opening]] = {}
        for place in self.opened:
            kinds.setdefault(place.kind, []).append(place)
        rows, details = [], []
        for kind, places in kinds.items():
            ops = dict.fromkeys(place.op for place in places)
            rows.append((kind, f"{len(places):,}", ", ".join(ops)))
            paths = list(dict.fromkeys(place.path or "the model's own forward" for place in places))
            detail = f"in {', '.join(paths[:_LISTED_MODULES])}"
            if len(paths) > _LISTED_MODULES:
                detail += f" and {len(paths) - _LISTED_MODULES:,} more"
            details.append(detail)
        return Table("Where the model was opened", rows, ("kind", "places", "op"), details)


def describe_units(estimator: FittedEstimator) -> str:
    """Say what the inputs and outputs of a fitted estimator's ``network_`` are."""
    if hasattr(estimator, "classes_"):
        outputs = "the outputs are logits"
    elif estimator.get_params()["loss"] in ("poisson", "gamma", "tweedie"):
        outputs = "the output is the logarithm of the prediction"
    else:
        outputs = "the output is on the scale of training"
    return f"Inputs are the encoded features, in [−1, 1] on the training rows; {outputs}."
