"""Building a PyTorch model from a name, such as ``timm:resnet18`` or ``net.py:build``."""

import importlib
import importlib.util
import inspect
import os
import random
import sys
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial, reduce
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from dagnorm._common.errors import DagnormError, first_line, import_extra, suggestion
from dagnorm.frontends.torch.weights import load_weights
from dagnorm.graph import Graph
from dagnorm.graph.module import GraphModule
from dagnorm.io.checkpoint import checkpoint_files
from dagnorm.io.disk import existing_file
from dagnorm.io.guard import check_outputs_are_marked
from dagnorm.network import Network

_RANDOM = "random, as initialised with seed 0"
_VIDEO_FRAMES = 16  # in the clips that torchvision's video models were trained on
_NO_DOWNLOAD = "Check the connection, pass a file with --weights, or use --random-weights."


Example = Tensor | Sequence[int] | None


@dataclass(frozen=True)
class Built:
    model: nn.Module | Graph | Network
    weights: str
    """Where the weights came from."""
    example: Example
    """The input that the model says it takes, if it says so."""
    is_module: bool = True
    """Whether it was built as a module, and so can load a checkpoint."""


def build(home: str, name: str, file: Path | None, *, pretrained: bool) -> Built:
    """Build ``timm:NAME``, ``torchvision:NAME``, ``file.py:factory`` or ``module:factory``.

    A published model gets the weights in ``file``, or else its ``pretrained`` ones, or else random
    ones. A factory's model gets those in ``file``, or else keeps its own.
    """
    if file:
        checkpoint_files(file)  # refuse a wrong path before the model is built
    for seed in random.seed, np.random.seed, torch.manual_seed:
        seed(0)
    if home == "timm":
        built = _build_timm(name, pretrained and not file)
    elif home == "torchvision":
        built = _build_torchvision(name, pretrained and not file)
    else:
        built = _call_factory(home, name)
    if isinstance(built.model, Graph | Network):
        return replace(built, is_module=False)
    if file:
        place = load_weights(built.model, file)
        built = replace(built, weights=f"{file}, under {place!r}" if place else str(file))
    if isinstance(built.model, GraphModule):
        return replace(built, model=built.model.to_graph())
    return built


def _build_timm(name: str, pretrained: bool) -> Built:
    timm = import_extra("timm", extra="vision", feature="A timm model")
    if ":" not in name:  # otherwise it names a repository or a folder
        family, tagged = name.partition(".")[0], timm.list_pretrained()
        if not timm.is_model(family) or ("." in name and name not in tagged):
            hint = suggestion(name, [*tagged, *timm.list_models()])
            raise DagnormError(f"timm has no model {name!r}.{hint} See timm.list_pretrained().")
    with _explaining_errors(f"timm could not load {name}", _NO_DOWNLOAD):
        model = timm.create_model(name, pretrained=pretrained)
    card = model.pretrained_cfg
    origin = card.get("hf_hub_id") or card.get("url") or name
    return Built(model, f"pretrained, {origin}" if pretrained else _RANDOM, _default_example(model))


def _build_torchvision(name: str, pretrained: bool) -> Built:
    models = import_extra("torchvision.models", extra="vision", feature="A torchvision model")
    family, _, tag = name.lower().partition(".")
    if family not in models.list_models():
        hint = suggestion(family, models.list_models())
        raise DagnormError(f"torchvision has no model {family!r}.{hint} See its list_models().")
    published = models.get_model_weights(family).__members__
    weights = published.get(tag.upper() or "DEFAULT")
    if weights is None:
        raise DagnormError(f"{family} has no weights {tag!r}. Choose from {', '.join(published)}.")
    builder = models.get_model_builder(family)
    settings = {"weights": weights if pretrained else None}
    if "weights_backbone" in inspect.signature(builder).parameters:  # a download of its own
        settings["weights_backbone"] = None
    if family in ("googlenet", "inception_v3") and not pretrained:  # they warn unless told
        settings["init_weights"] = True
    with _explaining_errors(f"torchvision could not load {name}", _NO_DOWNLOAD):
        model = builder(**settings)
    preset = weights.transforms()
    sides = getattr(preset, "crop_size", None) or getattr(preset, "resize_size", None)
    frames = (_VIDEO_FRAMES,) if "min_temporal_size" in weights.meta else ()
    shape = (3, *frames, sides[0], sides[-1]) if sides else None
    return Built(model, f"pretrained, {weights}" if pretrained else _RANDOM, shape)


def _call_factory(home: str, name: str) -> Built:
    check_outputs_are_marked()
    module = _import_user_code(home)
    try:
        factory: Any = reduce(getattr, name.removesuffix("()").split("."), module)
    except AttributeError:
        hint = suggestion(name, dir(module))
        raise DagnormError(
            f"{home} has no {name!r}.{hint} Name a function that returns the model."
        ) from None
    with _explaining_errors(
        f"Calling {name} failed", "It must take no arguments, and return the model."
    ):
        is_function = inspect.isroutine(factory) or isinstance(factory, type | partial)
        model = factory() if is_function else factory  # the name may be the model itself
    if not isinstance(model, nn.Module | Graph | Network):
        raise DagnormError(
            f"{home}:{name} gives {type(model).__name__}, not an nn.Module or a Graph."
        )
    weights = f"as {name} left them (any random ones drawn with seed 0)"
    return Built(model, weights, _default_example(model))


def _import_user_code(home: str) -> ModuleType:
    """Import a file as a script would run, beside its neighbours, or a module from here."""
    file = existing_file(home, "Python file").resolve() if home.endswith(".py") else None
    sys.path.insert(0, str(file.parent) if file else os.getcwd())
    with _explaining_errors(
        f"Importing {home} failed", "Check that Python can import it from here."
    ):
        if file is None:
            return importlib.import_module(home)
        spec: Any = importlib.util.spec_from_file_location(f"_dagnorm_{file.stem}", file)
        module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        return module


@contextmanager
def _explaining_errors(what: str, remedy: str) -> Iterator[None]:
    """Turn an error in other people's code into one of ours, with the line that raised it."""
    try:
        yield
    except DagnormError:
        raise
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        own = [f for f in frames if f.filename.startswith(sys.path[0]) and f.filename != __file__]
        place = f" at {os.path.basename(own[-1].filename)}, line {own[-1].lineno}" if own else ""
        raise DagnormError(f"{what}{place} ({first_line(error)}). {remedy}") from None


def _default_example(model: object) -> Example:
    """Return the input shape that a model states, or that its first layer settles."""
    card = getattr(model, "pretrained_cfg", None)
    if isinstance(card, dict) and "input_size" in card:
        return (getattr(model, "in_chans", card["input_size"][0]), *card["input_size"][1:])
    if isinstance(example := getattr(model, "example_input_array", None), Tensor):
        return example
    if isinstance(shape := getattr(model, "input_shape", None), tuple | list):
        return shape
    while isinstance(model, nn.Sequential) and len(model):
        model = model[0]
    return (model.in_features,) if isinstance(model, nn.Linear) else None
