"""What files of weights hold beyond the model's own tensors, and whether it can be left unread.

A tensor of another head can. One that a weight is not itself without, such as its scale, cannot.
"""

import re
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

from piper.errors import CheckpointError, PiperError
from piper.util import io, printing

DEQUANTISE = "Dequantise the model and save it in a plain type, such as bfloat16."

_BOOKKEEPING = re.compile(r"(^|\.)(position_ids|inv_freq|num_batches_tracked|_extra_state)$")
"""Older releases saved these, and models now compute them or do without."""
_CAUSAL_MASK = r"\.(attn|attention)\.(masked_)?bias$"
"""As GPT-2 and its kin saved theirs, in a module that has no weight of its own."""
_ATTACHMENT = re.compile(
    r"scale|scb|zero|zp|offset|max|quant|qweight|g_idx|packed|codebook|lora|adapter|delta"
    r"|parametrizations|bias|_(g|v|u|orig|mask)$",
    re.IGNORECASE,
)
"""The names of tensors that modify a weight.

Needed only where a name's place does not tell: in a module that holds more than one layer.
"""
_QUANTISATION_KEYS = ("quantization_config", "compression_config", "quantization")
QUANTISATION_FILES = ("hf_quant_config.json", "quantize_config.json", "quant_config.json")


def unread_tensors(
    path: Path,
    extra: Iterable[str],
    known: Collection[str],
    read: Collection[str],
    ignored: Iterable[str],
) -> list[str]:
    """Those of `extra` that deserve a warning. One that belongs to a layer that is read is refused.

    Args:
        path: The files, for messages.
        extra: The names in the files that are not read.
        known: Every name that a tensor of the model may have there.
        read: Those of `known` that name a tensor which is read.
        ignored: Regular expressions of what the model expects to find and not to need.
    """
    extra = [name for name in extra if name not in known and not _BOOKKEEPING.search(name)]
    for pattern in ignored:
        extra = [name for name in extra if not re.search(pattern, name)]
    modules = {module for name in known for module in _modules_above(name)}
    containers = {"", *(_parent(module) for module in modules)}
    owners = set(map(_parent, read))

    def belongs_to_a_layer(name: str) -> bool:
        module = next((each for each in _modules_above(name) if each in modules), "")
        element = name.removeprefix(module).lstrip(".").partition(".")[0]
        if module not in owners:
            return False
        below_a_weight = f"{module}.{element}".lstrip(".") in read
        return module not in containers or below_a_weight or bool(_ATTACHMENT.search(element))

    if attached := list(filter(belongs_to_a_layer, extra)):
        raise CheckpointError(
            f"{path} has {printing.some(attached)}, which the model lacks. The weights of the same "
            "layer would mean something else without it.\nDequantise a quantised model, merge an "
            "adapter or a parametrisation into the weights, or build the model with that tensor. "
            "If it is not needed, save the files without it."
        )
    return [name for name in extra if not re.search(_CAUSAL_MASK, name)]


def _parent(name: str) -> str:
    return name.rpartition(".")[0]


def _modules_above(name: str) -> Iterator[str]:
    """Yields the modules that contain `name`, from the nearest to the root, whose name is empty."""
    while name:
        name = _parent(name)
        yield name


def check_not_quantised(folder: Path) -> None:
    """Refuses a folder whose configuration says that its tensors are codes."""
    for name in QUANTISATION_FILES:
        if (folder / name).exists():
            raise CheckpointError(
                f"{folder} has {name}, so its weights are quantised.\n{DEQUANTISE}"
            )
    path = folder / "config.json"
    if not path.exists():
        return
    try:
        config = io.read_json(path)
    except PiperError as error:
        raise CheckpointError(
            f"{error}\nIt would say whether the weights are quantised."
        ) from error
    # A model of several towers has a configuration for each.
    sections = [config, *config.values()] if isinstance(config, dict) else []
    for key in _QUANTISATION_KEYS:
        if any(isinstance(section, dict) and section.get(key) for section in sections):
            raise CheckpointError(
                f"{path} has {key}, so the weights are quantised, and Piper would read their codes."
                f"\n{DEQUANTISE} If that has been done, remove {key}."
            )


def check_no_adapter(folder: Path, read: Collection[Path]) -> None:
    """Refuses a folder with an adapter beside the weights, which `from_pretrained` would apply."""
    for adapter in folder.glob("adapter_model.*"):
        if adapter.absolute() not in read:
            raise CheckpointError(
                f"{folder} holds the adapter {adapter.name}, for which the model has no place.\n"
                "To train it further, give the model to peft's get_peft_model. Otherwise merge it into "
                "the weights, as merge_and_unload() does, or move it to another folder."
            )
