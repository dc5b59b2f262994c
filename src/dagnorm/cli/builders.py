"""Building a PyTorch model from its name on the command line."""

import importlib
import importlib.util
import inspect
import os
import random
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import reduce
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
from dagnorm.io.guard import running_user_code
from dagnorm.network import Network

RANDOM = "random, as initialised with seed 0"
_NO_DOWNLOAD = "Check the connection, pass a file with --weights, or use --random-weights."


@dataclass(frozen=True)
class Built:
    model: Any
    weights: str
    """Where the weights came from."""
    example: Any
    """The model's own input shape, or None."""
    is_module: bool = True


def build(home: str, name: str, file: Path | None, *, pretrained: bool) -> Built:
    """Build ``timm:NAME``, ``torchvision:NAME``, ``file.py:factory`` or ``module:factory``.

    It gets the weights in ``file``, or else its ``pretrained`` ones, or else random ones.
    """
    if file:
        checkpoint_files(file)
    for seed in random.seed, np.random.seed, torch.manual_seed:
        seed(0)
    library = {"timm": _timm, "torchvision": _torchvision}.get(home)
    built = library(name, pretrained and not file) if library else _factory(home, name)
    if isinstance(built.model, Graph | Network):
        return replace(built, is_module=False)
    if not isinstance(built.model, nn.Module):
        raise DagnormError(
            f"{home}:{name} gives {type(built.model).__name__}, not an nn.Module or a Graph."
        )
    if file:
        place = load_weights(built.model, file)
        built = replace(built, weights=f"{file}, under {place!r}" if place else str(file))
    is_graph = isinstance(built.model, GraphModule)
    return replace(built, model=built.model.to_graph()) if is_graph else built


def _timm(name: str, pretrained: bool) -> Built:
    timm = import_extra("timm", extra="vision", feature="A timm model")
    if ":" not in name:  # otherwise it names a repository or a folder
        family, tagged = name.partition(".")[0], timm.list_pretrained()
        if not timm.is_model(family) or ("." in name and name not in tagged):
            hint = suggestion(name, [*tagged, *timm.list_models()])
            raise DagnormError(f"timm has no model {name!r}.{hint} See timm.list_pretrained().")
    with _failing(f"timm could not load {name}", _NO_DOWNLOAD):
        model = timm.create_model(name, pretrained=pretrained)
    card = model.pretrained_cfg
    origin = card.get("hf_hub_id") or card.get("url") or name
    return Built(model, f"pretrained, {origin}" if pretrained else RANDOM, _own_example(model))


def _torchvision(name: str, pretrained: bool) -> Built:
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
    with _failing(f"torchvision could not load {name}", _NO_DOWNLOAD):
        model = builder(**settings)
    preset = weights.transforms()
    sides = getattr(preset, "crop_size", None) or getattr(preset, "resize_size", None)
    frames = (16,) if "min_temporal_size" in weights.meta else ()  # the clips it was trained on
    shape = (3, *frames, sides[0], sides[-1]) if sides else None
    return Built(model, f"pretrained, {weights}" if pretrained else RANDOM, shape)


@running_user_code()
def _factory(home: str, name: str) -> Built:
    module = _imported(home)
    try:
        factory: Any = reduce(getattr, name.removesuffix("()").split("."), module)
    except AttributeError:
        hint = suggestion(name, dir(module))
        raise DagnormError(
            f"{home} has no {name!r}.{hint} Name a function that returns the model."
        ) from None
    with _failing(f"Calling {name} failed", "It must take no arguments, and return the model."):
        is_function = inspect.isroutine(factory) or inspect.isclass(factory)
        model = factory() if is_function or hasattr(factory, "func") else factory
    weights = f"as {name} left them (any random ones drawn with seed 0)"
    return Built(model, weights, _own_example(model))


def _imported(home: str) -> ModuleType:
    """Import a file as a script would run, beside its neighbours, or a module from here."""
    file = existing_file(home, "Python file").resolve() if home.endswith(".py") else None
    sys.path.insert(0, str(file.parent) if file else os.getcwd())
    with _failing(f"Importing {home} failed", "Check that Python can import it from here."):
        if file is None:
            return importlib.import_module(home)
        spec: Any = importlib.util.spec_from_file_location(f"_dagnorm_{file.stem}", file)
        module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        return module


@contextmanager
def _failing(what: str, remedy: str) -> Iterator[None]:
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


def _own_example(model: Any) -> Any:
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
