"""The `FileLayout` of a PyTorch model, which may be or contain one of transformers or of PEFT."""

from collections.abc import Collection, Mapping
from dataclasses import replace

from torch import nn

from piper.errors import CheckpointError
from piper.frontends.pytorch.state.pretrained import library_internals, wrappers, writing
from piper.frontends.pytorch.state.pretrained.adapters import PeftAdapters
from piper.frontends.pytorch.state.pretrained.reading import (
    backbone_of,
    match_pretrained,
    with_either_prefix,
)
from piper.frontends.state.expressions import NamedTensor
from piper.frontends.state.file_layout import (
    Adapters,
    ExportContents,
    FileKind,
    FileLayout,
    Matches,
    match_names,
)
from piper.frontends.util.arrays import array_of
from piper.frontends.util.torch_tensors import keys_by_id, named_tensors, saved_tensors


class TorchFileLayout(FileLayout):
    """Reads files with the model's own names, and those of the pretrained models in it."""

    def __init__(self, root: nn.Module, path: str = "") -> None:
        """It is the layout of the module at `path`, with the keys that its tensors have in `root`."""
        model = root.get_submodule(path)
        self._root, self._model, self._plain = root, model, wrappers.unwrapped(model)
        self._key_of = keys_by_id(root)
        self._adapters: dict[str, PeftAdapters] = {}
        for prefix, _ in wrappers.outermost(model, wrappers.has_adapters):
            host = f"{path}.{prefix}".strip(".")
            self._adapters[wrappers.without_torch_wrappers(prefix)] = PeftAdapters(root, host)
        self._tensors = {self._key_of[id(each)]: each for _, each in named_tensors(model)}
        self._pretrained = dict(wrappers.outermost(self._plain, wrappers.is_pretrained))
        self.may_be_on_hub = bool(self._pretrained)
        names: dict[str, list[str]] = {}
        for name, tensor in saved_tensors(model).items():
            names.setdefault(self._key_of[id(tensor)], []).append(name)
        arrays = {key: array_of(tensor) for key, tensor in self._tensors.items()}
        super().__init__(arrays, names, lambda folder: None)

    def match(self, tensors: Mapping[str, NamedTensor], kind: FileKind) -> Matches:
        tensors = {wrappers.without_torch_wrappers(name): each for name, each in tensors.items()}
        own, plain = self._keys_in(self._model), self._keys_in(self._plain)
        if not (own.keys() - plain.keys()).isdisjoint(tensors):  # it was saved with its adapters
            return match_names(tensors, own)
        for adapters in self._adapters.values():
            adapters.check_base_is_plain()
        matches = match_names(tensors, with_either_prefix(self._plain, plain))
        matches.renamed |= {each.name: name for name, each in tensors.items()}
        matches.ignored += library_internals.may_be_unexpected(self._plain)
        if kind == "checkpoint" and matches.weights:
            return matches
        for prefix, converted in self._by_submodule(tensors).items():
            # A conversion may keep a tensor's name, and a plain state dict has had it already.
            held = self._keys_of(self._pretrained[prefix]) & matches.weights.keys()
            if kind == "pretrained" or len(converted.weights) > len(held):
                others = {key: each for key, each in matches.weights.items() if key not in held}
                matches = replace(
                    matches,
                    weights=others | converted.weights,
                    keys=converted.keys | matches.keys,
                    renamed=matches.renamed | converted.renamed,
                    ignored=matches.ignored + converted.ignored,
                )
        return matches

    def _keys_in(self, model: nn.Module) -> dict[str, str]:
        names = named_tensors(model)
        return {wrappers.without_torch_wrappers(name): self._key_of[id(x)] for name, x in names}

    def _keys_of(self, module: nn.Module) -> set[str]:
        return {self._key_of[id(tensor)] for tensor in saved_tensors(module).values()}

    def _backbone(self, prefix: str) -> set[str]:
        return {self._key_of[each] for each in backbone_of(self._pretrained[prefix])}

    def _in_submodule(self, prefix: str, tensors: Mapping[str, NamedTensor]) -> Matches:
        return match_pretrained(self._pretrained[prefix], tensors, self._key_of)

    def _by_submodule(self, tensors: Mapping[str, NamedTensor]) -> dict[str, Matches]:
        """What the files have for each pretrained model: under its path, or as their only one."""
        by_path = {p: self._in_submodule(p, _below(p, tensors)) for p in self._pretrained}
        if "" in by_path:
            return by_path
        return max(
            (self._fitting(tensors), by_path),
            key=lambda matches: sum(len(each.weights) for each in matches.values()),
        )

    def _fitting(self, tensors: Mapping[str, NamedTensor]) -> dict[str, Matches]:
        """The submodules that are meant by the files of one pretrained model, by prefix.

        They are those of which the files have the most. Of several, one that has values keeps them.
        """
        matches = {prefix: self._in_submodule(prefix, tensors) for prefix in self._pretrained}
        backbones = {prefix: self._backbone(prefix) for prefix in matches}
        shares = {
            prefix: len(backbone & matches[prefix].weights.keys()) / max(len(backbone), 1)
            for prefix, backbone in backbones.items()
        }
        best = [prefix for prefix, share in shares.items() if 0 < share == max(shares.values())]
        empty = [p for p in best if any(self._tensors[key].is_meta for key in backbones[p])]
        return {prefix: matches[prefix] for prefix in empty or best}

    def within(self, path: str) -> FileLayout:
        modules = dict(self._root.named_modules(remove_duplicate=False))
        return TorchFileLayout(self._root, path) if path in modules else super().within(path)

    def new_heads(self, absent: Collection[str]) -> list[str]:
        backbones = {key for prefix in self._pretrained for key in self._backbone(prefix)}
        heads = [key for key in absent if key not in backbones]
        # A module of the user's own that outweighs the pretrained ones is no head, but another tower.
        pretrained = {key for module in self._pretrained.values() for key in self._keys_of(module)}
        own_size = sum(self.arrays[key].size for key in heads if key not in pretrained)
        if own_size > sum(self.arrays[key].size for key in backbones):
            return [key for key in heads if key in pretrained]
        return heads

    def adapters(self) -> Mapping[str, Adapters]:
        return self._adapters

    def export(self) -> ExportContents:
        if "" not in self._pretrained:
            return writing.state_dict_export(self._model, self._key_of)
        if self._adapters:
            raise CheckpointError(
                f"Only {', '.join(self._adapters)} has adapters, so no library would load the "
                "export.\nGive the whole model to get_peft_model, or use run.save."
            )
        return writing.pretrained_export(self._plain, self._key_of)


def _below(prefix: str, tensors: Mapping[str, NamedTensor]) -> dict[str, NamedTensor]:
    return {name.removeprefix(prefix): x for name, x in tensors.items() if name.startswith(prefix)}
