"""Finds the settings that turn off LayerDrop and SpecAugment, for a message."""

import re
from typing import Any

from piper.frontends.watching.reach import objects_within

_LAYER_DROP = re.compile(r"\w*layer_?drop(_(p|prob|probability|rate))?")
_SPEC_AUGMENT = re.compile(r"mask_(time|feature)_prob")


def how_to_turn_off(*roots: Any) -> str:
    """A sentence with the settings to change in what `roots` hold, or nothing if none is on.

    Those of configs are preferred to the copies that modules keep.
    """
    of_configs, of_others = dict[str, None](), dict[str, None]()
    for node in objects_within(*roots):
        if not isinstance(node, type) and hasattr(type(node), "__weakref__"):
            found = of_configs if "config" in type(node).__name__.lower() else of_others
            found.update(dict.fromkeys(_settings(getattr(node, "__dict__", {}))))
    if of_configs:
        return f"Set {' and '.join(of_configs)} in the config, before the model is built."
    return f"Set {' and '.join(of_others)} in the model." if of_others else ""


def _settings(fields: dict[str, Any]) -> list[str]:
    rates = [name for name, value in fields.items() if type(value) is float and value > 0]
    settings = [f"{name}=0.0" for name in rates if _LAYER_DROP.fullmatch(name)]
    masks = [f"{name}=0.0" for name in rates if _SPEC_AUGMENT.fullmatch(name)]
    if masks and "apply_spec_augment" in fields:
        masks = ["apply_spec_augment=False"] if fields["apply_spec_augment"] else []
    return settings + masks
