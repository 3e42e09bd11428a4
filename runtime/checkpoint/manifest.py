"""`checkpoint.json`: it names every file of a checkpoint, so replacing it is what makes a save count."""

import json
import operator
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError

from piper.errors import CheckpointError
from piper.frontends.state.shard_spec import FlatShard, ShardMetadata
from piper.ir.regions import Array
from piper.runtime.checkpoint import tensors, values
from piper.runtime.checkpoint.tensors import SafetensorsArray, StoredTensor
from piper.util import io

NAME = "checkpoint.json"
FORMAT, VERSION = "piper checkpoint", 3
VALUE = "value/"
"""Goes before the keys of the arrays inside `extra` and the like."""

_FIELDS = {"step_count": int, "seed": int, "extra": list, "optimizers": dict, "files": dict}
_pinned: ContextVar[Mapping[Path, Any] | None] = ContextVar("piper checkpoints", default=None)


class WrittenFile(NamedTuple):
    """A safetensors file that a save has written, as the manifest lists it."""

    nbytes: int
    checksum: int
    shards: Mapping[str, ShardMetadata]
    """By the names of their tensors in the file."""


def by_tensor_name(shards: Iterable[ShardMetadata]) -> dict[str, ShardMetadata]:
    """The shards of one file, by the names of their tensors in it."""
    return {s.key if s.row is None else f"{s.key}[{s.row}]": s for s in shards}


def write_shards(path: Path, contents: Mapping[ShardMetadata, torch.Tensor]) -> WrittenFile:
    names = by_tensor_name(contents)
    tensors.write(path, {name: contents[shard] for name, shard in names.items()})
    return WrittenFile(path.stat().st_size, tensors.checksum(path), names)


def text_of(files: Mapping[str, WrittenFile], **fields: Any) -> str:
    """Returns the manifest of a checkpoint with these files and further fields."""
    arrays: dict[str, Any] = {}
    for file, written in files.items():
        for name, shard in written.shards.items():
            whole = {"dtype": shard.whole.dtype, "shape": shard.whole.shape, "pieces": []}
            entry = {"file": file, "tensor": name, **_shard_to_json(shard)}
            arrays.setdefault(shard.key, whole)["pieces"].append(entry)
    listed = {name: {"bytes": f.nbytes, "crc32": f.checksum} for name, f in files.items()}
    contents = {"format": FORMAT, "version": VERSION, **fields, "files": listed, "arrays": arrays}
    return json.dumps(contents | {"crc32": _checksum(contents)}, indent=1, allow_nan=False)


def _checksum(contents: Mapping[str, Any]) -> int:
    return zlib.crc32(json.dumps(contents, sort_keys=True).encode())


def _shard_to_json(shard: ShardMetadata) -> dict[str, Any]:
    """Says where a shard lies in its array: a row, ranges `along` an axis, and flat `elements`."""
    place: dict[str, Any] = {} if shard.row is None else {"row": shard.row}
    if shard.row_axis:
        place["row_axis"] = shard.row_axis
    flat = shard.piece
    if flat and flat.held:
        _, axis, indices = flat.held
        place |= {"axis": axis, "along": _ranges(indices)}
    if flat:
        place["elements"] = [flat.elements.start, flat.elements.stop]
    return place


def _ranges(indices: Iterable[int]) -> list[list[int]]:
    """Returns the start and stop of each run of consecutive indices."""
    ranges: list[list[int]] = []
    for index in indices:
        if ranges and ranges[-1][1] == index:
            ranges[-1][1] += 1
        else:
            ranges.append([index, index + 1])
    return ranges


def _shard_from_json(key: str, array: Array, place: Mapping[str, Any]) -> ShardMetadata:
    shard = ShardMetadata(key, array, place.get("row"), row_axis=place.get("row_axis", 0))
    held = None
    if "axis" in place:
        runs = [range(*run) for run in place["along"]]
        if sum(map(len, runs)) > shard.shape[place["axis"]]:
            raise ValueError(f"a piece of {key} is larger than the array")
        held = shard.shape, place["axis"], tuple(index for run in runs for index in run)
    piece = FlatShard(0, range(*place["elements"]), held) if "elements" in place else None
    return shard._replace(piece=piece)


@contextmanager
def interpreting(folder: Path) -> Iterator[None]:
    """Reports a manifest that does not hold what the block expects as damaged."""
    try:
        yield
    except (
        OSError, SafetensorError, ArithmeticError, AttributeError, LookupError, MemoryError,
        RuntimeError, TypeError, ValueError,
    ) as error:  # fmt: skip
        reason = f"{type(error).__name__}: {str(error)[:200]}"
        if isinstance(error, RecursionError):
            reason = "it is nested too deeply"
        raise CheckpointError(
            f"The checkpoint is damaged: {folder / NAME} cannot be read: {reason}.\n"
            "Nothing was loaded."
        ) from None


