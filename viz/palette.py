"""One colour for each activity, in every view. All carry dark text, on a light or a dark page."""

from piper.timelines.critical_path import ELSEWHERE, HELD, OVERHEAD

INK = "#1c1c1c"
ACCENT = "#e0245e"

ACTIVITIES = {
    "F": "#a6cbf0",
    "B": "#a9dca2",
    "BI": "#9fe0cd",
    "BW": "#e3f0a8",
    "update": "#d7c6ee",
    "transfer": "#f5cb0a",
    "all_reduce": "#e2601c",
    "reduce_scatter": "#169470",
    "all_gather": "#8a6ff0",
    "all_to_all": "#ff8cbe",
    "shift": "#d99a1e",
    "rule": "#c4bd97",
    "offload": "#3fe0e0",
    "reload": "#2f9ff0",
    "collective": "#a67c51",
    "copy": "#8ca3b6",
}
"""Compute is pale and communication is strong. The first five kinds of communication, which are
the common ones, stay apart under each of the three kinds of colour blindness."""
SECOND_STAGE = {"F": "#6fa6de", "B": "#6fbb72", "BI": "#58bfa3", "BW": "#bdd45f"}
"""For every other stage of a device that has several."""
IDLE = "#ececec"
WAITS = {ELSEWHERE: "#b4b4b4", OVERHEAD: "#dcdcdc"}
HELD_LAUNCH = "#d8b8a8"
CAUSES = {
    "compute": ACTIVITIES["F"],
    "matmuls": ACTIVITIES["F"],
    "small matmuls": "#cfe3f7",
    "wide matmuls": "#cfe3f7",
    "memory": ACTIVITIES["BI"],
    "contention": "#f2c9a0",
    "recomputation": ACTIVITIES["BW"],
    "update": ACTIVITIES["update"],
    "host": WAITS[OVERHEAD],
    "pipeline bubble": WAITS[ELSEWHERE],
    "uneven stages": "#c9c9b0",
    "uneven replicas": "#c9c9b0",
    "held launch": HELD_LAUNCH,
}
"""By the cause of a finding. Exposed communication has the colour of its kind."""
MEMORY = {
    "weights": "#8da0cb",
    "gradients": "#66c2a5",
    "optimizer": "#b9a2d8",
    "activations": "#fca97f",
    "communication": "#ffd92f",
    "workspace": "#e5c494",
    "other": "#b4b4b4",
}


def of_wait(cause: str) -> str:
    """The colour of one of the causes in `Timeline.idle`."""
    return HELD_LAUNCH if cause.startswith(HELD) else (WAITS | ACTIVITIES)[cause]


def ink_on(colour: str) -> str:
    """The colour for text on a fill of `colour`, which is given as "#rrggbb"."""
    red, green, blue = bytes.fromhex(colour[1:])
    return INK if 0.299 * red + 0.587 * green + 0.114 * blue > 110 else "#ffffff"


def shaded(colour: str) -> str:
    """A darker shade of `colour`, or a lighter one if it is dark already."""
    towards = 0 if ink_on(colour) == INK else 255
    return "#" + bytes((3 * part + towards) // 4 for part in bytes.fromhex(colour[1:])).hex()
