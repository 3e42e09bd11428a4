"""Carries over to the workers what the user writes to the model during a run, or warns of it."""

import operator
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from piper.frontends.captured.model import CapturedModel
from piper.frontends.state.state_dict import StateDictAdapter
from piper.frontends.util.arrays import array_of
from piper.frontends.watching.probes import Probes, is_mutable_array
from piper.frontends.watching.snapshots import TRACING
from piper.runtime.checkpoint.state_source import changing_keys, trained_keys, weight_arrays
from piper.runtime.control.pool import START_UP_SECONDS
from piper.runtime.driver.state_transfer import StateTransfer
from piper.util import printing
from piper.util.source_info import warn


class _Originals:
    """A watch on the user's own arrays of one part of the model, from the moment that it is made."""

    def __init__(self, adapter: StateDictAdapter) -> None:
        self.adapter, self.arrays, self._slots = adapter, adapter.originals(), adapter.slots()
        self.probes = Probes(
            {k: array for k, array in self.arrays.items() if is_mutable_array(array)}
        )
        self.empty = {key for key, array in self.arrays.items() if not adapter.has_values(array)}

    def written(self) -> dict[str, bool] | None:
        """As `Probes.written`, with the arrays that were replaced. None if all is as it was."""
        written = self.probes.written()
        if self._slots.are_unchanged():
            return written or None
        now = self.adapter.originals()
        return written | {key: True for key in now if now[key] is not self.arrays.get(key)}

    def had_value(self, key: str, value: torch.Tensor) -> bool:
        """Whether the array held `value`, as far as can be told."""
        old = self.arrays[key]
        if not is_mutable_array(old):
            return _equal(self.adapter.on_host(key, old), value)
        if isinstance(old, torch.Tensor):
            return self.probes.could_be(key, value)
        native = np.asarray(self.adapter.native(value))
        return native.dtype != old.dtype or self.probes.could_be(key, native)


class _Edit(NamedTuple):
    """The new value of an array that the user has written to."""

    originals: _Originals
    key: str
    """The array's key within its part."""
    value: torch.Tensor


