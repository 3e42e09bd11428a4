"""Tells a path from the name of a model on the Hugging Face hub, and downloads such a model."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from piper.errors import CheckpointError
from piper.runtime.checkpoint import unread, weight_files

_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")
_FILE_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".json")


def locate(given: str | os.PathLike[str], bare_names: bool, download: bool = True) -> Path:
    """The file or folder that `given` stands for. What exists on this machine comes first.

    Args:
        given: A path, or a name on the hub.
        bare_names: Whether a name may lack its owner, as "gpt2" does.
        download: If False, a name stands only for what is in the hub's cache.
    """
    path = Path(given).expanduser()
    if os.path.exists(path):
        return path
    if not isinstance(given, str) or not _NAME.fullmatch(given) or given.endswith(_FILE_SUFFIXES):
        raise CheckpointError(f"{path} does not exist.")
    if "/" not in given and not bare_names:
        raise CheckpointError(
            f"{path} does not exist.\nA name on the hub has the form owner/model."
        )
    if "/" in given and path.parent.is_dir():
        raise CheckpointError(
            f"{path} does not exist, though the folder {path.parent} does.\nIf it is a name on the "
            "hub, give huggingface_hub.snapshot_download(name)."
        )
    try:
        return _snapshot(given, download)
    except Exception as error:  # each HTTP client has errors of its own
        reason = str(error).strip().partition("\n")[0]
        raise CheckpointError(
            f"{given} does not exist in {Path.cwd()}, and the Hugging Face hub gave no model of that "
            f"name.\nCheck the spelling. The hub's client said: {type(error).__name__}: {reason}"
        ) from error


def _snapshot(name: str, download: bool) -> Path:
    """Fetches the files that `from_pretrained` would, and none of the weights' other formats."""
    from huggingface_hub import snapshot_download

    def fetch(files: Sequence[str]) -> Path:
        patterns = [weight_files.CONFIG, *files]
        return Path(snapshot_download(name, allow_patterns=patterns, local_files_only=not download))

    config, adapter, pickled_adapter = weight_files.ADAPTER_FILES
    first = [weight_files.SINGLE, weight_files.INDEX, config, adapter, *unread.QUANTISATION_FILES]
    folder = fetch(first)
    if (folder / config).exists() and not (folder / adapter).exists():
        fetch([pickled_adapter])
    for entry in weight_files.entry_names(folder):
        if not (folder / entry).exists() and entry not in first:
            fetch([entry])
        if (folder / entry).exists():
            files = weight_files.files_named_by(folder / entry)
            if missing := [str(file.relative_to(folder)) for file in files if not file.exists()]:
                fetch(missing)
            break
    return folder
