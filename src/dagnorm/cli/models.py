"""From the MODEL of a command line to a `Graph` or a `Network`."""

import os
import sys
from contextlib import redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

import dagnorm as dn
from dagnorm._common.errors import DagnormError, import_extra
from dagnorm.cli.model_options import read_shape
from dagnorm.graph import Graph
from dagnorm.io.disk import existing_file, expanded
from dagnorm.io.model_file import is_model_file
from dagnorm.report.loaded import ONNX_CONDITION, LoadedModel, describe_units

_FORMS = (
    "timm:NAME, torchvision:NAME, file.py:factory, package.module:factory, or the path of an "
    "edge list, an ONNX file, a .pt2 file or a model that dagnorm fit saved"
)
_LIBRARIES = "timm", "torchvision"
_CHECKPOINTS = ".pt", ".pth", ".bin", ".ckpt", ".safetensors", ".tar", ".pkl", ".json"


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

    def load(self) -> LoadedModel:
        if self.weights and self.random_weights:
            raise DagnormError("--weights and --random-weights contradict each other. Drop one.")
        home, colon, name = self.spec.partition(":")
        if home not in _LIBRARIES:
            home, colon, name = self.spec.rpartition(":")
        has_drive_letter = name.startswith(("/", "\\"))  # such as C:/models/net.onnx
        if not colon or has_drive_letter or os.path.exists(expanded(self.spec)):
            return self._read_file()
        if not home or not name:
            raise DagnormError(f"{self.spec!r} names no model. Give {_FORMS}.")
        with redirect_stdout(sys.stderr):  # what a model prints must not mix with the result
            return self._build(home, name)

    def _build(self, home: str, name: str) -> LoadedModel:
        import_extra("torch", extra="torch", feature="A PyTorch model")
        from dagnorm.frontends.torch.builders import build

        example = self._example()
        built = build(home, name, self.weights, pretrained=not self.random_weights)
        if isinstance(built.model, Graph | dn.Network):
            allowed = ("--weights",) if built.is_module else ()
            self._refuse_flags(f"a {type(built.model).__name__}", allowed)
            return LoadedModel(self.spec, built.model, built.weights)
        if example is None:
            example = built.example
        if example is None:
            raise DagnormError(
                f"{self.spec} does not say what input it takes. Pass --input-shape without the "
                "batch axis, such as --input-shape 3,224,224."
            )
        network = dn.capture(built.model, example, **self._capture_options())
        return LoadedModel(self.spec, network, built.weights, from_user_code=home not in _LIBRARIES)

    def _read_file(self) -> LoadedModel:
        path = expanded(self.spec)
        suffix = path.suffix.lower()
        if not suffix and not os.path.exists(path):
            raise DagnormError(f"{self.spec!r} is no file, and names no model. Give {_FORMS}.")
        if is_model_file(path):
            self._refuse_flags("a saved model")
            fitted = dn.load(path)
            network = dn.capture(fitted.network_)
            return LoadedModel(self.spec, network, self.spec, (describe_units(fitted),))
        if path.name.lower().endswith((".onnx", ".onnx.gz")):
            self._refuse_flags(
                "an ONNX file", allowed=("--input-shape", "--select-output", "--open")
            )
            network = dn.load_onnx(path, self._example(), **self._capture_options())
            return LoadedModel(self.spec, network, self.spec, (ONNX_CONDITION,))
        if suffix == ".pt2":
            self._refuse_flags("an exported program", allowed=("--select-output", "--open"))
            import_extra("torch", extra="torch", feature="An exported program")
            from dagnorm.frontends.torch.exported import load_exported

            program = load_exported(path)
            network = dn.capture(program, program.examples, **self._capture_options())
            return LoadedModel(self.spec, network, self.spec)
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
        return LoadedModel(self.spec, Graph.from_csv(path), self.spec)

    def _capture_options(self) -> dict[str, Any]:
        opens = self.opens or self.opens_unasked
        return {"output": self.output, "unsupported": "open" if opens else "refuse"}

    def _example(self) -> Any:
        shapes = tuple(map(_read_input, self.shapes or ()))
        if not shapes:
            return None
        return shapes[0] if len(shapes) == 1 else shapes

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


def _read_input(text: str) -> tuple[int, ...] | np.ndarray:
    """Read a shape, or make token ids of one that ends in ``:int``."""
    shape = read_shape(text.removesuffix(":int"))
    return np.broadcast_to(np.int64(1), (1, *shape)) if text.endswith(":int") else shape
