"""The adapters of a PEFT model, in the files that PEFT reads and writes."""

import copy
import json
import math
import re
import warnings
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any, cast

import torch
from safetensors.torch import save
from torch import nn

from piper.errors import CheckpointError
from piper.frontends.pytorch.state.pretrained import fresh_adapters, wrappers, writing
from piper.frontends.state.file_layout import ADAPTER_WEIGHTS, CONFIGURATIONS, ExportContents
from piper.frontends.util.torch_tensors import (
    keys_by_id,
    named_tensors,
    saved_tensors,
    tensor_at,
    twin_of,
)
from piper.util import printing
from piper.util.source_info import warn

_PREFIX = "base_model.model."
"""The start of the names in an adapter's file, even if the adapter was added to a model in place."""
_CHANGES_MEANING = re.compile(r"peft_type|alpha|scal|use_rslora|use_dora|prng_key|^r$")
"""The settings under which the same tensors would compute something else."""
_NO_EFFECT = re.compile(
    r"^_|dtype|architectures|version|drop|use_cache|token_id|label|problem_type|output_|pretraining_tp"
)
"""The settings of a base that leave its logits alone, or that fail loudly if they are wrong."""


class PeftAdapters:
    """The `Adapters` of a `PeftModel`, or of a model to which PEFT has added some in place."""

    def __init__(self, model: nn.Module, path: str) -> None:
        """`path` is that of the PEFT model within `model`."""
        self._model, self._path, self._key_of = model, path, keys_by_id(model)
        self._host: Any = model.get_submodule(path)
        self._base = wrappers.unwrapped(self._host)
        self._prefix = "" if wrappers.is_peft_model(self._host) else _PREFIX
        self._key_by_name = {
            self._prefix + wrappers.without_torch_wrappers(name): self._key_of[id(tensor)]
            for name, tensor in named_tensors(self._host)
        }
        in_base = {id(tensor) for _, tensor in named_tensors(self._base)}
        own = (tensor for _, tensor in named_tensors(self._host) if id(tensor) not in in_base)
        self.keys = list(dict.fromkeys(self._key_of[id(tensor)] for tensor in own))
        saved = saved_tensors(self._host).items()
        used = (tensor for name, tensor in saved if ".original_module." not in name)
        self.base_keys = list(dict.fromkeys(self._key_of[id(x)] for x in used if id(x) in in_base))
        self._configs: dict[str, Any] = cast(Any, self._host).peft_config
        named = (config.base_model_name_or_path for config in self._configs.values())
        self.base_name: str | None = next(filter(None, named), None)

    @property
    def changed_keys(self) -> Collection[str]:
        if not any(map(fresh_adapters.may_change_base, self._configs.values())):
            return ()
        layers = wrappers.outermost(self._host, wrappers.is_adapted_layer)
        changed = (x for _, layer in layers for x in layer.get_base_layer().parameters())
        return sorted({self._key_of[id(tensor)] for tensor in changed})

    def _active(self) -> list[str]:
        if wrappers.is_peft_model(self._host):
            return list(self._host.active_adapters)
        layers = wrappers.outermost(self._host, wrappers.is_adapted_layer)
        return list(dict.fromkeys(name for _, layer in layers for name in layer.active_adapters))

    def _twin(self, values: Mapping[str, torch.Tensor]) -> Any:
        """A copy of the PEFT model with these values, and all its other tensors on `meta`."""
        return twin_of(self._model, values).get_submodule(self._path)

    def check_base_is_plain(self) -> None:
        """Refuses to read the files of a base whose layers PEFT has renumbered."""
        if any(getattr(config, "layer_replication", None) for config in self._configs.values()):
            raise CheckpointError(
                "layer_replication has renumbered the layers, so they are not those of the files.\n"
                "Load the base with from_pretrained before get_peft_model, and leave out weights=."
            )

    def first_values(
        self,
        given: Collection[str],
        restored: Collection[str],
        read: Callable[[str], torch.Tensor],
        function: Callable[..., Any] | None,
        seed: int,
    ) -> Mapping[str, Callable[[], torch.Tensor]]:
        fresh = fresh_adapters.FreshAdapters(self._model, self._host, given, restored, read, seed)
        return fresh.values(self.keys, function)

    def read(self, folder: Path) -> Mapping[str, torch.Tensor]:
        """Reads an adapter's files. PEFT loads them into a twin, in which whatever they lack stays NaN."""
        import peft

        name = self._active()[0]
        try:
            saved_config = peft.PeftConfig.from_pretrained(str(folder))
            saved = peft.load_peft_weights(str(folder), device="cpu")
        except Exception as error:
            raise CheckpointError(f"PEFT cannot read the adapter in {folder}: {error}") from error
        _check_settings(folder, saved_config, self._configs[name])
        of_base = {key for alias, key in self._key_by_name.items() if alias in saved}
        blanks = {key: _blank(tensor_at(self._model, key)) for key in {*self.keys, *of_base}}
        twin = self._twin(blanks)
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", ".*to a meta parameter")
                result: Any = peft.set_peft_model_state_dict(twin, saved, name)
        except (KeyError, RuntimeError) as error:
            raise CheckpointError(
                f"The adapter in {folder} does not fit the model: {error}"
            ) from error
        problems = {
            "lacks": [alias for alias, x in _state_of(twin, name).items() if _is_blank(x)],
            "also has": [alias for alias in result.unexpected_keys if "." in alias],
        }
        for problem, names in problems.items():
            if names:
                raise CheckpointError(
                    f"The adapter in {folder} {problem} {printing.some(names)}.\n"
                    "Give get_peft_model the configuration that it was saved with."
                )
        return {key: tensor for key, tensor in blanks.items() if not _is_blank(tensor)}

    def check_exportable(self) -> None:
        for prefix, layer in wrappers.outermost(self._host, wrappers.is_adapted_layer):
            if layer.merged or layer.disable_adapters:
                raise CheckpointError(
                    f"The adapter of {prefix[:-1]} is merged or disabled, but would be applied when "
                    "it is loaded.\nCapture the result of merge_and_unload() or unload(), or use run.save."
                )

    def warn_of_other_settings(self, base_folder: Path) -> None:
        if not wrappers.is_pretrained(self._base) or not (base_folder / CONFIGURATIONS[0]).exists():
            return
        config: Any = self._base.config
        ours, theirs = config.to_dict(), type(config).from_pretrained(base_folder).to_dict()
        if settings := _differences(ours, theirs):
            warn(
                f"The base was built with another {printing.some(settings)} than {base_folder} has, "
                "which an adapter does not record. Give the same to from_pretrained."
            )

    def base_export(self) -> ExportContents:
        if wrappers.is_pretrained(self._base):
            return writing.pretrained_export(self._base, self._key_of)
        return writing.state_dict_export(self._base, self._key_of)

    def write(
        self, folder: Path, arrays: Mapping[str, torch.Tensor], base_name: str | None
    ) -> None:
        """The active adapter goes into `folder`, and each other into a folder of its name."""
        twin, active = self._twin(arrays), self._active()
        if len(active) > 1:
            warn(
                f"The adapters {printing.some(active)} are active together, so each is exported to a "
                "folder of its name. Load them all, and call set_adapter."
            )
        # A base's tensor that stands in the file is loaded like any other, as PEFT's embeddings are.
        in_base = arrays.keys() & self.base_keys
        of_base = {
            alias: arrays[key]
            for alias, key in self._key_by_name.items()
            if key in in_base and alias.startswith("base_model.")
        }
        for name in self._configs:
            target = folder if [name] == active else folder / name
            target.mkdir(exist_ok=True)
            state = {self._prefix + n: x for n, x in _state_of(twin, name).items()} | of_base
            dense = {n: x.detach().contiguous().clone() for n, x in state.items() if not x.is_meta}
            (target / ADAPTER_WEIGHTS).write_bytes(save(dense, {"format": "pt"}))
            self._write_config(target, name, base_name)

    def _write_config(self, folder: Path, name: str, base_name: str | None) -> None:
        config, kind = copy.deepcopy(self._configs[name]), type(self._base)
        config.inference_mode, config.base_model_name_or_path = True, base_name
        auto_mapping = {"base_model_class": kind.__name__, "parent_library": kind.__module__}
        config.save_pretrained(folder, auto_mapping_dict=None if config.task_type else auto_mapping)


