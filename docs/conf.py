"""Sphinx's configuration for `make docs`.

The source folder is the repository's root, so that a relative link means the same on the site as on a
git host. The three extensions in `site/` make up for what a git host does by itself.
"""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).with_name("site")))

import piper

project = "Piper"
release = piper.__version__
extensions = [
    "myst_nb",
    "sphinx.ext.autodoc",
    "sphinx.ext.napoleon",
    "contents",
    "docstrings",
    "source_pages",
]

root_doc = "docs/index"
include_patterns = ["README.md", "docs/*.md", "docs/reference/*.md", "examples/notebooks/*.ipynb"]
exclude_patterns = [".*", "build"]  # so that the search for pages stays out of environments

myst_heading_anchors = 6
nb_execution_mode = "off"  # the notebooks are shown with their stored outputs
smartquotes_action = "D"  # dashes only: quotation marks often enclose Python strings

default_role = "code"
highlight_language = "none"  # of diagrams; examples and fenced code name their own
autodoc_default_options = {
    "members": True,
    "inherited-members": "BaseException, Mapping, Sequence, dict, list, tuple",  # but not of these
}
autodoc_member_order = "bysource"
autodoc_typehints = "signature"
napoleon_numpy_docstring = False
napoleon_use_ivar = True
python_maximum_signature_line_length = 90
python_use_unqualified_type_names = True
toc_object_entries_show_parents = "hide"

html_theme = "furo"
html_title = "Piper"
html_copy_source = False
html_show_copyright = False
html_static_path = ["site/manual.css"]
html_css_files = ["manual.css"]
html_extra_path = ["site/index.html"]
