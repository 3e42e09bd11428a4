"""`make docs` builds the manual with every public name, and fails on what is broken."""

import os
import re
import subprocess
import sys
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
from sphinx.util.inventory import InventoryFile

from support.public import documented, exported

ROOT = Path(__file__).parents[2]


def build(source, site):
    options = ("--conf-dir", ROOT / "docs", "--fail-on-warning", "--quiet", "--no-color")
    command = [sys.executable, "-m", "sphinx", "-M", "html", source, site, *options]
    return subprocess.run(command, capture_output=True, text=True, cwd=ROOT)


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    site = tmp_path_factory.mktemp("site")
    return site / "html", build(ROOT, site)


def test_the_site_builds_without_a_warning(built):
    _, done = built
    assert done.returncode == 0, done.stderr


def test_every_public_name_is_in_the_reference(built):
    site, _ = built
    inventory = InventoryFile.loads((site / "objects.inv").read_bytes(), uri="").data
    listed = {name for kind in inventory if kind.startswith("py:") for name in inventory[kind]}
    values = dict(exported())
    shown = [value for name, value in values.items() if name in listed]
    missing = [name for name, value in values.items() if not any(value is s for s in shown)]
    missing += [name for name, _ in documented() if name not in listed and name not in values]
    assert not missing, "Add these to a page in docs/reference/."


def test_every_link_leads_within_the_site_and_nothing_loads_from_outside(built):
    site, _ = built
    targets = set()
    for page in site.rglob("*.html"):
        for tag, address in re.findall(
            r'<(a|img|link|script)\b[^>]*?\b(?:href|src)="([^"]*)"', page.read_text()
        ):
            parts = urlsplit(address)
            if parts.netloc:
                assert tag == "a", f"{page.name} loads {address}"
            elif parts.path and not parts.scheme:
                targets.add(os.path.normpath(page.parent / unquote(parts.path)))
    assert any(target.endswith(".py.html") for target in targets)
    assert not [target for target in targets if not os.path.isfile(target)]


def test_what_is_broken_fails_the_build(tmp_path):
    (docs := tmp_path / "manual" / "docs").mkdir(parents=True)
    (docs.parent / "present.py").write_text("print()\n")
    (docs / "index.md").write_text("# Index\n\n## Pages\n\n- [Page](page.md)\n")
    (docs / "unlisted.md").write_text("# Unlisted\n")
    sound = ["page.md#page", "#page", "../present.py", ".."]
    broken = ["absent.md", "index.md#no-heading", "#nor-here", "../absent.py", "../no_folder"]
    links = " ".join(f"[link]({target})" for target in sound + broken)
    (docs / "page.md").write_text(f"# Page\n\n{links} ![picture](absent.png)\n")

    done = build(docs.parent, tmp_path / "site")
    warnings = [line for line in done.stderr.splitlines() if "WARNING" in line]
    named = [target.rpartition("#")[2] for target in (*broken, "absent.png", "unlisted.md")]
    assert done.returncode != 0 and len(warnings) == len(named), done.stderr
    assert not [name for name in named if name not in done.stderr]
