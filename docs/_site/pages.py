"""A Sphinx extension that gives plain Markdown pages their navigation and formulas."""

import re

from docutils import nodes
from latex2mathml.converter import convert
from sphinx.application import Sphinx
from sphinx.writers.html5 import HTML5Translator


def add_navigation(app: Sphinx, name: str, source: list[str]) -> None:
    """Make a part of the sidebar from each section of the front page that lists pages."""
    if name != app.config.root_doc:
        return
    for section in source[0].split("\n## ")[1:]:
        caption = section.partition("\n")[0]
        links = re.findall(r"^- \[(.+?)\]\((\S+)\.md\)", section, re.MULTILINE)
        entries = "\n".join(f"{title} <{page}>" for title, page in links)
        source[0] += f"\n```{{toctree}}\n:hidden:\n:caption: {caption}\n\n{entries}\n```\n"


def to_mathml(node: nodes.Element, display: str) -> str:
    """Convert a formula. Slashes and bars become symbols, or browsers would space them like +."""
    mathml = convert(node.astext(), display=display)
    return re.sub(r"<mo[^>]*>(&#x0002F;|&#x0007C;|&#x02016;)</mo>", r"<mi>\1</mi>", mathml)


def write_inline_formula(writer: HTML5Translator, node: nodes.math) -> None:
    writer.body.append(to_mathml(node, "inline"))
    raise nodes.SkipNode


def write_display_formula(writer: HTML5Translator, node: nodes.math_block) -> None:
    writer.body.append(f'<div class="formula">{to_mathml(node, "block")}</div>')
    raise nodes.SkipNode


def setup(app: Sphinx) -> None:
    app.connect("source-read", add_navigation)
    # Browsers draw MathML themselves, so the site loads no script from elsewhere.
    app.add_html_math_renderer(
        "mathml", (write_inline_formula, None), (write_display_formula, None)
    )