class Manifest:
    """A checkpoint's parsed manifest: its arrays by key, and where in the files each lies."""

    def __init__(self, folder: Path, contents: Mapping[str, Any]) -> None:
        self.folder, self.contents = folder, contents
        self.arrays: dict[str, Array] = {}
        self.stored: dict[str, SafetensorsArray] = {}
        with interpreting(folder):
            for field, kind in _FIELDS.items():
                if not isinstance(contents[field], kind):
                    raise TypeError(f"{field} is no {kind.__name__}")
            self.island_notes = contents["islands"] if contents["version"] > 1 else []
            """For each island but the first: its optimizers' state other than arrays, encoded."""
            if not isinstance(self.island_notes, list):
                raise TypeError("islands is no list")
            self.files = list(contents["files"])
            self._sizes = {name: int(file["bytes"]) for name, file in contents["files"].items()}
            for key, listed in contents["arrays"].items():
                self._add(key, listed)

    @property
    def islands(self) -> int:
        return len(self.island_notes) + 1

    def _add(self, key: str, listed: Mapping[str, Any]) -> None:
        shape = tuple(map(operator.index, listed["shape"]))
        array = Array(shape, listed["dtype"], getattr(torch, listed["dtype"]).itemsize)
        if array.nbytes > sum(self._sizes[place["file"]] for place in listed["pieces"]):
            raise ValueError(f"{key} is larger than its files")
        entries = []
        for place in listed["pieces"]:
            path = str((self.folder / place["file"]).absolute())
            entries.append(StoredTensor(path, place["tensor"], _shard_from_json(key, array, place)))
        self.arrays[key], self.stored[key] = array, SafetensorsArray(tuple(entries))

    def decode(self, data: Any, native: Callable[[torch.Tensor], Any]) -> Any:
        """Decodes a value of the manifest, such as `extra`, and reads the arrays within it."""
        with interpreting(self.folder):
            return values.decode(
                data, lambda k: self.stored[k].read(ShardMetadata(k, self.arrays[k])), native
            )

    def verify(self, files: Iterable[str]) -> None:
        """Refuses the checkpoint if any of these files is not as the manifest says."""
        entries = defaultdict(list)
        for stored in self.stored.values():
            for entry in stored.entries:
                entries[entry.path].append(entry)

        def problem(name: str) -> str | None:
            path, wanted = self.folder / name, self.contents["files"][name]
            try:
                size = path.stat().st_size
                if size != wanted["bytes"]:
                    return f"{path} has {size:,} bytes, not {wanted['bytes']:,}"
                if tensors.checksum(path) != wanted["crc32"]:
                    return f"{path} has changed"
            except OSError as error:
                return f"{path} cannot be read ({error.strerror})"
            missing = tensors.missing_from(path, entries[str(path.absolute())])
            return f"{path} does not hold {missing[0]} as {NAME} says" if missing else None

        with interpreting(self.folder), ThreadPoolExecutor(4) as threads:
            damage = next(filter(None, threads.map(problem, files)), None)
            if damage:
                raise CheckpointError(f"The checkpoint is damaged: {damage}.\nNothing was loaded.")


@contextmanager
def pinned(contents: Mapping[Path, Any]) -> Iterator[None]:
    """Inside the block, `read` gives these contents for these folders, whatever is saved meanwhile."""
    token = _pinned.set(contents)
    try:
        yield
    finally:
        _pinned.reset(token)


def read(folder: Path) -> Manifest:
    """Reads the manifest in `folder`, and checks its format, version and checksum."""
    if contents := (_pinned.get() or {}).get(folder):
        return Manifest(folder, contents)
    path = folder / NAME
    with interpreting(folder):
        try:
            contents = json.loads(path.read_bytes())
        except (FileNotFoundError, NotADirectoryError):
            raise CheckpointError(
                f"There is no checkpoint in {folder}: it has no {NAME}.\n"
                "For files that hold weights only, use launch(plan, weights=)."
            ) from None
        except PermissionError as error:
            raise CheckpointError(f"{path} cannot be read: {error.strerror}.") from None
        contents = io.checked(contents, path, FORMAT, VERSION, CheckpointError, oldest=1)
        if contents.pop("crc32", None) != _checksum(contents):
            raise CheckpointError(
                f"The checkpoint is damaged: {path} has changed.\nNothing was loaded."
            )
    return Manifest(folder, contents)
