"""Reads the folders of `torch.distributed.checkpoint`, through that library."""

import warnings
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from piper.errors import CheckpointError
from piper.frontends.util.arrays import array_of, dtype_of
from piper.runtime.checkpoint.boxes import Box, BoxedArray
from piper.util import printing

_MODEL_KEYS = ("model", "module", "model_state", "model_state_dict", "state_dict")
_GROUPS, _STATE = "param_groups.", "state."


def is_checkpoint(folder: Path) -> bool:
    return (folder / ".metadata").is_file()


@dataclass(frozen=True)
class DcpArray(BoxedArray):
    """One tensor of such a checkpoint. A reader opens only the saved shards that overlap its own."""

    folder: Path
    key: str
    metadata: Any
    """The library's `Metadata`, of this tensor alone."""

    def fill(self, box: Box, out: torch.Tensor) -> None:
        import torch.distributed.checkpoint as dcp
        from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

        corner = torch.Size([axis.start for axis in box])
        wanted = dcp.ChunkStorageMetadata(corner, out.shape)
        saved = self.metadata.state_dict_metadata[self.key]
        items = create_read_items_for_chunk_list(self.key, saved, [wanted])
        if sum(item.lengths.numel() for item in items) < out.numel():
            raise CheckpointError(f"The checkpoint in {self.folder} lacks a shard of {self.key}.")

        class IntoBox(dcp.DefaultLoadPlanner):
            def lookup_tensor(self, index: Any) -> torch.Tensor:
                return out

        reader = dcp.FileSystemReader(self.folder)
        reader.set_up_storage_reader(self.metadata, is_coordinator=False)
        reader.read_data(dcp.LoadPlan(items), IntoBox()).wait()


class DcpCheckpoint:
    """Such a checkpoint. Its keys are the paths in the state dict that was saved, joined by dots."""

    def __init__(self, folder: Path) -> None:
        import torch.distributed.checkpoint as dcp

        self.folder = folder.absolute()
        with self._reading("its metadata"):
            self._metadata = dcp.FileSystemReader(self.folder).read_metadata()
            entries, paths = self._metadata.state_dict_metadata, self._metadata.planner_data or {}
        self._paths: dict[str, tuple[Any, ...]] = {key: paths.get(key, (key,)) for key in entries}
        self.keys = list(entries)
        self.arrays = {
            key: array_of(torch.empty(entry.size, dtype=entry.properties.dtype, device="meta"))
            for key, entry in entries.items()
            if isinstance(entry, dcp.TensorStorageMetadata)
        }
        self._places: dict[str, dict[Any, Any]] = defaultdict(dict)
        for index, place in self._metadata.storage_data.items():
            self._places[index.fqn][index] = place
        with_groups = (f".{key}".partition(f".{_GROUPS}") for key in entries)
        self.optimizers = sorted(
            {f"{root}."[1:] for root, has_groups, _ in with_groups if has_groups}
        )
        """The prefixes of the optimizers' keys."""

    @contextmanager
    def _reading(self, what: str) -> Iterator[None]:
        from torch.distributed.checkpoint import CheckpointException

        try:
            yield
        except (Exception, CheckpointException) as error:  # a damaged pickle can raise anything
            reason = str(error).strip().rpartition("\n")[2]
            raise CheckpointError(
                f"torch.distributed.checkpoint cannot read {what} in {self.folder}: {reason}"
            ) from error

    def is_of_optimizer(self, key: str) -> bool:
        return any(key.startswith((root + _GROUPS, root + _STATE)) for root in self.optimizers)

    def weights(self) -> dict[str, str]:
        """The keys of the model's tensors, by their names in its state dict.

        The model is the dict with a usual name, or else the largest. Of several, it is the outermost.
        """
        dicts: dict[tuple[Any, ...], dict[str, str]] = defaultdict(dict)
        for key in self.arrays:
            if not self.is_of_optimizer(key) and key not in ("step", "global_step", "step_count"):
                *parents, name = self._paths[key]
                dicts[tuple(parents)][str(name)] = key
        if not dicts:
            raise CheckpointError(f"The checkpoint in {self.folder} holds no weights.")
        sizes = {
            path: sum(self.arrays[key].size for key in keys.values())
            for path, keys in dicts.items()
        }
        usual = [path for path in dicts if path and path[-1] in _MODEL_KEYS]
        chosen = usual or [path for path, size in sizes.items() if size == max(sizes.values())]
        chosen = [path for path in chosen if len(path) == min(map(len, chosen))]
        if len(chosen) > 1:
            names = printing.some([".".join(map(str, path)) for path in chosen])
            raise CheckpointError(
                f"The checkpoint in {self.folder} holds several models: {names}.\n"
                'Save the one to train under the key "model".'
            )
        return dicts[chosen[0]]

    def stored(self, key: str) -> DcpArray:
        from torch.distributed.checkpoint import Metadata

        entry = {key: self._metadata.state_dict_metadata[key]}
        return DcpArray(self.folder, key, Metadata(entry, storage_data=self._places[key]))

    def verify(self, keys: Iterable[str]) -> None:
        """Reads these tensors, one at a time, so that damage shows before anything is changed."""
        for key in keys:
            array = self.arrays[key]
            with self._reading(key):
                whole = torch.empty(array.shape, dtype=dtype_of(array))
                self.stored(key).fill(tuple(map(range, array.shape)), whole)

    def values(self, keys: Collection[str]) -> dict[str, Any]:
        """Reads these entries, of any type."""
        import torch.distributed.checkpoint as dcp

        values: dict[str, Any] = dict.fromkeys(keys)
        for key in self.arrays.keys() & keys:
            values[key] = torch.empty(self.arrays[key].shape, dtype=dtype_of(self.arrays[key]))
        with self._reading(printing.some(list(keys))), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is disabled")
            dcp.load(values, storage_reader=dcp.FileSystemReader(self.folder), no_dist=True)
        return values

    def nested(self, values: Mapping[str, Any]) -> dict[Any, Any]:
        """Puts what `values` has read into the nesting in which it was saved."""
        root: dict[Any, Any] = {}
        for key, value in values.items():
            *parents, name = self._paths[key]
            node = root
            for parent in parents:
                node = node.setdefault(parent, {})
            node[name] = _Leaf(value)
        return _with_lists(root)  # type: ignore[no-any-return]


@dataclass(frozen=True)
class _Leaf:
    value: Any


def _with_lists(node: Any) -> Any:
    """In the library's paths, an integer is a position in a list, and all keys are text."""
    if isinstance(node, _Leaf):
        return node.value
    if node and all(isinstance(key, int) for key in node):
        return [_with_lists(node[key]) for key in sorted(node)]
    return {key: _with_lists(child) for key, child in node.items()}