class UserEdits:
    """Tracks the user's writes to the model and its optimizer, while the workers train copies of them.

    A write takes effect if the model's array equalled the run's until then. That is always so for
    an array that steps leave alone, and for the others from `write_back` to the next step. Any
    other write was made to an array that is out of date, and is warned of.
    """

    def __init__(self, model: CapturedModel) -> None:
        self._model = model
        self._trained, self._changed_by_steps = trained_keys(model), changing_keys(model)
        self._arrays = weight_arrays(model)
        self._in_sync: set[str] = set()
        """The arrays that are known to be the same in the model and in the run."""
        self._has_seen_weights = True
        """Whether the user has had the present trained weights from the run."""
        self._warned: set[object] = set()
        self._removed: list[str] = []
        self._pending: dict[str, _Edit] = {}
        self._watch_model()
        self._optimizers = [named.part.keeper.watch_optimizer() for named in model.parts]

    def _watch_model(self) -> None:
        with TRACING:
            self._originals = {p.prefix: _Originals(p.part.keeper) for p in self._model.parts}

    def note_step(self) -> None:
        self._has_seen_weights = False
        if not self._in_sync.isdisjoint(self._changed_by_steps):
            self._in_sync -= self._changed_by_steps

    def note_parameters(self) -> None:
        self._has_seen_weights = True

    def note_set(self, keys: Collection[str]) -> None:
        self._in_sync.difference_update(keys)

    def note_write_back(self, returned: Any) -> None:
        parts = self._model.parts
        self._has_seen_weights = True
        for named in parts:
            written_model = returned[named.prefix.rstrip(".")] if named.prefix else returned
            if written_model is named.part.keeper.model:
                self._in_sync.update(key for key in self._arrays if key.startswith(named.prefix))
        self._watch_model()

    def apply(self, state: StateTransfer, call: str, ignored: Collection[str] = ()) -> None:
        """Brings the run up to date with the model, except for the keys in `ignored`, before `call`."""

        def find() -> tuple[dict[str, _Edit], dict[int, dict[str, bool]]]:
            self.look()
            edits = {key: edit for key, edit in self._pending.items() if key not in ignored}
            takes_effect = {key: self._takes_effect(key, edit) for key, edit in edits.items()}
            return edits, {state.workers.ranks.rank: takes_effect} if edits else {}

        edits, by_rank = state.workers.run_and_reduce(call, find, operator.or_, START_UP_SECONDS)
        self._pending = {}
        if by_rank:
            self._reconcile(state, call, edits, by_rank)

    def look(self) -> bool:
        """Whether this rank has edits for `apply`. It warns of changes that can never be applied."""
        self._pending |= self._find()
        self._warn_once(
            self._removed,
            "Your model no longer has {}, which the workers go on using.\nCapture again and launch.",
        )
        for name in filter(None, (written() for written in self._optimizers)):
            self._warn_once(
                [name],
                "{} has been written to since launch, which does not reach the workers' optimizers.\n"
                "To train on from it, call run.write_back() and launch the plan again.",
            )
        return bool(self._pending)

    def _find(self) -> dict[str, _Edit]:
        """Returns the edits since the last look, by key."""
        edits = {}
        with TRACING:
            for prefix, originals in list(self._originals.items()):
                written = originals.written()
                if written is None:
                    continue
                adapter = originals.adapter
                now = self._originals[prefix] = _Originals(adapter)
                self._removed += (prefix + k for k in originals.arrays if k not in now.arrays)
                # The user's own forward pass may have updated buffers, such as BatchNorm's.
                incidental: Collection[str] = ()
                if self._trained.isdisjoint(prefix + key for key in written):
                    incidental = [
                        k
                        for k in adapter.statistics(written)
                        if prefix + k in self._changed_by_steps
                    ]
                self._in_sync.difference_update(prefix + key for key in incidental)
                for key in sorted((written.keys() & now.arrays.keys()) - {*incidental, *now.empty}):
                    if not originals.probes.has_only_moved(key, now.arrays[key]):
                        edits[prefix + key] = _Edit(
                            originals, key, adapter.on_host(key, now.arrays[key])
                        )
        return edits

    def _takes_effect(self, key: str, edit: _Edit) -> bool:
        if array_of(edit.value) != self._arrays[key] or edit.key in edit.originals.empty:
            return False
        return key in self._in_sync or key not in self._changed_by_steps

    def _reconcile(
        self,
        state: StateTransfer,
        call: str,
        edits: Mapping[str, _Edit],
        by_rank: Mapping[int, Mapping[str, bool]],
    ) -> None:
        """Sends the workers the edits that take effect, and warns of the others.

        `by_rank` tells for each rank's edits whether they take effect. The lowest such rank's is sent.
        """
        sources: dict[str, int] = {}
        for rank, takes_effect in sorted(by_rank.items(), reverse=True):
            sources |= {key: rank for key in takes_effect if takes_effect[key]}
        in_sync = state.workers.all_gather(call, lambda: self._in_sync & sources.keys())[0]
        doubtful = sorted({key for edited in by_rank.values() for key in edited} - in_sync)
        lost, behind, equal = [], [], set()
        for key, in_run in state.some_weights(doubtful, call):
            if edit := edits.get(key):
                if _equal(edit.value, in_run):
                    equal.add(key)
                elif key not in sources:
                    lost.append(key)
                elif not edit.originals.had_value(edit.key, in_run):
                    behind.append(key)
        for rank in sorted(set(sources.values())):
            keys = sorted(key for key in sources if sources[key] == rank)
            state.put(keys, lambda key: edits[key].value, rank, call)
        self._in_sync = (self._in_sync - set(lost)) | equal | (sources.keys() & edits.keys())
        if call == "write_back":  # a model on meta may have been given memory for it
            lost = [key for key in lost if edits[key].key not in edits[key].originals.empty]
        self._warn_of(lost, behind, [key for key in sources if key in edits and key not in equal])

    def _warn_of(self, lost: list[str], behind: list[str], sent: list[str]) -> None:
        """Warns of edits that were `lost`, made to values that were `behind`, or `sent` too early."""
        self._warn_once(
            lost,
            "The change to {} in your model does not reach the workers, which train copies of their own."
            "\nGive the values to run.set_parameters, or call run.write_back() before you change them.",
        )
        self._warn_once(
            behind,
            "The run has taken over {} from your model, where it had other values than the run's before "
            "you changed it.\nIf the new ones follow from the old, call run.write_back() first.",
        )
        if not self._has_seen_weights:
            shapes = {self._arrays[key].shape for key in self._trained - self._in_sync}
            matrices = (key for key in sent if len(self._arrays[key].shape) > 1)
            self._warn_once(
                [key for key in matrices if self._arrays[key].shape in shapes],
                "The run has taken over {} from your model, whose trained weights are out of date.\n"
                "If it follows from them, as an average does, call run.write_back() first. If not, "
                "give it to run.set_parameters.",
            )

    def _warn_once(self, names: list[str], message: str) -> None:
        if new := [name for name in names if (name, message) not in self._warned]:
            self._warned.update((name, message) for name in new)
            warn(message.format(printing.some(new)))


def _equal(ours: torch.Tensor, theirs: torch.Tensor) -> bool:
    """Whether two tensors have the same values, with NaN equal to NaN."""
    if ours.shape != theirs.shape:
        return False
    theirs = theirs.to(ours.dtype)
    return bool(((ours == theirs) | (ours.isnan() & theirs.isnan())).all())
