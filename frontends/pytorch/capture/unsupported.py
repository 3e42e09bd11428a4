"""Names what torch.export would drop or cannot take, with a repair for each."""

import linecache
import os
import traceback
from collections.abc import Iterable, Sequence
from types import FrameType
from typing import Any, NoReturn

import torch
from torch.nn.utils.rnn import PackedSequence
from torch.utils.checkpoint import CheckpointFunction

from piper.errors import CaptureError
from piper.frontends.util.source_lines import called_from, is_model_file, model_caller, model_line
from piper.frontends.watching.switches import how_to_turn_off

_TORCH = os.path.dirname(torch.__file__) + os.sep
_CUSTOM_OP = (
    "Write it as an autograd.Function, or a torch.library.custom_op with register_autograd."
)
KEEP_SHAPES = (
    "Keep all positions: compute on the whole tensor, and apply a mask with torch.where, or as a "
    "weight in a sum."
)
FLEX_REPAIR = (
    "Use scaled_dot_product_attention, with a mask in the place of mask_mod and score_mod. In "
    'transformers, set attn_implementation="sdpa".'
)
_FLEX_FILE = os.path.join("nn", "attention", "flex_attention.py")
_BRANCHES = {
    "nn/modules/batchnorm.py": "Give BatchNorm a momentum: with None, it reads its count in Python.",
    "nn/modules/transformer.py": (
        "Say whether the mask is causal, with is_causal=True or False (tgt_is_causal in a decoder)."
    ),
}
"""The repairs for torch's own branches on values, by the file that they are in."""
_BY_MESSAGE = {
    ".numpy() is not supported": "NumPy cannot be traced: use torch, or prepare the batch beforehand.",
    "FakeTensor.__format__": "A traced tensor has no value to print. Return it in aux.",
    "support for cuda": "Leave out cuda() and to('cuda'): workers choose their own devices.",
    "not compiled with CUDA": "Leave out cuda() and to('cuda'): workers choose their own devices.",
    "maximum recursion depth": "It calls itself without end, or its modules are nested too deep.",
}


def line_of(frames: Iterable[tuple[FrameType, int]]) -> str:
    return model_line(((frame.f_code.co_filename, number) for frame, number in frames), (_TORCH,))


def place_of(frames: Sequence[tuple[FrameType, int]]) -> str:
    """The model's line for an error. For one in a library's helper, it also names the model's own."""
    return called_from(line_of(frames), model_caller(frames))


def is_torch_file(filename: str) -> bool:
    return filename.startswith(_TORCH)


def _switches(frames: Iterable[FrameType]) -> str:
    """How to turn off LayerDrop or SpecAugment in the modules whose methods these frames run."""
    of_model = (frame for frame in frames if is_model_file(frame.f_code.co_filename))
    modules = (frame.f_locals.get("self") for frame in of_model)
    return how_to_turn_off(*(each for each in modules if isinstance(each, torch.nn.Module)))


def check_no_autocast() -> None:
    if torch.is_autocast_enabled("cpu") or torch.is_autocast_enabled("cuda"):
        raise CaptureError(
            "The model is being traced under torch.autocast, which would not reach the workers.\n"
            "Put the autocast inside the loss function."
        )


def check_no_torchscript(model: torch.nn.Module) -> None:
    for path, module in model.named_modules():
        if isinstance(module, torch.jit.ScriptModule):
            raise CaptureError(
                f"{path or 'The model'} is a TorchScript module, which torch.export does not take.\n"
                "Give the module as it was before torch.jit.script or torch.jit.trace."
            )


def check_call(function: Any, source: str) -> None:
    """Refuses a call that torch.export would drop or record wrongly."""
    if function is torch.Tensor.register_hook:
        raise CaptureError(
            f"Tensor.register_hook at {source} would be dropped by torch.export, which changes "
            f"the gradient.\n{_CUSTOM_OP}"
        )
    if function in (torch.autograd.grad, torch.autograd.backward, torch.Tensor.backward):
        raise CaptureError(
            f"torch.autograd.{function.__name__} at {source} runs a backward pass inside the loss, "
            "which torch.export does not record faithfully.\n"
            "Write the derivative by hand. A gradient penalty's can also be a finite difference."
        )


def refuse_function(function: type) -> NoReturn:
    reentrant = function is CheckpointFunction
    raise CaptureError(
        f"The model uses the autograd.Function {function.__name__}, whose backward torch.export "
        f"would drop.\n{'Call checkpoint with use_reentrant=False.' if reentrant else _CUSTOM_OP}"
    )


