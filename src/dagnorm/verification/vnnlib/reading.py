"""Opening a VNN-LIB file of either version, and naming the place of what is wrong in it."""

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
            self._variables, self._assertions = parser.parse(text)

    @property
    def inputs(self) -> int:
        return sum(variable.is_input for variable in self._variables.values())

    def properties(self, inputs: int, outputs: int) -> list[Property]:
        """Return a property for each of the file's boxes, for a network of these sizes."""
        with self._naming_the_line():
            return to_properties(self._variables, self._assertions, inputs, outputs)

    @contextmanager
    def _naming_the_line(self) -> Iterator[None]:
        try:
            yield
        except FormulaError as error:
            raise DagnormError(f"{self.path}, line {error.line}: {error}") from None
