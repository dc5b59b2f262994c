"""Writing a document as one self-contained HTML file, with no script and no network access."""

import base64
import warnings
from importlib import metadata, resources
from io import BytesIO
from typing import Any

import matplotlib as mpl

from dagnorm._common.document import Document, Picture, as_html, escaped, paragraphs
from dagnorm._common.errors import DagnormError
from dagnorm.io.disk import PathLike, replacing
from dagnorm.report.canvas import NARROW

_PAGE = """<!DOCTYPE html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
  content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<link rel="icon" href="data:,">
<title>{title}</title>
<style>
{style}</style>
</head>
<body>
<main>
<h1>{title}</h1>
<div class="verdict">{verdict}</div>
{body}
</main>
<footer>Written by dagnorm {version}</footer>
</body>
</html>
"""


def write_page(document: Document, path: PathLike) -> None:
    """Write the verdict, then the pictures, then the numbers and conditions."""
    blocks = document.page() if document.page else document.blocks
    parts = [as_html(block, _picture_html) for block in (*document.pictures, *blocks)]
    page = _PAGE.format(
        title=escaped(document.title),
        style=resources.files(__package__).joinpath("page.css").read_text("utf-8"),
        verdict=paragraphs(document.verdict),
        body="".join(filter(None, parts)),
        version=metadata.version("dagnorm"),
    )
    with replacing(path, "page") as draft:
        draft.write_text(page, encoding="utf-8")


def _picture_html(picture: Picture) -> str:
    """Return a picture as an embedded SVG image. If it cannot be drawn, say so in its place."""
    caption, drawn = escaped(picture.caption), BytesIO()
    try:
        figure = picture.draw()
    except DagnormError as error:
        return f'<p class="missing">{caption} Not drawn: {escaped(error)}</p>'
    # Keep text as text and not outlines: the browser has fonts for more scripts than Matplotlib.
    # The fixed salt makes the file the same on every run.
    svg: Any = {"svg.fonttype": "none", "svg.hashsalt": "dagnorm"}
    with mpl.rc_context(svg), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        figure.savefig(drawn, format="svg", dpi=200, metadata={"Date": None})
    source = f"data:image/svg+xml;base64,{base64.b64encode(drawn.getvalue()).decode()}"
    title = escaped(figure.get_suptitle())
    size = "narrow" if figure.get_figwidth() <= NARROW else "wide"
    if caption:
        caption = f"<figcaption>{caption}</figcaption>"
    return f'<figure class="{size}"><img alt="{title}" src="{source}">{caption}</figure>'
