"""Orders for the stages, placement and microbatches that a graph already has.

Each is written on the public interface alone, as a schedule of your own would be.
"""

from piper.schedules.auto_schedule.search import auto
from piper.schedules.classic import gpipe, interleaved, layer_major, one_f_one_b
from piper.schedules.dual import dualpipe, dualpipe_v
from piper.schedules.zero_bubbles import zero_bubble, zero_bubble_h2, zero_bubble_v

__all__ = [
    "NAMES",
    "auto",
    "dualpipe",
    "dualpipe_v",
    "gpipe",
    "interleaved",
    "layer_major",
    "one_f_one_b",
    "zero_bubble",
    "zero_bubble_h2",
    "zero_bubble_v",
]

NAMES = tuple(name for name in __all__ if name not in ("NAMES", "auto"))
"""Those that need no argument, and so can be given to `recipe` by name."""
