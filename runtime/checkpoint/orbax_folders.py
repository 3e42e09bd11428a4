"""Reads the checkpoints of orbax, through that library and the TensorStore arrays that it writes."""

import json
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch

from piper.errors import CheckpointError
from piper.frontends.util.arrays import can_hold, dtype_of, on_host
from piper.ir.regions import Array
from piper.runtime.checkpoint.boxes import Box, BoxedArray

_TREE, _STEP, _JSON = "_METADATA", "_CHECKPOINT_METADATA", "metadata"
"""The files that mark a saved pytree, a checkpoint of one or more items, and an item of JSON."""
_ONLY_ITEM = "default"


def is_checkpoint(folder: Path) -> bool:
    """It also holds for a `CheckpointManager`'s own folder, which is refused with its steps' names."""
    return any((folder / name).is_file() for name in (_TREE, _STEP)) or bool(_steps_in(folder))


def _steps_in(folder: Path) -> list[Path]:
    steps = (file.parent for file in folder.glob(f"*/{_STEP}") if file.parent.name.isdecimal())
    return sorted(steps, key=lambda step: int(step.name))


@dataclass(frozen=True)
class OrbaxArray(BoxedArray):
    """One array of such a checkpoint. A reader opens only the saved chunks that overlap its shard."""

    spec: Mapping[str, Any]
    """TensorStore's."""
    array: Array

    def _open(self, cache_bytes: int) -> Any:
        import tensorstore
        from orbax.checkpoint import type_handlers

        pool = {"cache_pool": {"total_bytes_limit": cache_bytes}}
        context = tensorstore.Context(pool, parent=type_handlers.get_ts_context())
        return tensorstore.open(self.spec, open=True, read=True, context=context).result()

    @cached_property
    def _caching(self) -> Any:
        """Keeps the chunks that it has unpacked, as one chunk may hold all the layers of a stack."""
        return self._open(2 * self.array.nbytes)

    def fill(self, box: Box, out: torch.Tensor) -> None:
        store = self._open(0) if out.numel() == self.array.size else self._caching
        part = store[tuple(slice(axis.start, axis.stop) for axis in box)]
        out.copy_(on_host(np.asarray(part.read().result())))

    def __reduce__(self) -> tuple[Any, ...]:
        return OrbaxArray, (self.spec, self.array)


