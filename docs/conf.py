"""Settings for the manual's site, which ``make docs`` builds with Sphinx.

The source folder is the whole checkout, so that a relative link to the changelog or an example
means the same on the site as on a code host.
"""

import sys
from pathlib import Path

import dagnorm

sys.path.append(str(Path(__file__).parent / "_site"))

project = "dagnorm"
release = dagnorm.__version__

root_doc = "docs/index"
include_patterns = ["*.md", "docs/**"]
exclude_patterns = [".*", "build"]
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon", "pages", "reference"]

myst_enable_extensions = ["dollarmath"]
myst_dmath_allow_space = False  # so that "$5 and $6" stays text
myst_fence_as_directive = ["math"]
myst_heading_anchors = 4

default_role = "py:obj"
autodoc_inherit_docstrings = False
autodoc_typehints = "none"  # NumPy's array types alone would fill several lines
napoleon_use_ivar = True
strip_signature_backslash = True  # keeps the last underscore of a name such as classes_
toc_object_entries_show_parents = "hide"

html_theme = "furo"
html_math_renderer = "mathml"
html_static_path = ["_site/static"]
html_css_files = ["manual.css"]
html_extra_path = ["_site/index.html"]
html_show_copyright = False
html_title = f"dagnorm {release}"
