import os

import pandas as pd
import pytest
import torch
from graph_cases import Case

from dagnorm import DagnormError
from dagnorm._common.document import Document
from dagnorm.io.checkpoint import write_checkpoint
from dagnorm.io.disk import existing_file
from dagnorm.io.model_file import write_model
from dagnorm.io.writing import write_table
from dagnorm.report.page import write_page

WRITERS = {
    "edge list": lambda path: Case(0).graph().to_csv(path),
    "table": lambda path: write_table(pd.DataFrame({"a": [1.0]}), path),
    "checkpoint": lambda path: write_checkpoint(path, {"w": torch.ones(2)}),
    "model": lambda path: write_model(path, {}, {}),
    "page": lambda path: write_page(Document("Title", "Verdict."), path),
}


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.parametrize(
    ("fault", "seen"),
    [(KeyboardInterrupt(), KeyboardInterrupt), (OSError(28, "No space left"), DagnormError)],
)
def test_an_interrupted_write_leaves_the_old_file_whole(name, fault, seen, tmp_path, monkeypatch):
    def fail(descriptor):
        raise fault

    path = tmp_path / "file"
    path.write_text("old")
    with monkeypatch.context() as patch, pytest.raises(seen):
        patch.setattr(os, "fsync", fail)
        WRITERS[name](path)
    assert (list(tmp_path.iterdir()), path.read_text()) == ([path], "old")
    WRITERS[name](path)
    assert list(tmp_path.iterdir()) == [path] and path.read_bytes() != b"old"


@pytest.mark.parametrize(
    ("name", "cause"),
    [("dta.csv", "Did you mean 'data.csv'"), (".", "is a folder"), ("data.csv", "past the limit")],
)
def test_a_file_that_cannot_be_read_gets_a_remedy(name, cause, tmp_path):
    (tmp_path / "data.csv").write_text("a,b\n")
    with pytest.raises(DagnormError, match=cause):
        existing_file(tmp_path / name, "table", max_bytes=3)
