"""How a part's weights correspond to the tensors in files, on the way in and on the way out."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple, Protocol

import torch

from piper.errors import LaunchError
from piper.frontends.state.expressions import Expression, NamedTensor
from piper.ir.regions import Array

FileKind = Literal["pretrained", "state dict", "checkpoint", "pytree"]
"""Files with a configuration beside them, files without one, those of `run.save`, and those of orbax."""

CONFIGURATIONS = ("config.json", "generation_config.json")
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"


@dataclass
class Matches:
    """The weights that some files hold."""

    weights: dict[str, dict[str, Expression]] = field(default_factory=dict)
    """By key, and then by name, as the files may hold a tied weight under several."""
    keys: dict[str, str] = field(default_factory=dict)
    """The key for every name that a tensor of the model may have in the files."""
    renamed: dict[str, str] = field(default_factory=dict)
    """What tensors of the files would be called in the model, if it had them."""
    ignored: list[str] = field(default_factory=list)
    """Regular expressions of what the model expects to find and not to need."""


def match_names(tensors: Mapping[str, NamedTensor], keys: Mapping[str, str]) -> Matches:
    """Takes each tensor as it is, for the weight that `keys` gives for its name."""
    matches = Matches(keys=dict(keys))
    for name, key in keys.items():
        if name in tensors:
            matches.weights.setdefault(key, {})[name] = tensors[name]
    return matches


class ExportContents(NamedTuple):
    """What an export of a whole model consists of."""

    tensors: Mapping[str, Expression]
    """By their names in the files, as expressions of the part's arrays."""
    write_extra_files: Callable[[Path], None]
    outdated: Collection[str] = ()
    """The files of an earlier export that would make this one load as something else."""


class Adapters(Protocol):
    """Small modules that train on top of a pretrained base, and have files of their own."""

    @property
    def keys(self) -> Collection[str]:
        """The arrays that belong to the adapters, and not to the base."""

    @property
    def base_keys(self) -> Sequence[str]:
        """The base's arrays that belong in its files, and that the adapted model uses."""

    @property
    def changed_keys(self) -> Collection[str]:
        """Those of the base that making the adapters changes, and that loading them changes again."""

    @property
    def base_name(self) -> str | None:
        """The folder of the base, or its name on the hub, as far as the model tells."""

    def read(self, folder: Path) -> Mapping[str, torch.Tensor]:
        """The arrays in a saved adapter, by key."""

    def first_values(
        self,
        given: Collection[str],
        restored: Collection[str],
        read: Callable[[str], torch.Tensor],
        function: Callable[..., Any] | None,
        seed: int,
    ) -> Mapping[str, Callable[[], torch.Tensor]]:
        """The arrays of fresh adapters, and those of the base that making them changes.

        `given` are the keys that files hold, and `restored` those of them that a saved adapter does.
        `read` gives the base's first values.
        """

    def check_exportable(self) -> None:
        """Refuses adapters that would act otherwise once they are loaded."""

    def warn_of_other_settings(self, base_folder: Path) -> None:
        """Warns if the base was built with settings that its folder does not have."""

    def base_export(self) -> ExportContents:
        """The base as a model of its own."""

    def write(
        self, folder: Path, arrays: Mapping[str, torch.Tensor], base_name: str | None
    ) -> None:
        """Saves the adapters. Any of the base's among the `arrays` are saved with them."""


class FileLayout:
    """A part's weights in files. This class serves those that are stored as they are, by name."""

    may_be_on_hub = False
    """Whether the model is of a library whose files are usually asked for by their name."""

    def __init__(
        self,
        arrays: Mapping[str, Array],
        names: Mapping[str, Sequence[str]],
        write_extra_files: Callable[[Path], None],
    ) -> None:
        """`names` is as `StateDictAdapter.file_names` gives it."""
        self.arrays, self.names, self._write_extra_files = arrays, names, write_extra_files

    def match(self, tensors: Mapping[str, NamedTensor], kind: FileKind) -> Matches:
        """Finds the weights among the tensors of some files."""
        keys = {name: key for key, names in self.names.items() for name in names}
        return match_names(tensors, keys | {key: key for key in self.arrays})

    def within(self, path: str) -> "FileLayout":
        """The layout of one submodule."""
        raise LaunchError(
            f"weights is a dict, but the model has no part or module {path!r}.\n"
            "Give one path for the whole model."
        )

    def new_heads(self, absent: Collection[str]) -> list[str]:
        """Those of the weights that files lack which may start untrained."""
        return []

    def adapters(self) -> Mapping[str, Adapters]:
        """By the path of the module that has them."""
        return {}

    def export(self) -> ExportContents:
        tensors = {key: NamedTensor(key, self.arrays[key].shape) for key in self.names}
        return ExportContents(tensors, self._write_extra_files)
