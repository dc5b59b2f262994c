"""A Sphinx extension that writes docs/reference/ from the docstrings and each ``--help``."""

import inspect
import pkgutil
import re
import shutil
from pathlib import Path
from textwrap import indent

from docutils import nodes
from sphinx import addnodes
from sphinx.application import Sphinx
from sphinx.environment import BuildEnvironment
from typer.main import get_command
from typer.testing import CliRunner

import dagnorm
from dagnorm.cli.app import app as program

FOLDER = Path(__file__).parents[1] / "reference"

# Each page has the public names that are defined in these packages.
PAGES = {
    "Networks and their norms": ("frontends", "network", "measure"),
    "Pruning and training": ("pruning", "optim"),
    "Verification": ("verification",),
    "Tables and estimators": ("tabular", "io", "report"),
    "Certificates": ("certificates",),
    "Graphs and architectures": ("graph", "architectures"),
    "Magnitudes and errors": ("_common",),
}
MODULES = ["plots", "bounds", "barron"]  # each has a page of its own

# What the public calls return, and what else is public without being in ``dagnorm.__all__``.
OTHER_NAMES = [
    "dagnorm.measure.results.Summary",
    "dagnorm.measure.results.LayerMass",
    "dagnorm.measure.results.HeavyPath",
    "dagnorm.network.dag.Opening",
    "dagnorm.pruning.masking.Pruning",
    "dagnorm.verification.verdicts.Verification",
    "dagnorm.verification.ranges.OutputRange",
    "dagnorm.report.summary.FitReport",
    "dagnorm.tabular.training.path.LambdaPath",
    "dagnorm.certificates.records.Findings",
    "dagnorm.certificates.records.Bound",
    "dagnorm.certificates.records.Check",
    "dagnorm.certificates.records.Shift",
    "dagnorm.certificates.records.Total",
    "dagnorm.certificates.records.Measured",
    "dagnorm.certificates.records.RareClass",
    "dagnorm.certificates.collect",
    "dagnorm.certificates.conclude",
    "dagnorm.certificates.Statistics",
    "dagnorm.graph.core.Adjacency",
    "dagnorm.graph.edges.EdgeCounts",
    "dagnorm.graph.paths.GraphPath",
    "dagnorm.graph.module.GraphModule",
    "dagnorm.architectures.assumptions.AssumptionCheck",
]
# Classes of which only these methods are public.
ONLY_METHODS = {"FitReport": ["save", "to_json"]}
COMMANDS = list(get_command(program).commands)


def heading(title: str, underline: str = "=") -> str:
    return f"{title}\n{underline * len(title)}\n"


def foreign_members(cls: type) -> list[str]:
    """List the public members that a class has from torch, scikit-learn or Python."""
    ours = [base for base in cls.__mro__ if base.__module__.startswith("dagnorm")]
    # scikit-learn adds its set_..._request methods to each subclass.
    own = {name for base in ours for name in vars(base) if not name.endswith("_request")}
    return [name for name in dir(cls) if name not in own and not name.startswith("_")]


def entry(path: str) -> str:
    """Return the directives that describe one function or class."""
    item = pkgutil.resolve_name(path)
    module, _, name = path.rpartition(".")
    lines = [f".. currentmodule:: {module}", ""]
    if name in ONLY_METHODS:
        lines.append(f".. autoclass:: {name}()\n")
        lines += [f"   .. automethod:: {member}" for member in ONLY_METHODS[name]]
    elif inspect.isclass(item):
        lines += [f".. autoclass:: {name}", "   :members:", "   :inherited-members:"]
        lines.append(f"   :exclude-members: {', '.join(foreign_members(item))}")
    else:
        lines.append(f".. autofunction:: {name}")
        returned = re.findall(r"\w+", str(item.__annotations__.get("return")))
        for other in OTHER_NAMES:
            if other.rpartition(".")[2] in returned:
                lines += ["", f"   See `~{other}` for the result."]
    return "\n".join(lines) + "\n"


