"""Finds the traces among the paths that a user gave, and reads each by its format."""

import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import cast

from piper.errors import PiperError
from piper.profiling.traces import jax_profiler, torch_profiler, xplane
from piper.profiling.traces.work import TraceFile
from piper.util import io, printing
from piper.util.limits import listed
from piper.util.source_info import warn

File = str | os.PathLike[str]

_XPLANE, _XLA_JSON, _PERFETTO = ".xplane.pb", ".trace.json.gz", "perfetto_trace.json.gz"
_SESSIONS = ("plugins/profile/*", "profile/*", "*")
"""Where `jax.profiler` has a folder for each session, seen from the log folder and those within it.
torchtitan has one for each profiled iteration."""
_IN_SESSION = (_XPLANE, "trace.json", "trace.json.gz")


def find(paths: File | Iterable[File]) -> list[Path]:
    """Returns the traces that these files and folders stand for, with one format of each."""
    several = isinstance(paths, Iterable) and not isinstance(paths, str)
    given = listed(cast(Iterable[File], paths), PiperError) if several else [paths]
    files: list[Path] = []
    for item in given:
        if not isinstance(item, str | os.PathLike):
            raise PiperError(f"from_trace takes paths, not {type(item).__name__}.")
        path = io.path_of(item)
        files += _in_folder(path) if os.path.isdir(path) else [path]
    if not files:
        raise PiperError("from_trace was given no file.")
    return [path for path in files if not _is_export_of_another(path, files)]


def _traces_in(folder: Path, *endings: str) -> list[Path]:
    return sorted(path for ending in endings for path in folder.glob(f"[!.]*{ending}"))


def _in_natural_order(path: Path) -> str:
    """A key by which iteration_90 comes before iteration_100."""
    return re.sub(r"\d+", lambda number: number[0].zfill(20), path.name)


def _in_folder(folder: Path) -> list[Path]:
    """Returns a folder's own traces or, if it is a log folder, those of its last session."""
    own = _traces_in(folder, ".json", ".json.gz", _XPLANE)
    if any("trace" in path.name or path.name.endswith(_XPLANE) for path in own):
        return own
    for pattern in _SESSIONS[:1] if own else _SESSIONS:
        inner = sorted(folder.glob(pattern), key=_in_natural_order)
        if sessions := [each for each in inner if _traces_in(each, *_IN_SESSION)]:
            *earlier, last = sessions
            if earlier:
                warn(
                    f"{folder} has {len(sessions)} sessions, and only the last is read: {last.name}. "
                    f"To read another ({printing.some([each.name for each in earlier])}), give its "
                    "folder. If they are of several hosts, give a list of their folders."
                )
            return _traces_in(last, *_IN_SESSION)
    if not own:
        raise PiperError(
            f"The folder {folder} has no .json, .json.gz or .xplane.pb file, and no session of "
            "jax.profiler."
        )
    return own


def _is_export_of_another(path: Path, files: Sequence[Path]) -> bool:
    """Whether `path` is one of the JSON files that JAX derives from another of the `files`."""
    if path.name == _PERFETTO:
        beside = (other.name for other in files if other.parent == path.parent)
        return any(name.endswith((_XPLANE, _XLA_JSON)) for name in beside)
    host = path.name.removesuffix(_XLA_JSON)
    return host != path.name and path.with_name(host + _XPLANE) in files


def read_file(path: Path) -> TraceFile:
    """Reads a trace of either profiler. Refuses one that is damaged, or that has no work."""
    try:
        file = _parse(path)
    except (LookupError, TypeError, ValueError, AttributeError, OverflowError) as error:
        raise PiperError(f"{path} is damaged: {type(error).__name__}: {error}") from error
    if not file.work:
        caveats = "".join(f"\nNote that {caveat.text}." for caveat in list(file.caveats)[:4])
        raise PiperError(
            f"{path} has no kernels or operators of torch.profiler or jax.profiler.\n"
            f"It is another profiler's trace, or nothing ran while it was recorded.{caveats}"
        )
    return file


def _parse(path: Path) -> TraceFile:
    if path.name.removesuffix(".gz").endswith(".pb"):
        return jax_profiler.read_profile(path, xplane.from_xplane(io.read(path)))
    trace = io.read_json(path)
    if isinstance(trace, dict) and trace.get("format") == "piper timeline":
        raise PiperError(f"{path} is a timeline of Piper's.\nRead it with Timeline.load.")
    if not isinstance(trace, dict) or not isinstance(trace.get("traceEvents"), list):
        raise PiperError(
            f"{path} is no trace of torch.profiler or jax.profiler: it has no traceEvents."
        )
    if xplane.is_xlas(trace["traceEvents"]):
        return jax_profiler.read_profile(path, xplane.from_json(trace["traceEvents"]))
    return torch_profiler.read_trace(path, trace)
