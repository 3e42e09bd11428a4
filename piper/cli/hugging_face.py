"""Captures a language model of transformers from its configuration alone, to plan its training."""

import itertools
import json
import tempfile
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import piper
from piper.errors import PiperError
from piper.graph import ir_of
from piper.util import io, printing
from piper.util.limits import check_tasks

if TYPE_CHECKING:
    import torch

HUB = "https://huggingface.co/"
USUAL_SEQUENCE = 4096
_CONFIG = "config.json"
_OWN_FUNCTION = "capture it in a function of your own, and give file.py:function"


def capture_config(
    name: str,
    rows: int,
    sequence: int | None = None,
    dtype: Literal["mixed", "bfloat16", "float32"] = "mixed",
    attention: Literal["sdpa", "eager"] | None = None,
    layers: int | None = None,
) -> "piper.Graph":
    """Captures a step of next-token training with fused AdamW and clipping, on `meta`.

    Neither the weights nor the batch take any memory, and only config.json is downloaded. The layers are
    tagged LAYER, and their experts EP.

    Args:
        name: A model on the Hugging Face Hub, a folder with a config.json, or such a file.
        rows: The sequences in the whole batch of a step. They have no padding.
        sequence: The tokens in each. By default 4,096, or the model's maximum if that is less.
        dtype: "mixed" computes in bfloat16, with float32 weights and optimizer state. The other two are
            the type of the weights and the state as well.
        attention: The `attn_implementation` of transformers. By default "sdpa" if the model has it.
        layers: Another number of layers.
    """
    import torch

    config = _read_config(name)
    if layers:
        _set_layers(config, layers)
    if config.num_hidden_layers < 1:
        raise PiperError(f"{name} has no layers.")
    check_tasks(config.num_hidden_layers, 1)
    ids = torch.empty(rows, _sequence(config, sequence, name), dtype=torch.int64, device="meta")
    model = _build(
        config, name, torch.bfloat16 if dtype == "bfloat16" else torch.float32, attention
    )
    return piper.capture(
        _loss,
        model,
        {"input_ids": ids, "labels": torch.empty_like(ids)},
        optimizer=torch.optim.AdamW(model.parameters(), fused=True),
        tags={"LAYER": f"{_path_of_layers(model, name)}.*"},
        clip_norm=1.0,
        compute_dtype="bfloat16" if dtype == "mixed" else None,
    )


def _loss(model: "torch.nn.Module", batch: dict[str, Any]) -> Any:
    return model(**batch, use_cache=False).loss


def summary(graph: "piper.Graph") -> str:
    """Describes in one line the model and the batch that `capture_config` has made."""
    model: Any = ir_of(graph).model
    weights = [weight.array for weight in model.weights.values() if weight.trainable]
    rows, sequence = model.example.tree.leaves[0].shape
    tape = model.whole_specialization.traced
    stored = Counter(array.dtype for array in weights).most_common(1)[0][0]
    is_mixed = stored == "float32" and any(array.dtype == "bfloat16" for array in tape.values)
    is_fused = any(operation.role == "attention" for operation in tape.operations)
    return (
        f"{_rounded(sum(array.size for array in weights))} parameters in "
        f"{printing.count(len(graph.values('LAYER')), 'layer')}; "
        f"{'bfloat16 with float32 weights' if is_mixed else stored}, "
        f"{'fused' if is_fused else 'no fused'} attention; "
        f"{printing.count(rows, 'sequence')} of {sequence:,} tokens"
    )


def _rounded(number: int) -> str:
    """Writes a number of parameters as model cards do: 135M, or 8.03B."""
    rounded = float(f"{number:.3g}")
    units = {"T": 1e12, "B": 1e9, "M": 1e6, "K": 1e3, "": 1}
    return next(f"{rounded / size:g}{unit}" for unit, size in units.items() if rounded >= size)


def _read_config(name: str) -> Any:
    """Returns the configuration of a causal language model that transformers itself implements."""
    try:
        import transformers
    except ImportError:
        raise PiperError(
            f"To read {name}, Piper needs transformers.\nInstall it, or Piper's extra 'transformers'."
        ) from None
    path = _config_file(name)
    contents = io.read_json(path)
    kind = contents.get("model_type") if isinstance(contents, dict) else None
    if not isinstance(kind, str):
        raise PiperError(f"{path} has no model_type, and so is no configuration of transformers.")
    if kind not in transformers.CONFIG_MAPPING:
        raise PiperError(
            f"{name} has the model_type {kind!r}, which transformers {transformers.__version__} lacks. "
            f"Piper runs no code that comes with a model.\nUpgrade transformers, or {_OWN_FUNCTION}."
        )
    # transformers reads only files, and only UTF-8 with no byte order mark.
    with tempfile.TemporaryDirectory() as folder:
        io.write(Path(folder, _CONFIG), json.dumps(contents).encode())
        try:
            config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        except Exception as error:
            raise PiperError(f"transformers refuses {path}: {_gist(error)}") from error
    _check_causal(config, name)
    return config


