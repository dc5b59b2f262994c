"""Timing work beside its baseline, and printing the comparison as a Markdown row.

print_header()
compare("Norm of a graph", work, "one sparse product", baseline)
"""

import ctypes
import ctypes.util
import gc
import statistics
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass

import psutil

Work = Callable[[], object]
Clock = Callable[[], float]


@dataclass(frozen=True)
class Row:
    work: str
    seconds: float
    baseline: str
    baseline_seconds: float
    peak_bytes: int

    @property
    def ratio(self) -> float:
        return self.seconds / self.baseline_seconds

    def __str__(self) -> str:
        return markdown(
            self.work,
            duration(self.seconds),
            f"{self.baseline}, {duration(self.baseline_seconds)}",
            f"{self.ratio:.2f}",
            f"{self.peak_bytes / 2**20:,.0f} MiB",
        )


def markdown(*cells: str) -> str:
    return f"| {' | '.join(cells)} |"


def duration(seconds: float) -> str:
    return f"{seconds:.3g} s" if seconds >= 0.9995 else f"{seconds * 1e3:.3g} ms"


def print_header(*names: str) -> None:
    """Begin a table, by default one for `compare`."""
    names = names or ("Work", "Time", "Baseline", "Ratio", "Peak extra memory")
    print("", markdown(*names), markdown(*["---"] * len(names)), sep="\n", flush=True)


def compare(
    name: str,
    work: Work,
    baseline_name: str,
    baseline: Work,
    *,
    repeats: int = 9,
    clock: Clock = time.perf_counter,
) -> Row:
    """Measure ``work`` against ``baseline``, print the row and return it."""
    seconds, baseline_seconds = medians(work, baseline, repeats=repeats, clock=clock)
    row = Row(name, seconds, baseline_name, baseline_seconds, peak_memory(work))
    print(row, flush=True)
    return row


def medians(*works: Work, repeats: int = 9, clock: Clock = time.perf_counter) -> list[float]:
    """Return each callable's median seconds, after one call to warm it up.

    The callables take turns, so that a change in the machine's speed falls on all alike.
    """
    samples: list[list[float]] = [[] for _ in works]
    for _ in range(repeats + 1):
        for work, seconds in zip(works, samples, strict=True):
            start = clock()
            work()
            seconds.append(clock() - start)
    return [statistics.median(seconds[1:]) for seconds in samples]


def peak_memory(work: Work) -> int:
    """Return the most resident bytes that one call adds to this process."""
    _release_free_memory()
    process, done = psutil.Process(), threading.Event()
    before = peak = process.memory_info().rss
    exact = _reset_high_water_mark()

    def watch() -> None:
        nonlocal peak
        while not done.wait(0.0005):
            peak = max(peak, process.memory_info().rss)

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        work()
    finally:
        done.set()
        watcher.join()
    return max(peak, _high_water_mark() if exact else 0) - before


def _release_free_memory() -> None:
    """Otherwise the work would reuse, unseen, the pages that earlier calls left in the heap."""
    gc.collect()
    name = ctypes.util.find_library("c")
    if name and hasattr(libc := ctypes.CDLL(name), "malloc_trim"):
        libc.malloc_trim(0)


def _reset_high_water_mark() -> bool:
    """Linux keeps an exact peak, which catches what falls between two samples."""
    try:
        with open("/proc/self/clear_refs", "w") as file:
            file.write("5")
    except OSError:
        return False
    return True


def _high_water_mark() -> int:
    with open("/proc/self/status") as file:
        return next(int(line.split()[1]) * 1024 for line in file if line.startswith("VmHWM"))
