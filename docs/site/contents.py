"""Makes the site's navigation from the links of the index page, which a git host shows as they are."""

import re

from sphinx.application import Sphinx


def add_toctrees(app: Sphinx, docname: str, source: list[str]) -> None:
    """Each section of the index becomes a group of the pages that its list items begin with."""
    if docname != app.config.root_doc:
        return
    for section in source[0].split("\n## ")[1:]:
        caption = section.partition("\n")[0]
        links = re.findall(r"^- \[(.+?)\]\((.+?)\)", section, re.MULTILINE)
        entries = "".join(f"{title} <{path}>\n" for title, path in links)
        source[0] += f"\n```{{toctree}}\n:hidden:\n:caption: {caption}\n\n{entries}```\n"


def setup(app: Sphinx) -> None:
    app.connect("source-read", add_toctrees)
