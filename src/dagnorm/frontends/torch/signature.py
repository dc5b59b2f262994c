"""How a model is called: its inputs from a user's example, and its outputs from its result."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, is_dataclass
from numbers import Integral
from typing import Any

import torch
from torch import Tensor, nn

from dagnorm.errors import DagnormError, UnsupportedModelError, first_line, suggestion
from dagnorm.network.position_classes import Shape

MAX_INPUT_SIZE = 2**28


@dataclass(frozen=True)
class Signature:
    """The shape of each input without the batch axis, and the output that was chosen."""

    shapes: tuple[Shape, ...]
    examples: tuple[Tensor | None, ...]  # empty tensors, for their dtype and device
    keywords: tuple[str, ...]
    output: int | str | None

    @classmethod
    def read(cls, example: Any, output: int | str | None) -> "Signature":
        """Read a shape, a batched tensor, or a tuple or dict of those."""
        keywords = tuple(example) if isinstance(example, Mapping) else ()
        if keywords:
            items = list(example.values())
        elif isinstance(example, list | tuple) and not all(
            isinstance(n, Integral) for n in example
        ):
            items = list(example)
        else:
            items = [example]
        shapes, examples = zip(*map(_read_input, items), strict=True)
        return cls(shapes, examples, keywords, output)

    def sample(self, model: nn.Module, seed: int) -> list[Tensor]:
        """Return one random row for each input, of the model's dtype and on its device."""
        own = [t for t in (*model.parameters(), *model.buffers()) if t.is_floating_point()]
        generator = torch.Generator().manual_seed(seed)
        rows = []
        for shape, example in zip(self.shapes, self.examples, strict=True):
            matching = [t for t in own if example is not None and t.dtype == example.dtype]
            like = next(iter(matching or own), torch.empty(0) if example is None else example)
            row = torch.randn(1, *shape, generator=generator, device="cpu")
            rows.append(row.to(like.device, like.dtype))
        return rows

    def call(self, model: nn.Module, inputs: Sequence[Tensor]) -> list[Tensor]:
        """Run the model, and return the tensors of the chosen output."""
        try:
            named = dict(zip(self.keywords, inputs, strict=False))
            result = model(**named) if named else model(*inputs)
        except DagnormError:
            raise
        except Exception as error:
            shapes = ", ".join(str(tuple(x.shape)) for x in inputs)
            raise DagnormError(
                f"The model fails on an input of shape {shapes} ({first_line(error)}). Give the "
                "shape of one row without the batch axis, or a batched tensor."
            ) from error
        found = dict(_named_tensors(result, ""))
        if not found:
            raise UnsupportedModelError(
                f"The model returns {type(result).__name__}. Make it return tensors, on their own "
                "or in a tuple, dict or dataclass."
            )
        return self._chosen(found)

    def _chosen(self, found: dict[str, Tensor]) -> list[Tensor]:
        if self.output is None:
            return list(found.values())
        key, tops = str(self.output), list(dict.fromkeys(name.split(".")[0] for name in found))
        if (
            key.removeprefix("-").isdecimal()
            and key not in tops
            and -len(tops) <= int(key) < len(tops)
        ):
            key = tops[int(key)]
        chosen = [tensor for name, tensor in found.items() if f"{name}.".startswith(f"{key}.")]
        if not chosen:
            raise DagnormError(
                f"The model has no output {self.output!r}.{suggestion(key, found)} "
                f"Choose from: {', '.join(name or '0' for name in found)}."
            )
        return chosen


def _read_input(item: Any) -> tuple[Shape, Tensor | None]:
    example = None
    if hasattr(item, "dtype") and getattr(item, "ndim", 0) > 0:
        example = torch.as_tensor(item[:0]).new_empty(0)
        if not example.is_floating_point():
            raise UnsupportedModelError(
                f"The example holds {example.dtype}, and a path norm is for real inputs. Pass a "
                "float tensor or a shape; with an embedding, measure the layers after it."
            )
        item = item.shape[1:]
    sizes = [item] if isinstance(item, Integral) else item
    if not isinstance(sizes, list | tuple) or not all(
        isinstance(n, Integral) and int(n) > 0 for n in sizes
    ):
        raise DagnormError(
            f"{item!r} is not an example input. Give a shape without the batch axis, such as "
            "(3, 224, 224), or a batched tensor; for several inputs, a tuple or dict of those."
        )
    shape = tuple(int(size) for size in sizes)
    if math.prod(shape) > MAX_INPUT_SIZE:
        raise DagnormError(
            f"An input of shape {shape} is past the limit of {MAX_INPUT_SIZE:,} entries. "
            "Use a smaller one."
        )
    return shape, example


def _named_tensors(result: Any, name: str) -> Iterator[tuple[str, Tensor]]:
    items: Any = ()
    if isinstance(result, Tensor):
        yield name, result
    elif isinstance(result, Mapping):
        items = result.items()
    elif is_dataclass(result):
        items = [(part.name, getattr(result, part.name)) for part in fields(result)]
    elif isinstance(result, list | tuple):
        items = zip(getattr(result, "_fields", range(len(result))), result, strict=True)
    for key, item in items:
        yield from _named_tensors(item, f"{name}.{key}" if name else str(key))
