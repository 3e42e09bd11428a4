"""The words that all views use, and the cleaning of text that comes from a model or a trace."""

from piper.timelines.critical_path import HELD, OVERHEAD


def spoken(activity: str) -> str:
    """Spells an activity as prose does: "all-reduce" for "all_reduce"."""
    return activity.replace("_", "-")


def waiting(cause: str) -> str:
    """Words one of the causes in `Timeline.idle`, as in "waiting for all-reduce"."""
    if cause == OVERHEAD or cause.startswith(HELD):
        return spoken(cause)
    return f"waiting for {spoken(cause)}"


def printable(text: str, most: int = 200) -> str:
    """Cuts `text` short and blanks its control characters, which are no XML and would steer a
    terminal."""
    shown = "".join(character if character.isprintable() else " " for character in text[:most])
    return f"{shown}..." if len(text) > most else shown
