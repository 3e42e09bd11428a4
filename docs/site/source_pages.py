"""Gives a page to each file or folder of the repository that the manual links to, as a git host does."""

import html
import os
from collections.abc import Iterator
from pathlib import Path

from docutils import nodes
from sphinx import addnodes
from sphinx.application import Sphinx


def _page_of(app: Sphinx, path: Path) -> str:
    name = path.relative_to(app.srcdir).as_posix()
    return app.env.path2doc(path) if _is_in_the_manual(app, path) else f"source/{name}"


def _is_in_the_manual(app: Sphinx, path: Path) -> bool:
    return app.env.path2doc(path) in app.env.found_docs


def _target(app: Sphinx, link: nodes.Element) -> Path:
    """The file or folder that a Markdown link names."""
    if link.get("refdomain") == "doc":
        return Path(app.srcdir, f"{link['reftarget']}.md")
    folder = Path(app.srcdir, link["refdoc"]).parent
    return Path(os.path.normpath(folder / link["reftarget"]))


def _is_text(path: Path) -> bool:
    return b"\0" not in path.read_bytes()


def _files_in(folder: Path) -> list[Path]:
    paths = sorted(folder.rglob("*"))
    return [p for p in paths if p.is_file() and "__pycache__" not in p.parts and _is_text(p)]


def redirect_links(app: Sphinx, doctree: nodes.document) -> None:
    """Links to what does not exist are left for MyST to warn of."""
    kinds = addnodes.pending_xref | addnodes.download_reference
    for link in list(doctree.findall(lambda node: isinstance(node, kinds))):
        if link.get("reftype") != "myst" or link["reftarget"] in app.env.found_docs:
            continue
        path = _target(app, link)
        if path.is_relative_to(app.srcdir) and (
            path.is_dir() or (path.exists() and _is_text(path))
        ):
            app.env.metadata[app.env.docname].setdefault("linked_paths", []).append(path)
            address = app.builder.get_relative_uri(app.env.docname, _page_of(app, path))
            link.replace_self(nodes.reference("", "", *link[0].children, refuri=address))


def _listing(app: Sphinx, folder: Path) -> str:
    items = []
    for path in _files_in(folder):
        address = app.builder.get_relative_uri(_page_of(app, folder), _page_of(app, path))
        name = html.escape(path.relative_to(folder).as_posix())
        items.append(f'<li><a href="{address}">{name}</a></li>')
    return f"<ul>{''.join(items)}</ul>"


def _code(app: Sphinx, path: Path) -> str:
    language = {".py": "python", ".toml": "toml", ".cpp": "cpp", ".h": "cpp"}.get(
        path.suffix, "text"
    )
    return app.builder.highlighter.highlight_block(path.read_text(), language, force=True)


def pages(app: Sphinx) -> Iterator[tuple[str, dict[str, str], str]]:
    linked = {path for notes in app.env.metadata.values() for path in notes.get("linked_paths", [])}
    within = {path for folder in linked if folder.is_dir() for path in _files_in(folder)}
    for path in sorted(linked | within):
        if not _is_in_the_manual(app, path):
            title = html.escape(path.relative_to(app.srcdir).as_posix())
            body = _listing(app, path) if path.is_dir() else _code(app, path)
            yield (
                _page_of(app, path),
                {"title": title, "body": f"<h1>{title}</h1>{body}"},
                "page.html",
            )


def setup(app: Sphinx) -> None:
    app.connect("doctree-read", redirect_links, priority=100)  # before downloads are collected
    app.connect("html-collect-pages", pages)
