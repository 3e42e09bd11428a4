"""The font of a drawing: finding it, measuring text in it, and embedding it in an SVG."""

import base64
import difflib
import io
import os
import re
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from typing import Any

from piper.errors import PiperError
from piper.util import printing
from piper.util.io import path_of

DEFAULT_FAMILIES = ("Helvetica", "Arial", "Liberation Sans", "DejaVu Sans")
"""A viewer takes the first that it has."""

_GENERIC_FAMILIES = ("serif", "sans-serif", "monospace")
_FONT_SUFFIXES = (".ttf", ".otf", ".ttc")
# In ems, no less than in DejaVu Sans, which is the widest of the default families.
_DEFAULT_WIDTHS = {
    **dict.fromkeys("ABCDEFGHKLNOPQRSTUVXYZ&", 0.79),
    **dict.fromkeys("w+=<>#~^", 0.84),
    **dict.fromkeys("mMW%@", 1.0),
    **dict.fromkeys("acekosvxyz", 0.62),
    **dict.fromkeys("frt()[]-!", 0.42),
    **dict.fromkeys("ijlIJ.,:;/|' ", 0.34),
}


def pictures_module(name: str, needed_for: str) -> Any:
    """Imports a module that comes with the extra `pictures`."""
    try:
        return import_module(name)
    except ImportError:
        raise PiperError(
            f"{needed_for} needs matplotlib.\nInstall Piper's extra 'pictures'."
        ) from None


@dataclass(frozen=True)
class Typeface:
    """A size of text in points, and the font that the user chose, if any."""

    size: float
    family: str | None = None
    regular_file: str = ""
    bold_file: str = ""

    def file(self, bold: bool) -> str:
        return self.bold_file if bold else self.regular_file

    def width(self, text: str, bold: bool = False) -> float:
        """The width of `text` in points. Without a chosen font, it errs on the wide side."""
        if self.family:
            widths = _widths(self.file(bold))
            return self.size * sum(widths.get(character, 1.2) for character in text)
        ems = sum(_DEFAULT_WIDTHS.get(c, 0.64 if c.isascii() else 1.05) for c in text)
        return self.size * ems * (1.16 if bold else 1.0)

    def wrapped(self, text: str, width: float, bold: bool = False) -> list[str]:
        """Breaks `text` into lines: after commas if it can, else between words or within them."""
        parts = [text]
        for boundary in ("(?<=[,;] )", "(?<= )", ""):
            parts = [
                piece
                for part in parts
                for piece in (
                    re.split(boundary, part) if self.width(part.rstrip(), bold) > width else [part]
                )
            ]
        lines = [""]
        for part in parts:
            if self.width((lines[-1] + part).rstrip(), bold) > width:
                lines.append("")
            lines[-1] += part
        return [line.strip() for line in lines if line.strip()]

    def embedded(self, characters: str, bold: bool) -> str:
        """A CSS rule that holds these characters of the chosen font, for viewers that lack it."""
        subset = pictures_module("fontTools.subset", "font=")
        font, subsetter, file = _opened(self.file(bold)), subset.Subsetter(), io.BytesIO()
        subsetter.options.drop_tables += ["FFTM", "meta"]  # it would log that it drops them
        subsetter.populate(text=characters)
        subsetter.subset(font)
        font.save(file)
        return (
            f"@font-face{{font-family:'{self.family}';font-weight:{'bold' if bold else 'normal'};"
            f"src:url(data:font/ttf;base64,{base64.b64encode(file.getvalue()).decode()})}}"
        )


def typeface(font: object, font_size: object, width: object) -> Typeface:
    """Checks these three options of a drawing, and finds its font."""
    if isinstance(width, bool) or not isinstance(width, int | float) or not 200 <= width <= 20_000:
        raise PiperError(
            f"width is a number of points from 200 to 20,000, not {printing.brief(width)}."
        )
    if font_size is None:
        font_size = 7 if width < 360 else 8 if width < 600 else 10
    if not isinstance(font_size, int | float) or not 4 <= font_size <= width / 20:
        raise PiperError(
            f"At a width of {width:g}, font_size is a number of points from 4 to {width / 20:g}, "
            f"not {printing.brief(font_size)}."
        )
    if font is None:
        return Typeface(font_size)
    if not isinstance(font, str | os.PathLike):
        raise PiperError(
            f"font is the name of a family or the path of a font file, not {printing.brief(font)}."
            "\nIts size goes in font_size."
        )
    if str(font).lower().endswith(_FONT_SUFFIXES):
        regular = bold = str(path_of(font).resolve())
    else:
        regular, bold = _installed(str(font))
    # The name goes between quotes into CSS, within XML.
    family = re.sub(r"[^\w .-]", "", _opened(regular)["name"].getBestFamilyName() or "")
    return Typeface(font_size, family or "unnamed", regular, bold)


def _installed(family: str) -> tuple[str, str]:
    """Returns the files of a family's regular and bold faces."""
    fonts = pictures_module("matplotlib.font_manager", "font=")
    names = sorted(fonts.get_font_names())
    if family.lower() not in (*_GENERIC_FAMILIES, *map(str.lower, names)):
        similar = difflib.get_close_matches(family, names, n=4, cutoff=0.4)
        choices = ", ".join(map(repr, [*similar, *_GENERIC_FAMILIES]))
        raise PiperError(
            f"The font {printing.brief(family)} is not among those that matplotlib has found."
            f"\nGive the path of its .ttf or .otf file, or another family, such as {choices}."
        )
    regular, bold = (
        fonts.findfont(
            fonts.FontProperties(family=[family], weight=weight), fallback_to_default=False
        )
        for weight in ("normal", "bold")
    )
    return regular, bold


def _opened(file: str) -> Any:
    fonts = pictures_module("fontTools.ttLib", "font=")
    try:
        # matplotlib's paths know which face of a collection they mean.
        return fonts.TTFont(file, fontNumber=getattr(file, "face_index", 0), recalcTimestamp=False)
    except (OSError, fonts.TTLibError) as error:
        reason = error.strerror if isinstance(error, OSError) else error
        raise PiperError(f"The font {file} cannot be read: {reason}.") from error


@cache
def _widths(file: str) -> dict[str, float]:
    """The width of each character that the font has, in ems."""
    font = _opened(file)
    em, metrics = font["head"].unitsPerEm, font["hmtx"]
    return {chr(code): metrics[glyph][0] / em for code, glyph in (font.getBestCmap() or {}).items()}