def _state_of(model: Any, adapter: str) -> dict[str, torch.Tensor]:
    """One adapter's tensors, by their names in its file."""
    import peft

    with torch.no_grad():
        state = peft.get_peft_model_state_dict(model, None, adapter, save_embedding_layers=False)
    return dict(state)


def _blank(like: torch.Tensor) -> torch.Tensor:
    if like.is_floating_point():
        return torch.full(like.shape, math.nan, dtype=like.dtype, device="cpu")
    return torch.full(like.shape, -1, device="cpu").to(like.dtype)


def _is_blank(tensor: torch.Tensor) -> bool:
    if tensor.is_meta or not tensor.numel():
        return False
    return bool(tensor.isnan().any()) or torch.equal(tensor, _blank(tensor))


def _differences(ours: Mapping[str, Any], theirs: Mapping[str, Any]) -> list[str]:
    names = []
    for name in sorted(ours.keys() & theirs.keys(), key=str):
        if _NO_EFFECT.search(str(name)):
            continue
        if isinstance(ours[name], dict) and isinstance(theirs[name], dict):
            names += [f"{name}.{inner}" for inner in _differences(ours[name], theirs[name])]
        elif json.dumps(ours[name], default=str) != json.dumps(theirs[name], default=str):
            names.append(name)
    return names


def _check_settings(folder: Path, saved: Any, own: Any) -> None:
    theirs, ours = saved.to_dict(), own.to_dict()
    settings = [name for name in ours if _CHANGES_MEANING.search(name)]
    if fresh_adapters.may_change_base(saved) or fresh_adapters.may_change_base(own):
        settings += fresh_adapters.INITIALISATIONS
    for name in settings:
        if theirs.get(name) != ours.get(name):
            raise CheckpointError(
                f"The adapter in {folder} has {name}={theirs.get(name)!r}, but the model's has "
                f"{ours.get(name)!r}.\nGive get_peft_model the configuration that it was saved with."
            )
