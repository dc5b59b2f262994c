"""Opening a VNN-LIB file of either version, and naming the place of what is wrong in it."""

import math
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager

from xopen import xopen

from dagnorm._common.errors import DagnormError, first_line
from dagnorm.io.disk import PathLike, existing_file
from dagnorm.verification.properties import Property
from dagnorm.verification.vnnlib import version_1, version_2
from dagnorm.verification.vnnlib.formulas import FormulaError, to_properties

Shapes = list[tuple[int, ...]]

_MOST_CHARACTERS = 2**25
_VERSION_2 = re.compile(r"^[^;\n]*\(\s*(?:vnnlib-version|declare-network)", re.MULTILINE)


class PropertyFile:
    """A parsed file, which may be packed by gzip, bzip2, xz or zstd."""

    def __init__(self, path: PathLike) -> None:
        self.path = existing_file(path, "VNN-LIB file")
        try:
            with xopen(self.path, encoding="utf-8-sig", errors="replace", threads=0) as file:
                text = file.read(_MOST_CHARACTERS + 1)
        except (OSError, EOFError, zlib.error) as error:
            raise DagnormError(
                f"Cannot unpack {self.path} ({first_line(error)}). Fetch it again."
            ) from None
        if len(text) > _MOST_CHARACTERS:
            raise DagnormError(
                f"{self.path} holds more than {_MOST_CHARACTERS:,} characters, which is the limit "
                "for a property. Split it into several files."
            )
        parser = version_2 if "declare-network" in text and _VERSION_2.search(text) else version_1
        with self._naming_the_line():
            self._formula = parser.parse(text)

    @property
    def input_shape(self) -> tuple[int, ...]:
        """The shape of the one input tensor if it is declared, and otherwise the flat size."""
        variables, _, tensors = self._formula
        if tensors and len(tensors.inputs) == 1 and tensors.inputs[0]:
            return tensors.inputs[0]
        return (sum(variable.is_input for variable in variables.values()),)

    def properties(self, inputs: Shapes, outputs: Shapes) -> list[Property]:
        """Return a property for each of the file's boxes, for a network of these shapes."""
        with self._naming_the_line():
            if tensors := self._formula.tensors:
                _check_shapes("inputs", tensors.inputs, inputs, tensors.line)
                _check_shapes("outputs", tensors.outputs, outputs, tensors.line)
            sizes = (sum(map(math.prod, shapes)) for shapes in (inputs, outputs))
            return to_properties(self._formula, *sizes)

    @contextmanager
    def _naming_the_line(self) -> Iterator[None]:
        try:
            yield
        except FormulaError as error:
            raise DagnormError(f"{self.path}, line {error.line}: {error}") from None


def _check_shapes(what: str, declared: Shapes, actual: Shapes, line: int) -> None:
    """Refuse shapes that would number the entries otherwise. A single flat tensor suits any."""
    forms = [[[size for size in shape if size != 1] for shape in it] for it in (declared, actual)]
    if forms[0] != forms[1] and not any(len(it) == 1 and len(it[0]) <= 1 for it in forms):
        raise FormulaError(
            line,
            f"The {what} are declared with the shapes {declared}, but the network's have "
            f"{actual}, without a batch axis. Declare them in that order and shape.",
        )
