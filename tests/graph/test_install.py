import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import dagnorm

PROGRAM = """
import dagnorm as dn
graph = dn.Graph.from_arrays([0], [1], [-2.0], [0], inputs=[0], outputs=[1])
print(dn.__file__, graph([[3.0]]).item())
"""


def run_with_cache(folder, first=""):
    env = os.environ | {"NUMBA_CACHE_DIR": str(folder)}
    printed = subprocess.check_output([sys.executable, "-c", first + PROGRAM], env=env, text=True)
    assert printed.split()[-1] == "-6.0"


def test_a_damaged_cache_is_compiled_again_and_mended(tmp_path):
    run_with_cache(tmp_path)
    for pattern in "*.nbc", "*.nbi":
        damaged = {}
        for file in tmp_path.rglob(pattern):
            whole = file.read_bytes()
            third = len(whole) // 3
            damaged[file] = whole[:third] + bytes(third) + whole[2 * third :]
            file.write_bytes(damaged[file])
        run_with_cache(tmp_path)
        assert damaged
        assert all(file.read_bytes() != content for file, content in damaged.items())


PACKAGE = {
    "constants": "FACTOR = 2",
    "helpers": "import numba\n@numba.njit\ndef shifted(x): return x + 1",
    "steps": "import numba\n@numba.extending.register_jitable\ndef step(x): return x + 100",
    "unused": "OTHER = 1",
    "main": """
from dagnorm._common.compiled import Kernel
from own.constants import FACTOR
from own.helpers import shifted
from own.steps import step
from own.unused import OTHER

def with_step(given):
    return Kernel(lambda x: given(FACTOR * shifted(x)))

kernel = with_step(step)
print(kernel(10), "cached" if kernel._compiled.stats.cache_hits else "compiled")
""",
}


def test_a_kernel_is_compiled_again_only_when_something_in_it_changes(tmp_path):
    (tmp_path / "own").mkdir()
    for name, source in PACKAGE.items():
        (tmp_path / "own" / f"{name}.py").write_text(source)

    def run_after_editing(name, old, new):
        (tmp_path / "own" / f"{name}.py").write_text(PACKAGE[name].replace(old, new))
        command = [sys.executable, "-B", "-c", "import own.main"]
        return subprocess.check_output(command, cwd=tmp_path, text=True).strip()

    assert run_after_editing("unused", "1", "2") == "122 compiled"
    assert run_after_editing("unused", "1", "3") == "122 cached"
    assert run_after_editing("constants", "2", "3") == "133 compiled"
    assert run_after_editing("helpers", "+ 1", "+ 2") == "136 compiled"
    assert run_after_editing("steps", "100", "200") == "236 compiled"


def test_a_full_cache_is_left_alone(tmp_path):
    pytest.importorskip("resource")
    run_with_cache(tmp_path, "import resource as r; r.setrlimit(r.RLIMIT_FSIZE, (2000, 2000))")
    assert not any(tmp_path.rglob("*.nbc"))


@pytest.mark.parametrize("home_is_writable", [True, False])
def test_kernels_work_from_a_read_only_install(home_is_writable, tmp_path):
    """A file where a folder should be stops even root, which ignores permissions."""
    package, home = tmp_path / "dagnorm", tmp_path / "home"
    shutil.copytree(
        Path(dagnorm.__file__).parent, package, ignore=shutil.ignore_patterns("__pycache__")
    )
    (package / "graph" / "__pycache__").touch()
    home.mkdir() if home_is_writable else home.touch()
    env = {k: v for k, v in os.environ.items() if k not in ("NUMBA_CACHE_DIR", "XDG_CACHE_HOME")}
    printed = subprocess.check_output(
        [sys.executable, "-c", PROGRAM], cwd=tmp_path, env=env | {"HOME": str(home)}, text=True
    )
    assert printed.split() == [str(package / "__init__.py"), "-6.0"]
    assert any(tmp_path.glob("home/**/*.nbi")) == home_is_writable


WITHOUT_TORCH = """
import sys
sys.modules["torch"] = None
import dagnorm as dn
from dagnorm.cli.app import main
graph = dn.Graph.from_edges([("x", "y", -2.0, "param")], inputs=["x"], outputs=["y"])
print(graph([[3.0]]).item(), dn.path_norm(graph), dn.lipschitz_bound(graph), dn.output_bound(graph))
assert 2 <= dn.output_range(graph, -1, 1).high < 2.1
graph.to_csv("edges.csv")
main(["norm", "edges.csv", "--paths", "1", "--report", "page.html"])
"""


def test_a_graph_is_measured_and_drawn_without_torch(tmp_path):
    printed = subprocess.check_output(
        [sys.executable, "-c", WITHOUT_TORCH], cwd=tmp_path, text=True
    )
    assert printed.startswith("-6.0 2 2 2")
    assert "torch extra" in " ".join(printed.split())
    assert (tmp_path / "page.html").read_text("utf-8").count("<img") == 3
