"""Gives PEFT's adapters the first values that they would have on a base with its weights.

PEFT initialises an adapter only while it makes it. So each layer is adapted once more, on its own.
"""

import copy
import functools
import math
import warnings
import zlib
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import nn

from piper.errors import LaunchError
from piper.frontends.captured.batches import mix
from piper.frontends.pytorch.state.initialising import Initialiser
from piper.frontends.pytorch.state.pretrained import library_internals, wrappers
from piper.frontends.util.torch_tensors import keys_by_id, named_tensors, tensor_at, twin_of
from piper.util.source_info import warn

INITIALISATIONS = ("init_lora_weights", "init_weights")
"""The setting's name, in LoRA and in the other methods."""
_KEEPING_BASE = ("gaussian", "orthogonal", "nora", "mica", "eva")
_NEEDING_MORE = ("eva", "corda", "astra", "lora_ga", "loftq")
"""The initialisations that need data, or a quantiser."""
_NOT_READING_BASE = ("LORA", "ADALORA", "IA3", "LOHA", "LOKR", "OFT", "BOFT", "VERA")
"""The methods whose random initialisation is known to take nothing from the base's weights."""
_BEYOND_ONE_LAYER = ("modules_to_save", "modules_to_tie", "trainable_token_indices")

Value = Callable[[], torch.Tensor]


def _initialisation(config: Any) -> Any:
    return next((getattr(config, name) for name in INITIALISATIONS if hasattr(config, name)), True)


def number_prompt_tokens(model: nn.Module) -> None:
    """Gives values to the indices of virtual tokens that were made on `meta`, in place.

    PEFT keeps them in a plain dict, so neither files nor `reset_parameters` would.
    """
    for module in filter(wrappers.is_peft_model, model.modules()):
        by_adapter = vars(module).get("prompt_tokens", {})
        for adapter, tokens in by_adapter.items():
            if tokens.is_meta:
                by_adapter[adapter] = torch.arange(len(tokens), device="cpu")


def may_change_base(config: Any) -> bool:
    """Whether making the adapter takes something out of the base's weights, as PiSSA does."""
    method = _initialisation(config)
    return isinstance(method, str) and method.lower() not in _KEEPING_BASE


def _may_read_base(config: Any) -> bool:
    is_random = _initialisation(config) in (True, False, "gaussian")
    is_known = config.peft_type in _NOT_READING_BASE
    return not (is_random and is_known) or getattr(config, "use_dora", False)


def _refusal(key: str, reason: str) -> LaunchError:
    return LaunchError(
        f"{key} cannot be initialised as PEFT would: {reason}.\nLoad the base with from_pretrained "
        "before get_peft_model, and leave out weights=."
    )


class _Layer(NamedTuple):
    """An adapted layer. Its tensors' keys are by their names within the layer, or its plain form."""

    path: str
    plain: nn.Module
    keys: Mapping[str, str]
    base_keys: Mapping[str, str]
    configs: Mapping[str, Any]

    @property
    def adapter_keys(self) -> list[str]:
        return [key for key in self.keys.values() if key not in self.base_keys.values()]


