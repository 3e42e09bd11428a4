"""Reads what `launch`'s `weights` names for one part: files, models on the hub and saved adapters."""

import os
from collections.abc import Mapping, Sequence, Set
from pathlib import Path
from typing import Any

from piper.errors import CheckpointError, LaunchError
from piper.frontends.state.file_layout import ADAPTER_CONFIG, Adapters, FileLayout
from piper.runtime.checkpoint import hub, matching, unread, weight_files
from piper.runtime.checkpoint.file_tensors import FileTensors
from piper.runtime.checkpoint.state_source import LazyArray, in_memory
from piper.util import io, printing
from piper.util.source_info import warn

Location = str | os.PathLike[str]


def locations_in(weights: Any) -> list[Location]:
    """All the paths and names in `launch`'s `weights`."""
    if isinstance(weights, Mapping):
        weights = list(weights.values())
    if isinstance(weights, list | tuple):
        return [location for each in weights for location in locations_in(each)]
    return [weights] if isinstance(weights, str | os.PathLike) else []


class WeightSources:
    """The weights that files give to the part with this prefix. Keep it until they have been read."""

    def __init__(
        self, layout: FileLayout, empty: Set[str], prefix: str, file_prefixes: Sequence[str]
    ) -> None:
        """`empty` are the keys of the arrays for which the model has no values."""
        self.layout, self._empty = layout, empty
        self._prefix, self._file_prefixes = prefix, file_prefixes
        self.values: dict[str, LazyArray] = {}
        self.restored: set[str] = set()
        """The keys that a saved adapter has given."""
        self.base_name: str | None = None
        """The folder or the name of the pretrained model that was read."""
        self._files: list[FileTensors] = []
        self._warnings: list[str] = []

    def read(self, given: Any) -> None:
        """Reads a location, a list of them, or a dict of either by the paths of submodules."""
        unnamed = self._absent(self.layout)
        for path, locations in given.items() if isinstance(given, Mapping) else [("", given)]:
            listed = locations if isinstance(locations, list | tuple) else [locations]
            if not listed or not all(isinstance(each, str | os.PathLike) for each in listed):
                raise LaunchError(
                    f"weights is a path, a name on the hub or a function, not {type(given).__name__}.\n"
                    "It may also be a list of paths and names, or a dict of those by the names of "
                    "submodules or of the parts of compose."
                )
            layout = self.layout.within(path) if path else self.layout
            for location in listed:
                self._read_location(location, layout)
            self._check_absent(" + ".join(map(str, listed)), layout)
            unnamed = [key for key in unnamed if key not in layout.names]
        if fresh := [key for key in unnamed if key in self._empty]:
            warn(
                f"weights= names no files for {printing.some(fresh)}, so they are newly initialised."
            )
        for message in self._warnings:
            warn(message)

    def _read_location(self, location: Location, layout: FileLayout) -> None:
        path = hub.locate(location, layout.may_be_on_hub)
        if path.name in weight_files.ADAPTER_FILES and (path.parent / ADAPTER_CONFIG).exists():
            path = path.parent
        if (path / ADAPTER_CONFIG).exists() and layout.adapters():
            self._read_adapter(path, layout)
            return
        if path.is_dir():
            unread.check_no_adapter(path, {file.absolute() for file in weight_files.files_in(path)})
        self._read_files(location, path, layout)

    def _read_files(self, location: Location, path: Path, layout: FileLayout) -> None:
        self._files.append(files := FileTensors(path))
        found = matching.find(files, layout, self._file_prefixes, self._prefix)
        if found.misfits:
            raise CheckpointError(next(iter(found.misfits.values())))
        if not found.weights:
            raise LaunchError(
                f"{location} has none of the model's weights, such as "
                f"{self._prefix}{next(iter(layout.arrays), '')}.\nUse the files of this model."
            )
        self.values |= found.weights
        self.restored -= found.weights.keys()
        self._warnings += found.warnings
        suits_from_pretrained = files.kind == "pretrained" and path.is_dir()
        if layout is self.layout and (suits_from_pretrained or not layout.may_be_on_hub):
            self.base_name = str(path.absolute() if os.path.exists(location) else location)

    def _read_adapter(self, folder: Path, layout: FileLayout) -> None:
        """Reads a saved adapter, and before it the base that it names, unless the model has one."""
        if len(layout.adapters()) > 1:
            raise LaunchError(
                f"{folder} holds one adapter, but each of {printing.some(list(layout.adapters()))} has "
                "its own.\nGive weights= a dict by those names."
            )
        (adapters,) = layout.adapters().values()
        has_own_base = bool(weight_files.files_in(folder))
        tensors = adapters.read(folder)
        if has_own_base:
            self._read_files(folder, folder, layout)
        elif self._lacks_base(adapters):
            self._read_base_of(folder, layout)
        self.values |= in_memory(tensors)
        self.restored |= tensors.keys()

    def _lacks_base(self, adapters: Adapters) -> bool:
        keys = adapters.base_keys
        return not self._empty.isdisjoint(keys) and self.values.keys().isdisjoint(keys)

    def _read_base_of(self, folder: Path, layout: FileLayout) -> None:
        name = io.read_json(folder / ADAPTER_CONFIG).get("base_model_name_or_path")
        repair = f"Give both: weights=[base, {str(folder)!r}]."
        if not name:
            raise LaunchError(
                f"The adapter in {folder} names no base, and the model has none.\n{repair}"
            )
        try:
            path = hub.locate(name, bare_names=True)
        except CheckpointError as error:
            raise CheckpointError(f"The adapter's base {error}\n{repair}") from error
        self._read_files(name, path, layout)

    def _absent(self, layout: FileLayout) -> list[str]:
        """The weights that belong in files but have not been read, other than those of adapters."""
        of_adapters = {key for each in layout.adapters().values() for key in each.keys}
        return [key for key in layout.names if key not in self.values and key not in of_adapters]

    def _check_absent(self, given: str, layout: FileLayout) -> None:
        """Refuses files that lack weights, unless the model has values for those or may make them."""
        adapters = layout.adapters().values()
        absent = self._absent(layout)
        empty = [key for key in absent if key in self._empty]
        heads = layout.new_heads(empty)
        if lacking := [key for key in empty if key not in heads]:
            raise LaunchError(
                f"{given} lacks {printing.some(lacking)}, for which the model has no values either."
                "\nGive those real tensors before capture, or use the files of this model."
            )
        used = {key for each in adapters for key in each.base_keys}
        if heads := [key for key in heads if not self.restored or key in used]:
            warn(f"{given} lacks {printing.some(heads)}, so they are newly initialised.")
        kept = [key for key in absent if key not in self._empty]
        if kept and self._files:
            warn(f"{given} lacks {printing.some(kept)}, so the model's own values are used.")