def python_pages() -> dict[str, list[str]]:
    """Return the parts of each page of the Python reference, by its title."""
    pages: dict[str, list[str]] = {title: [] for title in PAGES}
    title_of = {package: title for title, packages in PAGES.items() for package in packages}
    public = [f"dagnorm.{name}" for name in dagnorm.__all__ if name not in MODULES]
    for path in [*public, *OTHER_NAMES]:
        package = pkgutil.resolve_name(path).__module__.split(".")[1]
        pages[title_of[package]].append(entry(path))
    for name in MODULES:
        module = getattr(dagnorm, name)
        introduction = module.__doc__.partition("Read ``")[0]  # the rest is a map of its files
        entries = [entry(f"{module.__name__}.{member}") for member in module.__all__]
        pages[f"dn.{name}"] = [introduction + "\n", *entries]
    return pages


def commands_page() -> str:
    parts = [heading("Commands and flags")]
    for command in COMMANDS:
        run = CliRunner().invoke(program, [command, "--help"], prog_name="dagnorm")
        parts += [f".. _dagnorm-{command}:\n", heading(f"dagnorm {command}", "-")]
        parts += [".. code-block:: text\n", indent(run.output, "   ")]
    return "\n".join(parts)


def write_reference(app: Sphinx) -> None:
    shutil.rmtree(FOLDER, ignore_errors=True)
    (FOLDER / "python").mkdir(parents=True)
    for number, (title, parts) in enumerate(python_pages().items()):
        name = re.sub(r"\W", "-", title.lower())
        text = "\n".join([heading(title), *parts])
        (FOLDER / "python" / f"{number:02}-{name}.rst").write_text(text, encoding="utf-8")
    (FOLDER / "commands.rst").write_text(commands_page(), encoding="utf-8")


def list_reference(app: Sphinx, name: str, source: list[str]) -> None:
    """End the two pages that introduce the reference with its contents."""
    contents = {"docs/api": "reference/python/*", "docs/cli": "reference/commands"}
    if name in contents:
        source[0] += (
            f"\n## Reference\n\n```{{toctree}}\n:glob:\n:maxdepth: 2\n\n{contents[name]}\n```\n"
        )


def link_names(app: Sphinx, doctree: nodes.document) -> None:
    """Link each public name and command that a page has in backticks to its reference."""
    if app.env.docname.startswith("docs/reference/"):
        return
    for literal in list(doctree.findall(nodes.literal)):
        if isinstance(literal.parent, nodes.reference | nodes.title | nodes.inline):
            continue
        text = literal.astext()
        name = text.removeprefix("dn.").partition("(")[0]
        if name.partition(".")[0] in dagnorm.__all__:
            target = name.replace("plots.", "report.plots.")
            link = addnodes.pending_xref(refdomain="py", reftype="obj")
            link["reftarget"] = f"dagnorm.{target}"
        elif text in [f"dagnorm {command}" for command in COMMANDS]:
            link = addnodes.pending_xref(refdomain="std", reftype="ref", refexplicit=True)
            link["reftarget"] = text.replace(" ", "-")
        else:
            continue
        link["refdoc"] = app.env.docname
        literal.parent.replace(literal, link)
        link.append(literal)


def link_across_modules(
    app: Sphinx, env: BuildEnvironment, link: addnodes.pending_xref, text: nodes.Element
) -> nodes.reference | None:
    """Resolve a short name in a docstring, where Sphinx has looked only in its own module."""
    if link["refdomain"] != "py":
        return None
    paths = {path.rpartition(".")[2]: path for path in OTHER_NAMES}
    path = paths.get(link["reftarget"], f"dagnorm.{link['reftarget']}")
    domain = env.domains.python_domain
    return domain.resolve_xref(env, link["refdoc"], app.builder, "obj", path, link, text)


def setup(app: Sphinx) -> None:
    app.connect("builder-inited", write_reference)
    app.connect("source-read", list_reference)
    app.connect("doctree-read", link_names)
    app.connect("missing-reference", link_across_modules)