class FreshAdapters:
    """The first values of the adapters in `host`, which is `module` or lies in it.

    The other arguments are those of `Adapters.first_values`.
    """

    def __init__(
        self,
        module: nn.Module,
        host: Any,
        given: Collection[str],
        restored: Collection[str],
        read: Callable[[str], torch.Tensor],
        seed: int,
    ) -> None:
        self._module, self._host, self._key_of = module, host, keys_by_id(module)
        self._given, self._restored, self._read, self._seed = given, restored, read, seed
        self._latest: tuple[str, Mapping[str, torch.Tensor]] | None = None
        """The path and the tensors of the layer that was adapted last."""

    def values(self, keys: Iterable[str], function: Callable[..., Any] | None) -> dict[str, Value]:
        """Functions that give the adapters' `keys`, and what they change of the base."""
        values = self._copies()
        base = self._host.get_base_model() if wrappers.is_peft_model(self._host) else self._host
        for prefix, layer in wrappers.outermost(base, wrappers.is_adapted_layer):
            if hasattr(layer, "trainable_tokens_delta"):
                values |= self._token_rows(layer)
            else:
                values |= self._of_layer(self._layer(prefix, layer))
        empty = [key for key in keys if self._is_empty(key)]
        configs = self._host.peft_config.values()
        is_fresh = any(tensor_at(self._module, key).requires_grad for key in empty)
        if is_fresh and any(map(library_internals.was_read_from_files, configs)):
            warn(
                "The adapter's configuration is that of a saved one, but its weights are on the meta "
                "device, so it starts afresh. To go on with the saved one, give its folder as weights=."
            )
        initialiser = functools.cache(lambda: Initialiser(self._module, function, self._seed))

        def adjusted(key: str, value: Value) -> torch.Tensor:
            return initialiser().adjusted(key, value())

        for key in empty:
            if key not in values:
                self._check_is_random_prompt(key)
                values[key] = functools.partial(initialiser(), key)
            elif function:
                values[key] = functools.partial(adjusted, key, values[key])
        return values

    def _is_empty(self, key: str) -> bool:
        return key not in self._given and tensor_at(self._module, key).is_meta

    def _has_another_base(self, key: str) -> bool:
        """Whether a weight of the base starts with other values than the model shows."""
        tensor = tensor_at(self._module, key)
        if tensor.is_meta or key not in self._given:
            return tensor.is_meta
        return not torch.equal(self._read(key), tensor.cpu())

    def _copies(self) -> dict[str, Value]:
        """Each of `modules_to_save` starts as its original, unless it has values of its own."""
        values: dict[str, Value] = {}
        for _, wrapper in wrappers.outermost(self._host, wrappers.is_copied_module):
            originals = dict(named_tensors(wrapper.original_module))
            for module in wrapper.modules_to_save.values():
                for name, tensor in named_tensors(module):
                    key, original = self._key_of[id(tensor)], originals[name]
                    source = self._key_of[id(original)]
                    is_fresh = tensor.is_meta or (
                        source in self._given
                        and not original.is_meta
                        and torch.equal(tensor, original.to(tensor))
                    )
                    if is_fresh and key not in self._given:
                        values[key] = functools.partial(self._rows, source, ..., tensor.dtype)
        return values

    def _rows(self, key: str, rows: Any, dtype: torch.dtype) -> torch.Tensor:
        return self._read(key)[rows].to(dtype)

    def _token_rows(self, layer: Any) -> dict[str, Value]:
        """Trainable tokens start as their rows of the embedding."""
        values: dict[str, Value] = {}
        source = self._key_of[id(layer.get_base_layer().weight)]
        for adapter, rows in layer.token_indices.items():
            for table in (layer.trainable_tokens_delta, layer.trainable_tokens_original):
                key, dtype = self._key_of[id(table[adapter])], table[adapter].dtype
                if key not in self._given and self._has_another_base(source):
                    if _initialisation(self._host.peft_config[adapter]) is False:
                        raise _refusal(key, "its configuration asks for random values")
                    values[key] = functools.partial(self._rows, source, rows, dtype)
        return values

    def _layer(self, prefix: str, layer: nn.Module) -> _Layer:
        plain = wrappers.unwrapped(layer)
        keys = {name: self._key_of[id(tensor)] for name, tensor in named_tensors(layer)}
        base_keys = {name: self._key_of[id(tensor)] for name, tensor in named_tensors(plain)}
        elements = {element for name in keys for element in name.split(".")}
        configs = {name: each for name, each in self._host.peft_config.items() if name in elements}
        return _Layer(wrappers.without_torch_wrappers(prefix), plain, keys, base_keys, configs)

    def _of_layer(self, layer: _Layer) -> dict[str, Value]:
        configs, base = layer.configs.values(), layer.base_keys.values()
        own = [key for key in layer.adapter_keys if key not in self._given]
        keys = [key for key in own if self._is_empty(key)]
        if own and not keys and any(map(_may_read_base, configs)):
            if any(map(self._has_another_base, base)):
                raise _refusal(own[0], "it was computed from other weights than its base now gets")
        # Files that hold the adapter among the base's weights hold what it has left of those.
        is_made_anew = keys or any(key in self._restored for key in layer.adapter_keys)
        if is_made_anew and any(map(may_change_base, configs)):
            keys += [k for k in base if k not in self._restored and self._has_another_base(k)]
        if not keys:
            return {}
        for config in configs:
            if str(_initialisation(config)).startswith(_NEEDING_MORE):
                raise _refusal(keys[0], f"{_initialisation(config)!r} needs more than the weights")
            if getattr(config, "target_modules_to_tie", None):
                raise _refusal(keys[0], "ensure_weight_tying makes it a view of another")
        return {key: functools.partial(self._value, layer, key) for key in keys}

    def _value(self, layer: _Layer, key: str) -> torch.Tensor:
        if not self._latest or self._latest[0] != layer.path:
            self._latest = layer.path, self._adapted_again(layer)
        value, like = self._latest[1].get(key), tensor_at(self._module, key)
        if value is None or value.shape != like.shape or value.is_meta or value.isnan().any():
            raise _refusal(key, "it depends on more than its own layer")
        return value.detach().to(like.dtype)

    def _adapted_again(self, layer: _Layer) -> dict[str, torch.Tensor]:
        """The layer's tensors by key, once PEFT has adapted a model that has nothing else."""
        import peft

        configs = layer.configs.values()
        needs_base = any(map(_may_read_base, configs))
        base = {
            name: self._read(key).clone()
            if needs_base
            else _no_values(tensor_at(self._module, key))
            for name, key in layer.base_keys.items()
        }
        model = _nested(layer.path, twin_of(layer.plain, base))
        with torch.random.fork_rng(devices=[]), warnings.catch_warnings(action="ignore"):
            torch.default_generator.manual_seed(mix(self._seed, zlib.crc32(layer.path.encode())))
            for name, config in layer.configs.items():
                config = copy.deepcopy(config)
                vars(config).update(dict.fromkeys(vars(config).keys() & _BEYOND_ONE_LAYER))
                try:
                    peft.inject_adapter_in_model(config, model, name)
                except Exception as error:
                    raise _refusal(layer.adapter_keys[0], f"PEFT raised {error!r}") from error
        adapted = model.get_submodule(layer.path)
        tensors = {layer.keys[name]: x for name, x in named_tensors(adapted) if name in layer.keys}
        if needs_base and not any(map(may_change_base, configs)):
            for key in layer.base_keys.values():
                if key not in tensors or not torch.equal(tensors[key], self._read(key)):
                    raise _refusal(layer.adapter_keys[0], f"its method also changes {key}")
        return tensors

    def _check_is_random_prompt(self, key: str) -> None:
        """Refuses a tensor outside the layers, unless its own module initialises it as PEFT does."""
        _, is_prompt, rest = key.partition("prompt_encoder.")
        if not is_prompt:
            raise _refusal(key, "it belongs to no one layer")
        config = self._host.peft_config[rest.partition(".")[0]]
        is_random = getattr(config, "prompt_tuning_init", "RANDOM") == "RANDOM"
        is_known = config.peft_type in ("PROMPT_TUNING", "P_TUNING", "PREFIX_TUNING")
        if not (is_known and is_random) or isinstance(_initialisation(config), str):
            raise _refusal(key, "it is not a random prompt")


def _no_values(like: torch.Tensor) -> torch.Tensor:
    """A tensor that takes no memory, and shows in whatever is computed from it."""
    value = math.nan if like.is_floating_point() else 0
    return torch.full((), value, dtype=like.dtype, device="cpu").expand(like.shape)


def _nested(path: str, module: nn.Module) -> nn.Module:
    """A model that has only `module`, at `path`."""
    for name in reversed(path.split(".")):
        parent = nn.Module()
        parent.add_module(name, module)
        module = parent
    return module
