"""No output replaces a file that a command read, and a user's text stays text."""

import csv
import io
import os
import signal
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest

from dagnorm import DagnormError
from dagnorm._common.document import Document
from dagnorm.cli.output import check_output
from dagnorm.io.disk import existing_file, replacing
from dagnorm.io.guard import guarding_files
from dagnorm.io.writing import write_csv, write_table
from dagnorm.report.page import write_page


@pytest.fixture(autouse=True)
def _in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(path):
    with replacing(path) as draft:
        draft.write_text("new")


@pytest.mark.parametrize("link", [None, os.link, os.symlink])
def test_a_file_that_was_read_is_not_replaced_under_any_name(link):
    Path("input").write_text("old")
    Path("earlier output").write_text("old")
    if link:
        link("input", "other")
    with guarding_files():
        existing_file("input", "table")
        write("earlier output")
        with pytest.raises(DagnormError, match="overwrite"):
            write("other" if link else "input")
    assert Path("input").read_text() == "old" and Path("earlier output").read_text() == "new"


def test_what_a_user_s_own_code_reads_is_kept_too(cli):
    Path("sizes.html").write_text("4")
    Path("net.py").write_text(
        "from torch import nn\n"
        "def build():\n"
        "    return nn.Linear(int(open('sizes.html').read()), 2)\n"
    )
    run = cli("norm", "net.py:build", "--report", "sizes.html")
    assert run.code == 2 and "overwrite" in run.err and Path("sizes.html").read_text() == "4"


def test_an_earlier_output_is_replaced_unless_the_model_was_loaded_from_it(cli):
    Path("net.py").write_text(
        "from safetensors.torch import load_model\n"
        "from torch import nn\n"
        "def fresh():\n"
        "    return nn.Linear(4, 2)\n"
        "def trained():\n"
        "    load_model(model := fresh(), 'own.safetensors')\n"
        "    return model\n"
    )
    flags = "--amount", 0.5, "-o", "own.safetensors"
    assert not any(cli("prune", "net.py:fresh", *flags).code for _ in range(2))
    before = Path("own.safetensors").read_bytes()
    assert "overwrite" in cli("prune", "net.py:trained", *flags).err
    assert Path("own.safetensors").read_bytes() == before


@pytest.mark.parametrize("output", [["w.pt"], ["w.safetensors"], ["w.pt2", "--shrink"]])
def test_with_a_factory_only_what_dagnorm_wrote_is_replaced(cli, output):
    Path("net.py").write_text(
        "from torch import nn\nmodel = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2))\n"
    )
    command = "prune", "net.py:model", "--amount", 0.5, "-o", *output
    Path(output[0]).write_text("mine")
    assert "overwrite" in cli(*command).err and Path(output[0]).read_text() == "mine"
    Path(output[0]).unlink()
    assert [cli(*command).code, cli(*command).code] == [0, 0]


def test_with_a_factory_an_earlier_page_is_replaced(cli):
    Path("net.py").write_text("import torch\nmodel = torch.nn.Linear(2, 2)\n")
    command = "norm", "net.py:model", "--report", "page.html"
    assert [cli(*command).code, cli(*command).code] == [0, 0]


def test_standard_input_is_kept_and_a_terminated_write_leaves_no_draft():
    Path("t").write_text("old")
    script = (
        "import os, signal\n"
        "from dagnorm.io.disk import replacing\n"
        "from dagnorm.io.guard import guarding_files\n"
        "with guarding_files(), replacing('t') as draft:\n"
        "    assert draft.stat().st_mode & 0o77 == 0\n"
        "    signal.raise_signal(signal.SIGTERM)\n"
    )
    with open("t") as piped:
        done = subprocess.run([sys.executable, "-c", script], stdin=piped, capture_output=True)
    assert b"overwrite" in done.stderr
    assert subprocess.run([sys.executable, "-c", script]).returncode == -signal.SIGTERM
    assert os.listdir() == ["t"] and Path("t").read_text() == "old"


@pytest.mark.parametrize(
    ("name", "kind"), [("p.xlsx", "table"), ("p.csv.gz", "table"), ("m.onnx", "model")]
)
def test_a_name_that_promises_another_format_is_refused(name, kind):
    with pytest.raises(DagnormError, match="promises"):
        check_output(Path(name), kind)


def test_the_library_refuses_such_a_name_too():
    with pytest.raises(DagnormError, match="promises"):
        write_page(Document("Title", "Verdict."), "report.pdf")


def test_a_table_is_written_in_the_format_of_its_name():
    frame = pd.DataFrame({"k": ["a,b", "c"], "x": [1.5, 2]})
    for name, read in ("t.tsv", pd.read_table), ("t.parquet", pd.read_parquet):
        write_table(frame, name)
        pd.testing.assert_frame_equal(read(name), frame)


def test_no_cell_starts_a_row_a_formula_or_a_terminal_sequence():
    cells = ["see\r=1+1", "a\n@x", "\t=1", "\x1b[2J", "\x9b2J"]
    write_csv(pd.DataFrame({"note": cells, "x": 1}), stream := io.StringIO(newline=""))
    rows = list(csv.reader(io.StringIO(stream.getvalue(), newline="")))[1:]
    assert len(rows) == len(cells) and not any(row[0].strip()[0] in "=@" for row in rows)
    assert not {"\x1b", "\x9b"} & set(stream.getvalue())


def test_a_flag_that_takes_one_value_is_refused_when_given_twice(cli):
    run = cli("fit", "t.csv", "--target", "a", "--target=b", "-o", "m")
    assert run.code == 2 and "--target takes one value" in run.err
