"""`dn.verify` beside Marabou, on folders of VNN-COMP's files. Both get one core.

    python benchmarks/verification.py vnncomp2021/benchmarks/acasxu --seconds 15

Each folder holds a list whose name ends in ``instances.csv``. Times are processor time, and count
reading the property but not starting Python, loading compiled code or reading the network.
"""

import os

os.environ |= dict.fromkeys(["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "NUMBA_NUM_THREADS"], "1")

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from harness import duration, markdown, print_header
from xopen import xopen

import dagnorm as dn
from dagnorm.verification.competition import locate, read_instances, result_word

DECIDED = "sat", "unsat"
# Marabou can overrun its own limit or crash, so it gets a process with a limit on processor time.
MARABOU = """
import json, resource, sys, time
from maraboupy import Marabou
network, prop, seconds = Marabou.read_onnx(sys.argv[1]), sys.argv[2], float(sys.argv[3])
start = time.process_time()
limit = int(start + seconds) + 1
resource.setrlimit(resource.RLIMIT_CPU, (limit, limit))
options = Marabou.createOptions(verbosity=0, numWorkers=1, numBlasThreads=1)
word = network.solve(verbose=False, options=options, propertyFilename=prop)[0]
print("\\n" + json.dumps([word, time.process_time() - start]))
"""


def marabou(network: Path, prop: Path, seconds: float) -> tuple[str, float]:
    """Return its answer and its time. It reads no packed files."""
    with tempfile.TemporaryDirectory() as folder:
        plain = [Path(folder, path.name.removesuffix(".gz")) for path in (network, prop)]
        for path, copy in zip((network, prop), plain, strict=True):
            with xopen(path, "rb") as source, copy.open("wb") as destination:
                shutil.copyfileobj(source, destination)
        command = [sys.executable, "-c", MARABOU, *map(str, plain), str(seconds)]
        run = subprocess.run(command, capture_output=True, text=True)
    if run.returncode > 0:
        raise RuntimeError(f"Marabou failed on {prop}:\n{run.stderr}")
    if run.returncode == 0:
        word, taken = json.loads(run.stdout.splitlines()[-1])
        if word in DECIDED and taken <= seconds:
            return word, taken
    return "timeout", seconds


def compare(folder: Path, seconds: float, every: int) -> None:
    """Print one row. Marabou runs on every so-manieth instance, and is compared only on those."""
    networks, ours, theirs = {}, [], {}
    for at, instance in enumerate(read_instances(next(folder.glob("*instances.csv")))):
        network, prop = locate(folder, instance.network), locate(folder, instance.prop)
        if network not in networks:
            networks[network] = dn.load_onnx(network)
        start = time.process_time()
        word = result_word(dn.verify(networks[network], prop, seconds))
        ours.append((word, time.process_time() - start))
        if every and at % every == 0:
            theirs[at] = marabou(network, prop, seconds)
            if {word, theirs[at][0]} == set(DECIDED):
                print(
                    f"Line {instance.line}: we say {word}, and Marabou disagrees.", file=sys.stderr
                )
    decided = [taken for word, taken in ours if word in DECIDED]
    both = [at for at in theirs if ours[at][0] in DECIDED and theirs[at][0] in DECIDED]

    def ratio(picks) -> str:
        total = sum(theirs[at][1] for at in picks)
        return f"{sum(ours[at][1] for at in picks) / total:.2g}" if total else ""

    their_count = sum(word in DECIDED for word, _ in theirs.values())
    cells = (
        f"{len(decided)} of {len(ours)}",
        duration(sum(decided)),
        f"{their_count} of {len(theirs)}",
    )
    print(markdown(folder.name, *cells, ratio(theirs), ratio(both)), flush=True)


def load_compiled_code() -> None:
    edges = [
        ("x", "a", 1, "param"),
        ("x", "b", -1, "param"),
        ("a", "y", 1, "relu"),
        ("b", "y", 1, "relu"),
    ]
    dn.output_range(dn.Graph.from_edges(edges, inputs=["x"], outputs=["y"]), -2, 3, seconds=1)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folders", nargs="+", type=Path)
    parser.add_argument("--seconds", type=float, default=30, help="the limit for each instance")
    parser.add_argument("--every", type=int, default=1, help="Marabou's sample; 0 leaves it out")
    arguments = parser.parse_args()
    load_compiled_code()
    print_header(
        "Family", "We decide", "In all", "Marabou decides", "Our time over its", "Where both decide"
    )
    for folder in arguments.folders:
        compare(folder, arguments.seconds, arguments.every)
