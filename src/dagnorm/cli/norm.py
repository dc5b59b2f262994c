"""``dagnorm norm``: the norms of a model, and where they come from."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass
from importlib import import_module
from typing import TYPE_CHECKING, Annotated, Any

import typer

import dagnorm as dn
from dagnorm._common.document import Document, Items, Picture, Table
from dagnorm._common.magnitude import Magnitude
from dagnorm.cli.model_options import (
    OpenFlag,
    OutputOption,
    RandomFlag,
    RangeOption,
    ShapeOption,
    WeightsOption,
    check_range,
)
from dagnorm.cli.output import JsonFlag, ReportOption, deliver

if TYPE_CHECKING:
    from dagnorm.cli.models import Loaded
    from dagnorm.measure.results import HeavyPath, LayerMass, Summary

_STEEPEST = 5
_DRAWN_NEURONS = 40
_VACUOUS = 1e6  # at this norm, Theorem 2 needs more than 1e14 rows


def norm(
    model: Annotated[
        str,
        typer.Argument(
            metavar="MODEL",
            help="timm:NAME, torchvision:NAME, file.py:factory, package.module:factory, an edge "
            "list, an ONNX or .pt2 file, or a model that fit saved.",
        ),
    ],
    input_shape: ShapeOption = None,
    weights: WeightsOption = None,
    random_weights: RandomFlag = False,
    select_output: OutputOption = None,
    opens: OpenFlag = False,
    base: Annotated[float, typer.Option(help="The factor for each ReLU on a path.")] = 3,
    q: Annotated[float, typer.Option("--q", "-q", help="Take the ℓq norm over paths.")] = 1,
    x_range: RangeOption = None,
    layers: Annotated[bool, typer.Option("--layers", help="List every layer's mass.")] = False,
    paths: Annotated[int, typer.Option(metavar="K", help="List the K heaviest paths.")] = 0,
    as_json: JsonFlag = False,
    report: ReportOption = None,
) -> None:
    """Measure a model's path norms and Lipschitz bound."""
    from dagnorm.cli.models import Request
    from dagnorm.measure.subject import measurable
    from dagnorm.network.rule import Rule

    check_range(x_range, input_shape)
    Rule("norm", base, q)  # refuse a bad base or q before anything is downloaded
    loaded = Request(model, input_shape, weights, random_weights, select_output, opens).load()
    network = loaded.network
    bounded = measurable(network).bounded
    result = _Result(
        model,
        loaded,
        base,
        q,
        x_range or (-1, 1),
        heaviest=dn.heaviest_paths(network, k=paths, base=base, x_range=x_range),
        weighted=dn.weighted_path_norm(network, base=base, q=q, x_range=x_range),
        classical=dn.path_norm(network, q=q, x_range=x_range),
        lipschitz=dn.lipschitz_bound(network) if bounded else None,
        tight=dn.lipschitz_bound(network, tight=True) if bounded and _has_torch() else None,
        summary=dn.summary(network),
        layers=dn.layer_masses(network, base=base, x_range=x_range),
    )
    deliver(result.document(all_layers=layers), result, as_json=as_json, report=report)


@dataclass(frozen=True)
class _Result:
    name: str
    loaded: Loaded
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

    def to_json(self) -> dict[str, Any]:
        return {
            "model": self.name,
            "weights": self.loaded.weights,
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
        norms: list[tuple[str, object, Magnitude]] = [
            (f"weighted path norm (base {self.base:g}{power})", self.weighted, self.weighted),
            (f"path norm (base 1{power})", self.classical, self.classical),
        ]
        bounds = {"Lipschitz bound": self.lipschitz, "tight Lipschitz bound": self.tight}
        norms += [(f"{k} (ℓ∞ to ℓ1)", m, m) for k, m in bounds.items() if m is not None]
        inside = " of the opened network" * bool(self.loaded.opened)
        rows = [(name, text, f"{m.log10:.10g}" if m else "-") for name, text, m in norms]
        return Document(
            f"Path norm{inside} of {self.name}",
            f"The weighted path norm{inside} is {self.weighted}, at base {self.base:g}{power}.",
            [
                Table("", rows, ("opened network" * bool(inside), "value", "log10")),
                self.loaded.openings(),
                Table("Model", self._facts()),
                self._layer_table(all_layers),
                self._path_table(),
                Items("Conditions", self._conditions()),
            ],
            self._pictures(),
        )

    def _shapes(self) -> list[tuple[int, ...]]:
        return list(getattr(self.loaded.network, "input_shapes", [(self.summary.inputs,)]))

    def _facts(self) -> list[tuple[str, str]]:
        summary, edges = self.summary, self.summary.edges
        maxima = f" ({summary.depth:,} with the maxima)" * (summary.depth != summary.relu_depth)
        facts = [
            ("weights", self.loaded.weights),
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
        if not all_layers and len(shown) > _STEEPEST:
            title = "Where the mass grows most (--layers lists all)"
            shown = sorted(shown, key=lambda layer: layer.growth or 0, reverse=True)[:_STEEPEST]
        rows = [
            (it.name, it.op, f"{it.neurons:,}", f"{it.mass:.4g}", _times(it.growth)) for it in shown
        ]
        return Table(title, rows, ("layer", "op", "neurons", "mass", "growth"))

    def _path_table(self) -> Table:
        rows = [(i, f"{p.mass:.4g}", f"{p.share:.4g}") for i, p in enumerate(self.heaviest, 1)]
        routes = [" → ".join(path.neurons) for path in self.heaviest]
        return Table("Heaviest paths", rows, ("rank", "mass", "share of the norm"), routes)

    def _conditions(self) -> list[str]:
        low, high = self.x_range
        conditions = [f"The norms take inputs in [{low:g}, {high:g}].", *self.loaded.conditions]
        if self.q != 1:
            conditions.append(f"Only the two norms are for q = {self.q:g}; all else is for q = 1.")
        if self.loaded.opened:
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
        if not self.loaded.opened and self.q == 1 and self.classical > _VACUOUS:
            conditions.append(
                "A generalisation bound from a norm this large is vacuous. Use the norm to compare "
                "models and layers, or to prune, and certify on a hold-out set."
            )
        return conditions

    def _pictures(self) -> list[Picture]:
        network, summary = self.loaded.network, self.summary
        pictures = [
            Picture("The mass after each layer.", lambda: dn.plots.layer_masses(self.layers)),
            Picture("Which neurons feed which.", lambda: dn.plots.adjacency(network)),
        ]
        if summary.edges is not None and len(network.nodes) <= _DRAWN_NEURONS:  # type: ignore[union-attr]
            pictures.insert(0, Picture("The network's edges.", lambda: dn.plots.dag(network)))
        return pictures


def _has_torch() -> bool:
    with suppress(ImportError):
        return bool(import_module("torch"))
    return False


def _times(growth: Magnitude | None) -> str:
    return "-" if growth is None else f"× {growth:.4g}"