def _config_file(name: str) -> Path:
    """Returns the local config.json that `name` stands for, which it may have to download."""
    from huggingface_hub import errors, hf_hub_download

    path = Path(name).expanduser()
    if path.is_file():
        return path
    if path.is_dir():
        if not (path / _CONFIG).is_file():
            raise PiperError(f"The folder {name} has no {_CONFIG}.")
        return path / _CONFIG
    repository, instead = (
        name.removeprefix(HUB).removesuffix("/"),
        f"give a folder with its {_CONFIG}",
    )
    try:
        return Path(hf_hub_download(repository, _CONFIG))
    except errors.HFValidationError:
        raise PiperError(f"There is no file or folder {name}.") from None
    except errors.GatedRepoError:
        raise PiperError(
            f"{name} is a gated model.\nAsk for access at {HUB}{repository} and run "
            f"`hf auth login`, or {instead}."
        ) from None
    except errors.RepositoryNotFoundError:
        raise PiperError(
            f"There is no folder {name}, and no such model on the Hugging Face Hub.\n"
            "Check the spelling. For a private model, run `hf auth login`."
        ) from None
    except errors.RemoteEntryNotFoundError:
        raise PiperError(
            f"{name} has no {_CONFIG}.\nFor an adapter or a GGUF file, name the base model."
        ) from None
    except Exception as error:
        raise PiperError(
            f"There is no folder {name}, and the Hugging Face Hub did not give its {_CONFIG}: "
            f"{_gist(error)}\nCheck the name and the connection, or {instead}."
        ) from error


def _check_causal(config: Any, name: str) -> None:
    from transformers.models.auto import modeling_auto

    if not config.is_encoder_decoder and config.get_text_config() is not config:
        raise PiperError(
            f"{name} is a multimodal model ({config.model_type}), and its configuration does not tell what "
            f"a batch holds.\nTo plan its language model alone, save its text_config as a {_CONFIG}. "
            f"For all of it, {_OWN_FUNCTION}."
        )
    causal = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(config.model_type)
    if config.architectures:
        is_causal = any(n == causal or n.endswith("ForCausalLM") for n in config.architectures)
    else:
        is_causal = config.model_type not in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES
    if not causal or not is_causal or config.is_encoder_decoder:
        kind = ", ".join(config.architectures or [config.model_type])
        raise PiperError(
            f"{name} is no causal language model, but {kind}.\nTo plan it, {_OWN_FUNCTION}."
        )


def _set_layers(config: Any, layers: int) -> None:
    """Changes the number of layers. Lists with an entry for each, such as `layer_types`, repeat."""
    for key, value in list(vars(config).items()):
        is_by_layer = isinstance(value, list) and len(value) == config.num_hidden_layers
        if is_by_layer and ("layer" in key or "block" in key):
            setattr(config, key, list(itertools.islice(itertools.cycle(value), layers)))
    config.num_hidden_layers = layers


def _sequence(config: Any, wanted: int | None, name: str) -> int:
    longest = getattr(config, "max_position_embeddings", None)
    if not isinstance(longest, int) or longest < 1:
        return wanted or USUAL_SEQUENCE
    if wanted and wanted > longest:
        key = config.attribute_map.get("max_position_embeddings", "max_position_embeddings")
        raise PiperError(
            f"{name} takes sequences of up to {longest:,} tokens, not {wanted:,}.\n"
            f"To plan for longer ones, raise {key} in a copy of its {_CONFIG}."
        )
    return wanted or min(longest, USUAL_SEQUENCE)


def _build(config: Any, name: str, dtype: "torch.dtype", attention: str | None) -> Any:
    import torch
    from transformers import AutoModelForCausalLM

    from_config: Any = AutoModelForCausalLM.from_config
    try:
        with torch.device("meta"):
            model = from_config(
                config, dtype=dtype, attn_implementation=attention, trust_remote_code=False
            )
    except Exception as error:
        raise PiperError(f"transformers cannot build {name}: {_gist(error)}") from error
    return model.train()


def _path_of_layers(model: Any, name: str) -> str:
    """Returns the path of the outermost list that has a module for each layer."""
    import torch

    paths = [
        path
        for path, module in model.named_modules()
        if isinstance(module, torch.nn.ModuleList) and len(module) == model.config.num_hidden_layers
    ]
    if not paths:
        raise PiperError(f"{name} has no list of its layers.\nTo tag them, {_OWN_FUNCTION}.")
    return str(min(paths, key=lambda path: path.count(".")))


def _gist(error: BaseException) -> str:
    """Returns another library's message on one line, or that of the error which it wraps."""
    cause = error.__cause__ if isinstance(error.__cause__, Exception) else error
    return " ".join(str(cause).split()) or type(cause).__name__
