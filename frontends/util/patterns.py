"""Patterns over dotted paths: `*` is one element, or part of one, and `**` any number."""

import difflib
from collections.abc import Iterable, Mapping, Sequence
from fnmatch import fnmatchcase

from piper.errors import CaptureError
from piper.ir.tags import check_tag
from piper.util import printing

Patterns = str | Sequence[str]


def matches(pattern: str, path: str) -> bool:
    """Whether a pattern stands for all of a dotted path."""
    given = path.split(".")
    ends = [0]  # how many elements of the path the pattern so far can stand for, in rising order
    for wanted in pattern.split("."):
        if wanted == "**":
            ends = list(range(ends[0], len(given) + 1))
        else:
            ends = [end + 1 for end in ends if end < len(given) and fnmatchcase(given[end], wanted)]
        if not ends:
            return False
    return ends[-1] == len(given)


def as_list(patterns: object, what: str) -> list[str]:
    listed = [patterns] if isinstance(patterns, str) else patterns
    if not isinstance(listed, Sequence) or not all(isinstance(each, str) for each in listed):
        raise CaptureError(f"{what} takes a pattern or a list of them, not {patterns!r}.")
    return list(listed)


def match_tags(tags: Mapping[str, Patterns], paths: Iterable[str]) -> dict[str, list[str]]:
    """Resolves the patterns of `capture(..., tags=)` into the tags of each module.

    Where a module and its child both match, the outer one is tagged. A pattern that matches no module
    raises a `CaptureError`.

    Args:
        tags: A pattern, or a list of them, for each tag.
        paths: The dotted path of every module of the model.

    Example:
        >>> import piper
        >>> piper.frontends.match_tags({"LAYER": "blocks.*"}, ["embed", "blocks.0", "blocks.0.mlp"])
        {'blocks.0': ['LAYER']}
    """
    paths = [path for path in paths if path]
    tagged: dict[str, list[str]] = {}
    for tag, patterns in tags.items():
        check_tag(tag, CaptureError)
        matched: dict[str, None] = {}
        for pattern in as_list(patterns, f"tags[{tag!r}]"):
            hits = [path for path in paths if matches(pattern, path)]
            if not hits:
                alike = difflib.get_close_matches(pattern, paths, n=4, cutoff=0.3) or paths
                raise CaptureError(
                    f"The pattern {pattern!r} for the tag {tag} matches no module.\n"
                    + (f"The model has, for example, {printing.some(alike)}." if paths else "")
                )
            matched.update(dict.fromkeys(hits))
        for path in matched:
            elements = path.split(".")
            if not any(".".join(elements[:n]) in matched for n in range(1, len(elements))):
                tagged.setdefault(path, []).append(tag)
    return tagged


def never_called(tag: str, tagged: Mapping[str, Sequence[str]]) -> CaptureError:
    paths = [path for path, tags in tagged.items() if tag in tags]
    return CaptureError(
        f"The tag {tag} matches {printing.some(paths)}, which the loss never calls.\n"
        f"For the layers in a list, use a pattern such as '{paths[0]}.*'."
    )


def within(pattern: str, path: str) -> bool:
    """Whether `path` matches, or lies under something that does."""
    return matches(f"{pattern}.**", path)


def match_weights(trainable: object, names: Sequence[str]) -> set[str]:
    """The names that the patterns of `trainable=` choose. A pattern that matches none is refused."""
    chosen: set[str] = set()
    for pattern in as_list(trainable, "trainable"):
        matched = {name for name in names if within(pattern, name)}
        if not matched:
            raise CaptureError(
                f"trainable={pattern!r} matches no weight.\n"
                f"The model has, for example, {printing.some(names)}."
            )
        chosen |= matched
    return chosen
