"""The files of the verification competition, VNN-COMP: its list of instances, and its results."""

import csv
import math
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from dagnorm._common.document import Document, Items, format_count
from dagnorm._common.errors import DagnormError
from dagnorm.io.disk import PathLike, existing_file
from dagnorm.verification.verdicts import Verification
from dagnorm.verification.verifying import verify

_MOST_BYTES = 2**24
_MOST_NOTES = 20


class Instance(NamedTuple):
    """One line of a list, with its paths as they were written."""

    network: str
    prop: str
    seconds: float
    line: int


class Outcome(NamedTuple):
    instance: Instance
    found: Verification | None
    error: str = ""

    def as_row(self) -> dict[str, str | float | None]:
        return {
            "network": self.instance.network,
            "property": self.instance.prop,
            "result": result_word(self.found),
            "seconds": self.found.seconds if self.found else None,
        }

    def to_json(self) -> dict[str, object]:
        details = self.found.to_json() if self.found else {"error": self.error}
        return {**self.as_row(), **details}


def read_instances(path: PathLike) -> list[Instance]:
    """Read lines of a network, a property and a time limit. There is no header."""
    file = existing_file(path, "list of instances", max_bytes=_MOST_BYTES)
    reader = csv.reader(file.read_text("utf-8-sig", errors="replace").splitlines())
    instances = []
    try:
        for row in reader:
            if not "".join(row).strip():
                continue
            network, prop, seconds = (cell.strip() for cell in row)
            if not 0 < float(seconds) < math.inf:
                raise ValueError
            instances.append(Instance(network, prop, float(seconds), reader.line_num))
    except (ValueError, csv.Error):
        raise DagnormError(
            f"{file}, line {reader.line_num}: expected a network, a property and a number of "
            "seconds, with commas between and no header."
        ) from None
    if not instances:
        raise DagnormError(f"{file} lists no instance. Add lines such as net.onnx,prop.vnnlib,60.")
    return instances


def locate(folder: Path, name: str) -> Path:
    """Find a listed file. The competition's lists leave out the .gz of a packed one."""
    path, packed = folder / name, folder / f"{name}.gz"
    return packed if packed.is_file() and not path.is_file() else path


def run_instances(
    instances: list[Instance], folder: Path, most_seconds: float, rounding: bool
) -> Iterator[Outcome]:
    """Verify all instances, one network at a time. A bad file fails only the lines that name it."""
    from dagnorm.frontends import load_onnx

    by_network: dict[str, list[Instance]] = {}
    for instance in instances:
        by_network.setdefault(instance.network, []).append(instance)
    for name, own in by_network.items():
        try:
            network = load_onnx(locate(folder, name))
        except DagnormError as error:
            yield from (Outcome(instance, None, str(error)) for instance in own)
            continue
        for instance in own:
            seconds = min(instance.seconds, most_seconds)
            try:
                yield Outcome(
                    instance, verify(network, locate(folder, instance.prop), seconds, rounding)
                )
            except DagnormError as error:
                yield Outcome(instance, None, str(error))


def summarise(outcomes: list[Outcome], rounding: bool) -> Document:
    """Count the verdicts, and list the instances that were not decided."""
    counts = Counter(outcome.found.verdict if outcome.found else "error" for outcome in outcomes)
    seconds = sum(outcome.found.seconds for outcome in outcomes if outcome.found)
    headline = (
        f"{format_count(len(outcomes), 'instance')} in {seconds:.3g} s: {counts['holds']:,} "
        f"proved, {counts['violated']:,} violated and {counts['unknown']:,} unknown."
    )
    if counts["error"]:
        headline += f" {counts['error']:,} could not be run."
    if counts["holds"]:
        scope = "cover the models' own rounding" if rounding else "are for exact arithmetic"
        headline += f" The proofs {scope}."
    notes = [
        f"Line {instance.line}: {found.headline if found else error}"
        for instance, found, error in outcomes
        if found is None or found.verdict == "unknown"
    ]
    if len(notes) > _MOST_NOTES:
        notes[_MOST_NOTES:] = [f"And {len(notes) - _MOST_NOTES:,} more."]
    return Document("Verification", headline, [Items("Not decided", notes)])


def result_word(found: Verification | None) -> str:
    """The competition asks whether a counterexample exists, so a proof is ``unsat``."""
    if found is None:
        return "error"
    if found.timed_out:
        return "timeout"
    return {"holds": "unsat", "violated": "sat", "unknown": "unknown"}[found.verdict]


def result_text(found: Verification) -> str:
    """Return the result file of one instance: its word, and then any counterexample."""
    inputs, outputs = found.flat_values()
    pairs = [f"(X_{at} {value!r})" for at, value in enumerate(inputs)]
    pairs += [f"(Y_{at} {value!r})" for at, value in enumerate(outputs)]
    assignment = "\n ".join(pairs)
    return f"{result_word(found)}\n({assignment})\n" if pairs else f"{result_word(found)}\n"