class OrbaxCheckpoint:
    """Such a checkpoint. Its names are the paths of the saved leaves, joined by dots.

    Where it has several items, as from `Composite`, each item's name goes before those of its leaves.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder = folder.absolute()
        if not any((folder / name).is_file() for name in (_TREE, _STEP)):
            raise CheckpointError(
                f"{folder} holds the steps of an orbax CheckpointManager.\n"
                f"Give the folder of one, such as the latest, {_steps_in(folder)[-1]}."
            )
        inner = sorted(each for each in folder.iterdir() if each.is_dir())
        self._items = (
            {"": folder} if (folder / _TREE).is_file() else {each.name: each for each in inner}
        )
        if list(self._items) == [_ONLY_ITEM]:
            self._items = {"": self._items[_ONLY_ITEM]}
        self.stored: dict[str, OrbaxArray] = {}
        self._trees: dict[str, Any] = {}
        with self._reading("its metadata"):
            for item, path in self._items.items():
                if (path / _TREE).is_file():
                    self._add_tree(item, path)
        if not self.stored:
            raise CheckpointError(
                f"The checkpoint in {folder} holds no arrays. Was it fully saved?"
            )

    def _add_tree(self, item: str, path: Path) -> None:
        import orbax.checkpoint as ocp
        from etils import epath

        directory, handlers = epath.Path(path), ocp.type_handlers
        metadata = ocp.PyTreeCheckpointHandler().metadata(directory)
        # Older versions leave out the chunks that are all zeros.
        has_all_chunks = json.loads((path / _TREE).read_text()).get(
            "store_array_data_equal_to_fill_value"
        )
        self._trees[item], is_ocdbt = metadata.tree, handlers.is_ocdbt_checkpoint(directory)
        context = handlers.get_ts_context()
        for leaf in _leaves(metadata.tree):
            if isinstance(leaf, ocp.metadata.ArrayMetadata) and can_hold(np.dtype(leaf.dtype)):
                info = handlers.ParamInfo(
                    name=leaf.name,
                    parent_dir=directory,
                    use_zarr3=metadata.use_zarr3,
                    ts_context=context,
                )
                spec = handlers.get_json_tspec_read(
                    info, is_ocdbt, raise_array_data_missing_error=bool(has_all_chunks)
                )
                dtype = np.dtype(leaf.dtype)
                array = Array(tuple(leaf.shape), dtype.name, dtype.itemsize)
                self.stored[_joined(item, leaf.name)] = OrbaxArray(spec, array)

    @contextmanager
    def _reading(self, what: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # damaged files can raise anything
            reason = str(error).strip().partition("\n")[0][:300]
            raise CheckpointError(f"orbax cannot read {what} in {self.folder}: {reason}") from error

    def whole(self, name: str) -> torch.Tensor:
        array = self.stored[name].array
        whole = torch.empty(array.shape, dtype=dtype_of(array))
        with self._reading(name):
            self.stored[name].fill(tuple(map(range, array.shape)), whole)
        return whole

    def verify(self, names: Iterable[str]) -> None:
        """Reads these arrays, one at a time, so that damage shows before anything is changed."""
        for name in names:
            self.whole(name)

    @property
    def unreadable(self) -> list[str]:
        """The items that are neither a pytree nor JSON, such as the state of a data iterator."""
        others = (item for item in self._items if item not in self._trees)
        return [item for item in others if not (self._items[item] / _JSON).is_file()]

    def rest(self, taken: Collection[str]) -> Any:
        """All but the `taken` arrays, in the nesting in which it was saved. Arrays are NumPy's."""
        import orbax.checkpoint as ocp
        from etils import epath

        items = {}
        for item in (item for item in self._items if item not in self.unreadable):
            with self._reading(item or "its other entries"):
                directory = epath.Path(self._items[item])
                if item in self._trees:
                    items[item] = _restored(directory, self._trees[item], item, taken)
                else:
                    items[item] = ocp.JsonCheckpointHandler().restore(directory)
        return items[""] if "" in items else _without_empty(items)


def _restored(directory: Any, tree: Any, item: str, taken: Collection[str]) -> Any:
    import orbax.checkpoint as ocp

    def wanted(leaf: Any) -> Any:
        return ocp.PLACEHOLDER if _joined(item, leaf.name) in taken else 0

    def as_on_host(leaf: Any) -> Any:
        is_array = type(leaf) is ocp.metadata.ArrayMetadata
        return ocp.RestoreArgs(restore_type=np.ndarray if is_array else None)

    arguments = ocp.args.PyTreeRestore(_mapped(wanted, tree), _mapped(as_on_host, tree))
    restored = ocp.PyTreeCheckpointHandler().restore(directory, args=arguments)
    return _without_empty(_mapped(lambda leaf: None if leaf is ocp.PLACEHOLDER else leaf, restored))


def _joined(item: str, name: str) -> str:
    return f"{item}.{name}" if item else name


def _leaves(tree: Any) -> list[Any]:
    leaves: list[Any] = []
    _mapped(leaves.append, tree)
    return leaves


def _mapped(function: Callable[[Any], Any], node: Any) -> Any:
    """Maps the leaves of a tree as orbax restores it: dicts and lists, with None for an empty node."""
    if isinstance(node, dict):
        return {key: _mapped(function, child) for key, child in node.items()}
    if isinstance(node, list | tuple):
        return type(node)(_mapped(function, child) for child in node)
    return None if node is None else function(node)


def _without_empty(node: Any) -> Any:
    """The tree without the containers that hold nothing, or None if that is all of it."""
    if isinstance(node, dict):
        children = {key: _without_empty(child) for key, child in node.items()}
        return {key: child for key, child in children.items() if child is not None} or None
    if isinstance(node, list | tuple):
        kept = list(map(_without_empty, node))
        return kept if any(child is not None for child in kept) else None
    return node
