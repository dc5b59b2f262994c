"""Run the code on a page of the manual: ``python docs/run_page.py docs/tutorials/paper.md``.

It prints what each block prints, and redraws the page's pictures in docs/figures/. The tests run
every page in the same way. CONTRIBUTING.md has the rules for blocks.
"""

import re
import shlex
import shutil
import subprocess
import sys
import warnings
from contextlib import chdir
from pathlib import Path
from tempfile import TemporaryDirectory

from dagnorm import DagnormWarning
from dagnorm.cli.app import main

FIGURES = Path(__file__).resolve().parent / "figures"


def blocks_of(page: Path) -> list[tuple[str, str]]:
    """Return the language and the code of each block that is meant to run."""
    text = page.read_text(encoding="utf-8")
    return re.findall(r"^```(python|sh)\n(.*?)^```", text, re.DOTALL | re.MULTILINE)


def run_command(line: str) -> None:
    """Run one line of a shell block, and raise an error unless it exits as its comment says."""
    words = shlex.split(line, comments=True)
    if not words or words[0] in ("pip", "make"):
        return
    if words[0] == "dagnorm":
        code = 0
        try:
            main(words[1:])  # in this process, which saves importing torch for each command
        except SystemExit as stop:
            code = stop.code or 0
    else:
        line = re.sub(r"^python\b", lambda _: shlex.quote(sys.executable), line)
        code = subprocess.run(line, shell=True).returncode
    stated = re.search(r"# exits (\d)", line)
    if code != (int(stated[1]) if stated else 0):
        raise RuntimeError(f"This command exited with {code}: {line}")


def run_page(page: Path) -> None:
    """Run a page's blocks in order, in the working folder."""
    names = {"__name__": "manual"}
    for number, (language, code) in enumerate(blocks_of(page), 1):
        print(f"--- block {number}", flush=True)
        if language == "sh":
            for line in code.replace("\\\n", " ").splitlines():
                run_command(line)
            continue
        with warnings.catch_warnings():
            if not re.search(r"#.*notice", code):
                warnings.simplefilter("error", DagnormWarning)
            exec(compile(code, f"{page.name}, block {number}", "exec"), names)


if __name__ == "__main__":
    page = Path(sys.argv[1]).resolve()
    with TemporaryDirectory() as folder, chdir(folder):
        run_page(page)
        for picture in Path().glob("*.png"):
            if f"figures/{picture.name}" in page.read_text(encoding="utf-8"):
                shutil.copy(picture, FIGURES)