def valueless(path: str) -> CaptureError:
    return CaptureError(
        f"The tensor {path} is on the meta device, but is neither a parameter nor a buffer, so nothing "
        "would give it a value.\nMake it a buffer with register_buffer, or make it on the CPU."
    )


def check_result(node: Any) -> None:
    if isinstance(node, torch.SymFloat | torch.SymInt | torch.SymBool):
        raise CaptureError(
            "The loss function returns a Python number that it took from a tensor, as item() does.\n"
            "Return the tensor itself. Scalars in aux come back as floats."
        )


def check_dense(what: str, tensor: torch.Tensor) -> None:
    if tensor.layout != torch.strided:
        raise CaptureError(
            f"{what} is a sparse tensor, which workers cannot hold.\n"
            "Make it dense outside the loss, with to_dense(), or use index_add on its indices."
        )


def explain(error: Exception, data_at: str = "") -> CaptureError:
    """The error for a loss that fails to export, with the user's line and a repair.

    `data_at` is the line at which the model first used `Tensor.data`, if it did.
    """
    frames = list(traceback.walk_tb(error.__traceback__))[::-1]
    source = place_of(frames)
    message = str(error).strip().split("\n")[0]
    problem = f"{type(error).__name__}: {message}"
    usual = "Check that loss(model, batch) runs as it is, and that torch.export.export takes it."
    repair = next((each for text, each in _BY_MESSAGE.items() if text in message), usual)
    if any(frame.f_code.co_filename.endswith(_FLEX_FILE) for frame, _ in frames):
        problem = "flex_attention compiles kernels of its own, which Piper cannot cut."
        repair = FLEX_REPAIR
    elif type(error).__name__ == "UncapturedHigherOrderOpError":
        problem = "it calls a higher-order operator, such as torch.cond or torch.while_loop."
        repair = (
            "Compute both branches and choose with torch.where, or loop a fixed number of times."
        )
    elif any(map(_handles_packed_sequence, (frame for frame, _ in frames))):
        problem = "the shape of a packed sequence depends on the data."
        repair = "Run the layer on the padded batch, and mask or gather its outputs by the lengths."
    elif "data-dependent" in message or "DataDependent" in type(error).__name__:
        problem = "Python needs the value of a tensor there, and a trace has none."
        repair = _for_value(frames)
    elif "unbacked symbols" in message:
        problem, repair = "a shape depends on a number from the data.", KEEP_SHAPES
    elif "fake tensor in the exported program constant" in message:
        source, problem = data_at, "it uses a tensor that tracing lost sight of."
        repair = "If the model uses Tensor.data, use detach() or torch.no_grad() in its place."
    elif not source and isinstance(error, TypeError | AttributeError):
        repair = (
            "The first argument of capture is called as loss(model, batch). Check that this runs."
        )
    return CaptureError(
        f"The model does not export{f' at {source}' if source else ''}: {problem}\n{repair}"
    )


def _handles_packed_sequence(frame: FrameType) -> bool:
    """Whether it is torch's own code that makes a packed sequence, or that was given one."""
    if not is_torch_file(frame.f_code.co_filename):
        return False
    is_given_one = any(type(value) is PackedSequence for value in frame.f_locals.values())
    return is_given_one or frame.f_code.co_name == "pack_padded_sequence"


def _for_value(frames: Sequence[tuple[FrameType, int]]) -> str:
    """The repair for a use of a tensor's value, by torch's file or else by the model's line."""
    for frame, number in frames:
        filename = frame.f_code.co_filename
        if repair := _BRANCHES.get(filename.removeprefix(_TORCH)):
            return repair
        if frame.f_code.co_name in ("__index__", "__iter__") and is_torch_file(filename):
            return (
                "That length or index depends on the data. For len(x[mask]), write mask.sum(). In the "
                "place of a loop over the experts that got tokens, loop over all, or use piper.experts."
            )
        if is_model_file(filename):
            if "random" in frame.f_code.co_names and (switches := _switches(f for f, _ in frames)):
                return switches
            if "one_hot(" in linecache.getline(filename, number):
                return "Give one_hot its num_classes."
            break
    return (
        "Python code cannot branch on a tensor's values here, or turn them into numbers: "
        "keep the tensor, and use torch.where or a mask."
    )
