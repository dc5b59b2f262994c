"""The report of ``dagnorm norm``: the norms of a model, and where they come from."""

from dataclasses import dataclass
from functools import partial
from importlib import import_module
from typing import TYPE_CHECKING

from dagnorm._common.document import Document, Items, Picture, Table
from dagnorm._common.magnitude import Magnitude
from dagnorm.graph import Graph
from dagnorm.measure.lipschitz import lipschitz_bound
from dagnorm.measure.norms import (
    heaviest_paths,
    layer_masses,
    path_norm,
    summary,
    weighted_path_norm,
)
from dagnorm.measure.results import HeavyPath, LayerMass, Summary
from dagnorm.measure.subject import measurable
from dagnorm.network.rule import Rule
from dagnorm.report.loaded import LoadedModel

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_LISTED_LAYERS = 5
_MAX_DRAWN_NEURONS = 40
_VACUOUS_NORM = 1e6  # at this norm, Theorem 2 needs more than 1e14 rows


def check_norm_options(base: float, q: float) -> None:
    """Refuse a base or a q that `weighted_path_norm` would refuse."""
    Rule("norm", base, q)


def report_norms(
    model: LoadedModel, *, base: float, q: float, x_range: tuple[float, float] | None, paths: int
) -> "NormReport":
    """Measure all that the report shows, with the ``paths`` heaviest paths."""
    network = model.network
    bounded = measurable(network).bounded
    return NormReport(
        model,
        base,
        q,
        x_range or (-1, 1),
        heaviest=heaviest_paths(network, k=paths, base=base, x_range=x_range),
        weighted=weighted_path_norm(network, base=base, q=q, x_range=x_range),
        classical=path_norm(network, q=q, x_range=x_range),
        lipschitz=lipschitz_bound(network) if bounded else None,
        tight=lipschitz_bound(network, tight=True) if bounded and _has_torch() else None,
        summary=summary(network),
        layers=layer_masses(network, base=base, x_range=x_range),
    )


