"""The manual's code runs, and what it points to exists."""

import re
import runpy
from pathlib import Path

import pytest
import torch
from run_page import blocks_of, run_command, run_page

import dagnorm as dn

ROOT = Path(__file__).parents[1]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/**/*.md"))]
# The changelog describes earlier releases, whose files may be gone.
CURRENT_PAGES = [page for page in PAGES if page.name != "CHANGELOG.md"]
# The distributed example has a test of its own.
EXAMPLES = sorted(set(ROOT.glob("examples/*.py")) - {ROOT / "examples" / "distributed.py"})
PACKAGE = ROOT / "src" / "dagnorm"
SOURCE_FOLDERS = [ROOT, PACKAGE, PACKAGE / "tabular", ROOT / "tests"]


def name_of(path):
    return path.relative_to(ROOT).as_posix()


def prose_of(page):
    return re.sub(r"^```.*?^```", "", page.read_text("utf-8"), flags=re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", [*filter(blocks_of, PAGES)], ids=name_of)
def test_a_pages_code_runs_without_a_notice(page, tmp_path, monkeypatch):
    if page.name == "loading.md" and torch.__version__ < "2.9":
        pytest.skip("this torch pickles a program's weights")
    monkeypatch.chdir(tmp_path)
    run_page(page)


def test_a_command_must_exit_as_its_page_says(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_command("dagnorm norm missing.csv  # exits 2")
    for line in "dagnorm norm missing.csv", "dagnorm --version  # exits 1", "exit 3":
        with pytest.raises(RuntimeError, match="exited with"):
            run_command(line)


@pytest.mark.parametrize("example", EXAMPLES, ids=name_of)
def test_an_example_runs(example, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(example), run_name="__main__")
    assert capsys.readouterr().out


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_to_a_file_and_a_heading(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#\s]*)#?([^)\s]*)\)", prose_of(page)):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", prose_of(target).lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", it).replace(" ", "-") for it in headings]


@pytest.mark.parametrize("page", CURRENT_PAGES, ids=name_of)
def test_source_paths_and_named_tests_exist(page):
    text = prose_of(page)
    for path in re.findall(r"`(\w[\w/]*/(?:\w+\.py)?)`", text):
        assert any((folder / path).exists() for folder in SOURCE_FOLDERS), path
    for file, name in re.findall(r"`(\S+\.py)::(\w+)`", text):
        assert f"def {name}(" in (ROOT / "tests" / file).read_text("utf-8")


def test_pages_that_the_source_names_exist():
    for file in PACKAGE.rglob("*.py"):
        for page in re.findall(r"docs/[\w/-]+\.md", file.read_text("utf-8")):
            assert (ROOT / page).exists(), file


def test_every_public_name_has_a_docstring_for_the_reference():
    for module in dn, dn.barron, dn.bounds, dn.plots:
        for name in module.__all__:
            assert getattr(module, name).__doc__, name


def test_the_citation_has_the_packages_version():
    assert f"\nversion: {dn.__version__}\n" in (ROOT / "CITATION.cff").read_text("utf-8")
