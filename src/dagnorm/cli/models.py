"""From the MODEL of a command line to a `Graph` or a `Network`."""

import os
import sys
from contextlib import redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

import dagnorm as dn
from dagnorm._common.document import Table
from dagnorm._common.errors import DagnormError, import_extra
from dagnorm.cli.model_options import read_shape
from dagnorm.graph import Graph
from dagnorm.io.disk import existing_file, expanded
from dagnorm.io.model_file import is_model_file

if TYPE_CHECKING:
    from dagnorm.network.dag import Opening

_FORMS = (
    "timm:NAME, torchvision:NAME, file.py:factory, package.module:factory, or the path of an "
    "edge list, an ONNX file, a .pt2 file or a model that dagnorm fit saved"
)
_PLACES = 3
_CHECKPOINTS = ".pt", ".pth", ".bin", ".ckpt", ".safetensors", ".tar", ".pkl", ".json"


@dataclass(frozen=True)
class Loaded:
    network: "Graph | dn.Network"
    weights: str
    """Where the weights came from."""
    conditions: tuple[str, ...] = ()

    @property
    def opened(self) -> tuple["Opening", ...]:
        return getattr(self.network, "opened", ())

    def openings(self) -> Table:
        """Say where the model was opened, with one row for each kind of place."""
        kinds: dict[str, list[Opening]] = {}
        for place in self.opened:
            kinds.setdefault(place.kind, []).append(place)
        rows, details = [], []
        for kind, places in kinds.items():
            rows.append((kind, f"{len(places):,}", ", ".join(dict.fromkeys(p.op for p in places))))
            paths = list(dict.fromkeys(p.path or "the model's own forward" for p in places))
            more = f" and {len(paths) - _PLACES:,} more" * (len(paths) > _PLACES)
            details.append(f"in {', '.join(paths[:_PLACES])}{more}")
        return Table("Where the model was opened", rows, ("kind", "places", "op"), details)


@dataclass(frozen=True)
class Request:
    """A MODEL argument, with the flags that go with it."""

    spec: str
    shapes: list[str] | None
    weights: Path | None
    random_weights: bool
    output: str | None
    opens: bool
    opens_unasked: bool = False
    """Whether the command opens a model even without ``--open``."""

    def load(self) -> Loaded:
        if self.weights and self.random_weights:
            raise DagnormError("--weights and --random-weights contradict each other. Drop one.")
        home, colon, name = self.spec.partition(":")
        if home not in ("timm", "torchvision"):
            home, colon, name = self.spec.rpartition(":")
        if os.path.exists(expanded(self.spec)) or not colon or {"/", "\\"} & set(name[:1]):
            return self._file()
        if not home or not name:
            raise DagnormError(f"{self.spec!r} names no model. Give {_FORMS}.")
        with redirect_stdout(sys.stderr):  # what a model prints must not mix with the result
            return self._built(home, name)

    def _built(self, home: str, name: str) -> Loaded:
        import_extra("torch", extra="torch", feature="A PyTorch model")
        from dagnorm.cli.builders import build

        example = self._example()
        built = build(home, name, self.weights, pretrained=not self.random_weights)
        if isinstance(built.model, Graph | dn.Network):
            allowed = ("--weights", "--random-weights") if built.is_module else ()
            self._refuse_flags(f"a {type(built.model).__name__}", allowed)
            return Loaded(built.model, built.weights)
        if (example := built.example if example is None else example) is None:
            raise DagnormError(
                f"{self.spec} does not say what input it takes. Pass --input-shape without the "
                "batch axis, such as --input-shape 3,224,224."
            )
        return Loaded(dn.capture(built.model, example, **self._options()), built.weights)

    def _file(self) -> Loaded:
        path = expanded(self.spec)
        suffix = path.suffix.lower()
        if not suffix and not os.path.exists(path):
            raise DagnormError(f"{self.spec!r} is no file, and names no model. Give {_FORMS}.")
        if is_model_file(path):
            self._refuse_flags("a saved model")
            fitted = dn.load(path)
            ends = "s are logits"
            if not hasattr(fitted, "classes_"):
                logged = fitted._model.task.offset is None
                scale = "the logarithm of the prediction" if logged else "on the scale of training"
                ends = f" is {scale}"
            units = f"Inputs are the encoded features in [−1, 1]; the output{ends}."
            return Loaded(dn.capture(fitted.network_), self.spec, (units,))
        if suffix == ".onnx":
            self._refuse_flags(
                "an ONNX file", allowed=("--input-shape", "--select-output", "--open")
            )
            network = dn.load_onnx(path, self._example(), **self._options())
            folded = "Exporters fold batch norm into the layer before, which can lower the norm."
            return Loaded(network, self.spec, (folded,))
        if suffix == ".pt2":
            self._refuse_flags("an exported program", allowed=("--select-output", "--open"))
            import_extra("torch", extra="torch", feature="An exported program")
            from dagnorm.frontends.torch.exported import load_exported

            program = load_exported(path)
            network = dn.capture(program, program.examples, **self._options())
            return Loaded(network, self.spec)
        if suffix == ".py":
            raise DagnormError(f"Name the function that builds the model: {self.spec}:factory.")
        if suffix in _CHECKPOINTS:
            existing_file(path, "model file")
            raise DagnormError(
                f"{self.spec} is not a model that dagnorm fit saved, or its start is damaged. For "
                f"a checkpoint, name the architecture too: file.py:factory --weights {self.spec}. "
                'The file must come from torch.save(model.state_dict(), "weights.pt").'
            )
        self._refuse_flags("an edge list")
        return Loaded(Graph.from_csv(path), self.spec)

    def _options(self) -> dict[str, Any]:
        opens = self.opens or self.opens_unasked
        return {"output": self.output, "unsupported": "open" if opens else "refuse"}

    def _example(self) -> Any:
        shapes = tuple(map(_input, self.shapes or ()))
        return shapes[0] if len(shapes) == 1 else shapes or None

    def _refuse_flags(self, kind: str, allowed: tuple[str, ...] = ()) -> None:
        given = {
            "--input-shape": self.shapes,
            "--weights": self.weights,
            "--random-weights": self.random_weights,
            "--select-output": self.output,
            "--open": self.opens,
        }
        for flag, value in given.items():
            if value and flag not in allowed:
                raise DagnormError(f"{flag} does not apply to {kind}. Leave it out.")


def _input(text: str) -> Any:
    """Read a shape, or make token ids of one that ends in ``:int``."""
    shape = read_shape(text.removesuffix(":int"))
    return np.broadcast_to(np.int64(1), (1, *shape)) if text.endswith(":int") else shape