@dataclass(frozen=True)
class NormReport:
    model: LoadedModel
    base: float
    q: float
    x_range: tuple[float, float]
    heaviest: list[HeavyPath]
    weighted: Magnitude
    classical: Magnitude
    lipschitz: Magnitude | None
    tight: Magnitude | None
    summary: Summary
    layers: list[LayerMass]

    def to_json(self) -> dict[str, object]:
        return {
            "model": self.model.name,
            "weights": self.model.weights,
            "input_shapes": self._shapes(),
            "base": self.base,
            "q": self.q,
            "x_range": self.x_range,
            "weighted_path_norm": self.weighted,
            "path_norm": self.classical,
            "lipschitz_bound": self.lipschitz,
            "tight_lipschitz_bound": self.tight,
            "opened": [],
            **self.summary.to_json(),
            "layers": self.layers,
            "heaviest_paths": self.heaviest,
        }

    def document(self, *, all_layers: bool) -> Document:
        power = "" if self.q == 1 else f", q = {self.q:g}"
        norms = {
            f"weighted path norm (base {self.base:g}{power})": self.weighted,
            f"path norm (base 1{power})": self.classical,
            "Lipschitz bound (ℓ∞ to ℓ1)": self.lipschitz,
            "tight Lipschitz bound (ℓ∞ to ℓ1)": self.tight,
        }
        rows = [
            (name, value, f"{value.log10:.10g}" if value else "-")
            for name, value in norms.items()
            if value is not None
        ]
        inside = " of the opened network" if self.model.opened else ""
        return Document(
            f"Path norm{inside} of {self.model.name}",
            f"The weighted path norm{inside} is {self.weighted}, at base {self.base:g}{power}.",
            [
                Table("", rows, ("opened network" if inside else "", "value", "log10")),
                self.model.openings_table(),
                Table("Model", self._facts()),
                self._layer_table(all_layers),
                self._path_table(),
                Items("Conditions", self._conditions()),
            ],
            self._pictures(),
        )

    def _shapes(self) -> list[tuple[int, ...]]:
        if isinstance(self.model.network, Graph):
            return [(self.summary.inputs,)]
        return list(self.model.network.input_shapes)

    def _facts(self) -> list[tuple[str, str]]:
        summary, edges = self.summary, self.summary.edges
        maxima = (
            f" ({summary.depth:,} with the maxima)" if summary.depth != summary.relu_depth else ""
        )
        facts = [
            ("weights", self.model.weights),
            ("input", ", ".join(" × ".join(map(str, shape or (1,))) for shape in self._shapes())),
            ("outputs", f"{summary.outputs:,}"),
            ("ReLU depth", f"{summary.relu_depth:,}{maxima}"),
        ]
        if edges is None:
            counts = {"parameters": summary.parameters, "nonlinear neurons": summary.nonlinear}
        else:
            kinds = {"trainable": edges.param, "fixed": edges.fixed, "ReLU": edges.relu}
            counts = {f"{kind} edges": count for kind, count in kinds.items()}
        if summary.live is not None and summary.live < summary.nonlinear:
            counts["live neurons"] = summary.live
        return facts + [(name, f"{count:,}") for name, count in counts.items()]

    def _layer_table(self, all_layers: bool) -> Table:
        title, shown = "Mass by layer", self.layers
        if not all_layers and len(shown) > _LISTED_LAYERS:
            title = "Where the mass grows most (--layers lists all)"
            shown = sorted(shown, key=lambda layer: layer.growth or 0, reverse=True)[
                :_LISTED_LAYERS
            ]
        rows = [
            (it.name, it.op, f"{it.neurons:,}", f"{it.mass:.4g}", _format_growth(it.growth))
            for it in shown
        ]
        return Table(title, rows, ("layer", "op", "neurons", "mass", "growth"))

    def _path_table(self) -> Table:
        rows = [(i, f"{p.mass:.4g}", f"{p.share:.4g}") for i, p in enumerate(self.heaviest, 1)]
        routes = [" → ".join(path.neurons) for path in self.heaviest]
        return Table("Heaviest paths", rows, ("rank", "mass", "share of the norm"), routes)

    def _conditions(self) -> list[str]:
        low, high = self.x_range
        conditions = [f"The norms take inputs in [{low:g}, {high:g}].", *self.model.conditions]
        if self.q != 1:
            conditions.append(f"Only the two norms are for q = {self.q:g}; all else is for q = 1.")
        if self.model.opened:
            conditions.append(
                "Every figure is the opened network's, where what a cut reads is one more output, "
                "and what it gives an input of mass 1. Use it to prune and to penalise. It "
                "does not follow what the model computes, so it cannot rank checkpoints, and it "
                "bounds nothing about the model: there is no Lipschitz bound."
            )
        elif self.lipschitz is None:
            conditions.append(
                "There is no Lipschitz bound, as the model computes in half precision, whose "
                "rounding makes its outputs jump. Measure it in float32 to get one."
            )
        elif self.tight is None:
            conditions.append("The tight Lipschitz bound needs PyTorch: install the torch extra.")
        if not self.model.opened and self.q == 1 and self.classical > _VACUOUS_NORM:
            conditions.append(
                "A generalisation bound from a norm this large is vacuous. Use the norm to compare "
                "models and layers, or to prune, and certify on a hold-out set."
            )
        return conditions

    def _pictures(self) -> list[Picture]:
        network = self.model.network
        pictures = [
            Picture("The mass after each layer.", partial(_plot, "layer_masses", self.layers)),
            Picture("Which neurons feed which.", partial(_plot, "adjacency", network)),
        ]
        if isinstance(network, Graph) and len(network.nodes) <= _MAX_DRAWN_NEURONS:
            pictures.insert(0, Picture("The network's edges.", partial(_plot, "dag", network)))
        return pictures


def _plot(name: str, subject: object) -> "Figure":
    """Call a function of `plots`, so that Matplotlib is loaded only when a page is written."""
    from dagnorm.report import plots

    return getattr(plots, name)(subject)


def _has_torch() -> bool:
    try:
        import_module("torch")
    except ImportError:
        return False
    return True


def _format_growth(growth: Magnitude | None) -> str:
    return "-" if growth is None else f"× {growth:.4g}"
