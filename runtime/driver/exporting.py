"""Exports a run's weights: rank 0 gathers them, and writes them one file at a time."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, TypeVar

import torch

from piper.errors import PiperError
from piper.frontends.captured.model import CapturedModel
from piper.frontends.state import expressions
from piper.frontends.state.expressions import NamedTensor
from piper.frontends.state.file_layout import CONFIGURATIONS, Adapters, ExportContents, FileLayout
from piper.frontends.state.shard_spec import ShardMetadata
from piper.runtime.checkpoint import hub, locks, matching, weight_files
from piper.runtime.checkpoint.file_tensors import FileTensors
from piper.runtime.checkpoint.state_source import StateSource, changing_keys
from piper.runtime.checkpoint.tensors import StoredArray, writing
from piper.runtime.control.pool import WorkerPool
from piper.runtime.driver.state_transfer import StateTransfer
from piper.util import printing
from piper.util.source_info import warn

BASE_FOLDER = "base_model"
"""Within an adapter's export, for a base that is in no other files."""

T = TypeVar("T")


def export(state: StateTransfer, folder: Path, base_name: str | None) -> None:
    """`base_name` is the pretrained model that the run has read its first weights from, if any."""
    model = state.model
    layout = None if model.parts[0].prefix else model.parts[0].part.keeper.file_layout()
    with state.staged("export", optimizer=False) as source, ExitStack() as held:
        exporter = _Exporter(state.workers, source, folder)

        def lock_folder() -> None:
            # Files are replaced one by one, so other exports and launches from here must wait.
            folder.mkdir(parents=True, exist_ok=True)
            held.enter_context(locks.holding(folder, exclusive=True))

        exporter.on_rank_0(lock_folder)
        if layout and (adapters := layout.adapters().get("")):
            trained = changing_keys(model) | set(adapters.changed_keys)
            base = _Base(base_name or adapters.base_name, layout)
            exporter.write_adapters(adapters, base, [k for k in adapters.base_keys if k in trained])
        else:
            exporter.write_model(layout.export() if layout else _composed(model), folder)


def _composed(model: CapturedModel) -> ExportContents:
    """The parts' weights under their prefixes. A composed model has no one configuration."""
    tensors = {}
    for named in model.parts:
        layout = named.part.keeper.file_layout()
        for key in layout.names:
            tensors[named.prefix + key] = NamedTensor(named.prefix + key, layout.arrays[key].shape)
    return ExportContents(tensors, lambda folder: None)


class _Base:
    """The files of the pretrained model under some adapters. Only rank 0 opens them."""

    def __init__(self, name: str | None, layout: FileLayout) -> None:
        self.name, self._layout, self._weights = name, layout, dict[str, StoredArray]()

    def open(self) -> Path | None:
        """Returns their folder, or None if this machine has no such files."""
        if not self.name:
            return None
        try:
            self._files = FileTensors(hub.locate(self.name, bare_names=True, download=False))
            self._weights = matching.find(self._files, self._layout).weights
        except PiperError:
            return None
        return self._files.path.resolve() if self._weights else None

    def differing(self, arrays: Mapping[str, torch.Tensor]) -> list[str]:
        """The keys of the arrays that the files do not give."""

        def is_in_files(key: str) -> bool:
            whole = ShardMetadata(key, self._layout.arrays[key])
            return key in self._weights and torch.equal(self._weights[key].read(whole), arrays[key])

        return [key for key in arrays if not is_in_files(key)]


class _Exporter:
    """One export of `source`. All ranks call its methods together."""

    def __init__(self, workers: WorkerPool, source: StateSource, folder: Path) -> None:
        self._workers, self._source, self._folder = workers, source, folder

    def on_rank_0(self, function: Callable[..., T], *arguments: Any) -> T:
        def attempt() -> T:
            with writing(self._folder):
                return function(*arguments)

        return self._workers.broadcast("export", attempt)

    def _read(self, keys: Sequence[str]) -> dict[str, torch.Tensor]:
        """Whole arrays on rank 0, and none on the others."""
        return dict(self._source.read_on_rank_0(keys, self._workers.ranks.rank))

    def write_model(self, contents: ExportContents, folder: Path) -> None:
        inputs = {name: expressions.inputs_of(each) for name, each in contents.tensors.items()}
        names_by_file = self._files(inputs)
        files = weight_files.Export(folder, names_by_file)

        def write(position: int, arrays: Mapping[str, torch.Tensor]) -> None:
            evaluate = expressions.evaluator(arrays.__getitem__)
            files.write(
                position, {n: evaluate(contents.tensors[n]) for n in names_by_file[position]}
            )

        try:
            self.on_rank_0(files.begin)
            for position, names in enumerate(names_by_file):
                keys = dict.fromkeys(key for name in names for key in inputs[name])
                self.on_rank_0(write, position, self._read(list(keys)))
            outdated = (weight_files.SINGLE, *contents.outdated)
            self.on_rank_0(files.finish, contents.write_extra_files, outdated)
        finally:
            self._discard(files)

    def _files(self, inputs: Mapping[str, Sequence[str]]) -> list[list[str]]:
        """Divides tensors among files, given the keys that each is made of. Those of one stay together."""
        names_by_key = defaultdict(list)
        for name, keys in inputs.items():
            names_by_key[keys[0]].append(name)
        all_keys = dict.fromkeys(key for keys in inputs.values() for key in keys)
        total_bytes = sum(self._source.arrays[key].nbytes for key in all_keys)
        groups = self._source.groups(all_keys, weight_files.file_bytes(total_bytes))
        files = ([name for key in group for name in names_by_key[key]] for group in groups)
        return list(filter(None, files))

    def write_adapters(self, adapters: Adapters, base: _Base, trained: list[str]) -> None:
        """Writes the adapters, and with them all of the base that its own files do not give back."""
        adapters.check_exportable()
        base_folder = self.on_rank_0(base.open)
        name, changed = base.name, trained
        if base_folder:
            changed = list(adapters.changed_keys)
            compared = [key for key in adapters.base_keys if key not in changed]
            for group in self._source.groups(compared):
                changed += self.on_rank_0(base.differing, self._read(group))
            name = str(base_folder) if name and Path(name).exists() else name
            self.on_rank_0(adapters.warn_of_other_settings, base_folder)
        else:
            name = str((self._folder / BASE_FOLDER).absolute())
            self.write_model(adapters.base_export(), self._folder / BASE_FOLDER)
            warn(
                f"No files on this machine are known to hold the adapter's base, so it is in {name}."
            )
        if untrained := [key for key in changed if key not in trained]:
            warn(
                f"{name} does not hold the run's {printing.some(untrained)}, so the adapter's file does."
            )

        arrays = self._read([*adapters.keys, *changed])
        files = weight_files.Export(self._folder, [])
        holds_base = base_folder == self._folder.resolve()
        outdated = () if holds_base else (weight_files.SINGLE, *CONFIGURATIONS)
        try:
            self.on_rank_0(files.begin)
            self.on_rank_0(files.finish, lambda into: adapters.write(into, arrays, name), outdated)
        finally:
            self._discard(files)

    def _discard(self, files: weight_files.Export) -> None:
        if self._workers.ranks.rank == 0:
            files.discard()
