"""Gets Perfetto to draw slices in the colours of the charts.

A trace cannot name a colour. Perfetto hashes a slice's correlation id, or without one its name, to a
hue and a lightness in HSLuv (`ui/src/components/colorizer.ts`). So this looks for an id that hashes
close to the colour wanted. The ids have no digits, which some versions drop before they hash.
"""

import math
from functools import cache
from itertools import product
from string import ascii_lowercase

import numpy as np
from numpy.typing import NDArray

_LIGHTNESSES = range(40, 80)
_BROWN, _BROWN_DARKER_BY = 60, 30
"""All of Perfetto's colours are saturated, so a grey becomes a darker colour of this hue."""
_XYZ_OF_RGB = np.array(
    [[0.4124, 0.3576, 0.1805], [0.2126, 0.7152, 0.0722], [0.0193, 0.1192, 0.9505]]
)


@cache
def correlation_id(colour: str) -> str:
    """Returns an id whose slices Perfetto draws as near as it can to a colour such as "#a6cbf0"."""
    hue, lightness = hue_and_lightness(colour)
    if colour[1:3] == colour[3:5] == colour[5:7]:
        hue, lightness = _BROWN, lightness - _BROWN_DARKER_BY
    ids, hues, lightnesses = _candidates()
    turn = (hues - hue + 180) % 360 - 180
    shade = lightnesses - min(lightness, _LIGHTNESSES[-1])
    return ids[int(np.hypot(turn, 2 * shade).argmin())]


def hue_and_lightness(colour: str) -> tuple[float, float]:
    """Returns a colour's hue in degrees and its lightness from 0 to 100, in CIELUV and so in HSLuv."""
    rgb = np.array(list(bytes.fromhex(colour[1:]))) / 255
    linear = np.where(rgb > 0.04045, ((rgb + 0.055) / 1.055) ** 2.4, rgb / 12.92)
    xyz = _XYZ_OF_RGB @ linear
    u, v = _chromaticity(xyz) - _chromaticity(_XYZ_OF_RGB.sum(axis=1))
    return math.degrees(math.atan2(v, u)) % 360, 116 * math.cbrt(xyz[1]) - 16


def _chromaticity(xyz: NDArray[np.float64]) -> NDArray[np.float64]:
    x, y, z = xyz.tolist()
    scale = x + 15 * y + 3 * z
    return np.array([4 * x / scale, 9 * y / scale])


@cache
def _candidates() -> tuple[list[str], NDArray[np.int64], NDArray[np.int64]]:
    """Returns some thousands of ids, and the hue and the lightness that Perfetto gives to each."""
    ids = [f"colour {''.join(letters)}" for letters in product(ascii_lowercase, repeat=3)]
    hues = _hashes(ids) % 360
    lightnesses = _hashes([f"{each}x" for each in ids]) % len(_LIGHTNESSES) + _LIGHTNESSES.start
    return ids, hues, lightnesses


def _hashes(texts: list[str]) -> NDArray[np.int64]:
    """Hashes texts of one length as Perfetto does.

    That is FNV-1a with 28 bits of its usual start, and with products rounded as JavaScript's are.
    """
    state = np.full(len(texts), 0x011C9DC5, np.int32)
    for characters in np.frombuffer("".join(texts).encode(), np.uint8).reshape(len(texts), -1).T:
        state = ((state ^ characters) * 16777619.0).astype(np.int64).astype(np.int32)
    return np.abs(state.astype(np.int64))
