"""Puts an SVG on a page as an image, with a script that replaces it by an interactive viewer.

Pages that distrust a notebook remove inline SVG and scripts, but keep images. The script takes the SVG
back out of the image, so a notebook stores each picture once. It is the image's `onload`, which runs
however a front end inserts its outputs, and of which a sanitizer leaves no text behind.
"""

import json
import re
from functools import cache
from html import escape
from importlib import resources
from typing import Literal
from urllib.parse import quote

from piper.viz.notebook.markup import safe

ViewerKind = Literal["chart", "graph", "plot"]

# An image cannot see the page's colours, so it has a white page of its own.
_PAPER = '<rect class="piper-paper" width="100%" height="100%" fill="white"/>'
_SCRIPTS: dict[ViewerKind, tuple[list[str], str]] = {
    "chart": (["viewer.js", "gestures.js", "cells.js", "time_axis.js"], "showChart(this);"),
    "graph": (["viewer.js", "gestures.js", "boxes.js", "plane.js"], "showGraph(this);"),
    "plot": (["viewer.js", "cells.js"], "explainCells(new Viewer(this));"),
}
"""The files that each kind of picture needs, and the call that starts it."""


def viewer(svg: str, shown: object, kind: ViewerKind, details: object = None) -> str:
    """Returns the HTML for `svg`, a picture of `shown`. `details` reach the script as JSON."""
    attributes = f'alt="{safe(repr(shown)[1:-1])}" style="max-width:100%;height:auto"'
    if details is not None:
        text = escape(json.dumps(details, separators=(",", ":")), quote=False)
        attributes += " data-details='{}'".format(text.replace("'", "&#39;"))
    image = _data_url(svg.replace(">", f">{_PAPER}", 1))
    return f"<div><img {attributes} src='{image}' onload=\"{_script(kind)}\"></div>"


def _data_url(svg: str) -> str:
    """Encodes only what a URL or an attribute in single quotes cannot hold: base64 is a third larger."""
    # Some sanitizers drop an attribute that seems to close a tag.
    encoded = quote(svg, safe=' <>"=/:;,()+').replace("</", "%3C/")
    return f"data:image/svg+xml;charset=utf-8,{encoded}"


@cache
def _script(kind: ViewerKind) -> str:
    """Returns a script as the value of an attribute, on one line and without its comments.

    So in those files, a comment has lines of its own and each statement ends with a semicolon.
    """
    names, call = _SCRIPTS[kind]
    folder = resources.files(__package__)
    source = "".join(folder.joinpath(name).read_text("utf-8") for name in names) + call
    code = re.sub(r"^ *(//|/\*\*| \*).*$", "", source, flags=re.MULTILINE)
    return escape(re.sub(r"\s*\n\s*", " ", code).strip(), quote=False).replace('"', "&quot;")
