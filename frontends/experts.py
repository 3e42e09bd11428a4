"""`experts`: a mixture-of-experts layer that `shard` can spread over devices."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import torch

from piper.errors import CaptureError
from piper.frontends.protocol import Code, Kernels, Segment
from piper.frontends.registry import frontend_for_experts
from piper.frontends.tape import Operation, Tape, at_line
from piper.frontends.util.arrays import as_tensor, dtype_of
from piper.frontends.util.slicing import ancestors
from piper.frontends.util.trees import Tree
from piper.ir.expert_kernels import ExpertKernels, GroupedInfo
from piper.ir.regions import Array

LEAST_TILE = 16
_MOST_TILE = 2**15
"""Larger tiles are no faster, and their traces would take host memory in proportion to the batch."""
_TRIAL_ROWS = 64
"""The trial computes on the host, where a large batch's tile can take minutes."""


def experts(
    function: Callable[[Any, Any], Any], weights: Any, x: Any, chosen: Any, gates: Any
) -> Any:
    """A layer of experts: sends each token to its chosen experts, and sums their answers by `gates`.

    It is ordinary PyTorch or JAX outside `piper.capture`. Inside, the experts become a region tagged
    EP, which `piper.shard` can divide among devices. See `docs/experts.md`.

    Args:
        function: One expert, as `function(its weights, tokens)`. It must treat each token on its own,
            draw no random numbers, and use no other weight.
        weights: A weight of the model, or any nesting of them. Their first axis counts the experts.
        x: The tokens, `[..., width]`.
        chosen: The numbers of each token's k experts, `[..., k]`.
        gates: The factor of each of those experts' answers, `[..., k]`.

    Example:
        >>> import torch, piper
        >>> def expert(w, tokens):
        ...     return torch.relu(tokens @ w["up"]) @ w["down"]
        >>> weights = {"up": torch.randn(4, 8, 32), "down": torch.randn(4, 32, 8)}
        >>> x, router = torch.randn(16, 8), torch.nn.Linear(8, 4)
        >>> gates, chosen = router(x).softmax(-1).topk(2)
        >>> piper.experts(expert, weights, x, chosen, gates).shape
        torch.Size([16, 8])
    """
    kind: type = type(x)
    frontend = frontend_for_experts(kind)
    tree = Tree.of(weights, frontend.unpack)
    counts = {tuple(leaf.shape[:1]) for leaf in tree.leaves}
    if len(counts) != 1 or counts == {()}:
        shapes = ", ".join(str(list(leaf.shape)) for leaf in tree.leaves) or "none"
        raise CaptureError(
            f"The first axis of all the experts' weights counts the experts, but their shapes are "
            f"{shapes}.\nStack each weight over the experts."
        )
    if not (x.shape[:-1] == chosen.shape[:-1] and chosen.shape == gates.shape and x.shape):
        raise CaptureError(
            f"For tokens x of the shape {list(x.shape)}, chosen and gates both have the shape "
            f"{[*x.shape[:-1], 'k']}, not {list(chosen.shape)} and {list(gates.shape)}."
        )
    return frontend.apply_experts(function, tree, x, chosen, gates)


def weighted_answers(answers: Callable[[Any, Any], Any], x: Any, chosen: Any, gates: Any) -> Any:
    """Each token's weighted sum. `answers(tokens, chosen)` maps matrices to a row for each choice."""
    rows = answers(x.reshape(-1, x.shape[-1]), chosen.reshape(-1, chosen.shape[-1]))
    return (rows.reshape(*chosen.shape, -1) * gates[..., None]).sum(-2)


def check_answer(answer: Any, rows: int) -> None:
    """Refuses an expert's result that does not have one row for each of the `rows` it was given."""
    if len(getattr(answer, "shape", ())) != 2 or answer.shape[0] != rows:
        returned = list(answer.shape) if hasattr(answer, "shape") else type(answer).__name__
        raise CaptureError(
            f"Given {rows} rows, an expert must return [{rows}, width], not {returned}."
        )


def not_given() -> CaptureError:
    """The error for an expert that uses an array from outside its arguments."""
    return CaptureError(
        "An expert's function uses an array of the model or the batch that it was not given.\n"
        "Pass it among the weights, stacked over the experts, or apply it outside piper.experts."
    )


KernelsByShape = Callable[[int, int], Kernels]
"""Gives the kernels for a number of experts, and a number of rows for all of them together."""


class GroupedCode(GroupedInfo, Protocol):
    """The `Code` of all of a device's experts at once. Its kernels take the stacked weights.

    If it is ragged, their inputs are the rows `[rows, width]` in the order of their experts, and a NumPy
    array of how many each expert has, which is at least 1. Rows beyond those are to be ignored, and
    their answers may be anything. Otherwise the one input is `[experts, rows of each, width]`.
    """

    def load(self, device: torch.device, compiles: bool) -> KernelsByShape | None:
        """None if the expert cannot be grouped on this device."""


@dataclass(frozen=True)
class ExpertLayer:
    """The payload of the `Operation` that stands for a layer of experts. Piper makes its kernels.

    The operation takes the tokens sorted by expert, how many each expert has, and then the stacked
    weights. It gives one answer for each of those tokens.

    Args:
        trace: A function `trace(tape, values)` that writes one expert to a tape, and returns the value
            of its answer. `values` are some tokens, and then that expert's weights.
        group: Optional. Makes the code of all experts at once, from the `Segment` of one expert on one
            token.
    """

    trace: Callable[[Tape, Sequence[int]], int]
    group: Callable[[Segment], GroupedCode] | None = field(default=None, kw_only=True)


def per_expert(
    segment: Segment,
    code: Callable[[Segment], Code],
    is_rowwise: Callable[[Segment], bool],
    tried: dict[object, Any],
) -> ExpertKernels:
    """The kernels of a segment that ends in an `ExpertLayer` operation.

    An expert that `is_rowwise` cannot show to keep its rows apart is tried on random weights of its full
    size. `tried` caches the codes of earlier layers.
    """
    *views, routed = segment.operations
    rows, _, *stacks = routed.inputs
    sources = [_weight_behind(value, views, segment, routed) for value in stacks]
    if len(set(sources)) < len(sources):
        raise CaptureError(
            f"The experts{at_line(routed)} are given one weight twice.\nGive it once."
        )
    arrays = [replace(segment.values[v], shape=segment.values[v].shape[1:]) for v in stacks]
    count, (total, width) = segment.values[stacks[0]].shape[0], segment.values[rows].shape

    def traced(size: int) -> Segment:
        tape = Tape()
        given = [tape.value(replace(segment.values[rows], shape=(size, width)))]
        of_expert = dict(zip(sources, map(tape.value, arrays), strict=True))
        answer = routed.payload.trace(tape, [*given, *of_expert.values()])
        operations = ancestors(tape.operations, [answer])
        if random := next((each for each in operations if each.random), None):
            raise CaptureError(
                f"An expert draws random numbers, with {random.name}{at_line(random)}, which would depend "
                "on how its rows are grouped.\nApply dropout to the result of piper.experts."
            )
        return Segment(
            tape.values,
            operations,
            tuple(given),
            tuple(of_expert[weight] for weight in segment.weights),
            (answer,),
            tuple(given) if segment.gradient_inputs else (),
            tuple(of_expert[weight] for weight in segment.gradient_weights),
            (answer,) if segment.gradient_outputs else (),
        )

    # About an eighth, a half and twice an expert's even share.
    least = min(max(LEAST_TILE, 1 << (total // count // 16).bit_length()), _MOST_TILE // 16)
    sizes = [size for size in (least, 4 * least, 16 * least) if size <= max(least, total)]
    on_least = traced(least)
    smallest = code(on_least)
    expert_weights = [arrays[sources.index(weight)] for weight in segment.weights]
    key = (smallest.key, len(sizes))
    if key not in tried:
        few = min(least, _TRIAL_ROWS)
        if not is_rowwise(on_least) and _mixes_rows(
            smallest if few == least else code(traced(few)),
            replace(segment.values[rows], shape=(few, width)),
            expert_weights,
        ):
            raise CaptureError(
                f"An expert{at_line(routed)} answers one row according to the others, so its result would "
                "depend on how rows are grouped.\nTake statistics of the tokens outside piper.experts."
            )
        tiles = {size: smallest if size == least else code(traced(size)) for size in sizes}
        tried[key] = tiles, _grouped(routed.payload, traced, on_least)
    tiles, grouped = tried[key]
    return ExpertKernels(
        tiles,
        tuple(array.shape for array in expert_weights),
        tuple(map(segment.weights.index, segment.gradient_weights)),
        segment.values[routed.outputs[0]],
        bool(segment.gradient_inputs),
        grouped,
    )


def _grouped(
    layer: ExpertLayer, traced: Callable[[int], Segment], tile: Segment
) -> GroupedCode | None:
    """The code of all experts at once, if an expert does to one row what it does to those of `tile`."""
    if layer.group is None:
        return None
    try:
        row = traced(1)
    except Exception:  # as after a `squeeze()`, which takes the axis of the rows too
        return None

    def outline(segment: Segment) -> list[tuple[str, list[int]]]:
        # Whether a view is needed may depend on a size being 1.
        computing = (each for each in segment.operations if not each.rearranges)
        return [(op.name, [len(segment.values[v].shape) for v in op.outputs]) for op in computing]

    return layer.group(row) if outline(row) == outline(tile) else None


def _mixes_rows(code: Code, rows: Array, weights: Sequence[Array]) -> bool:
    """Whether an expert's answer to a row changes with the other rows, as tried on two sets of them."""
    generator, kernels = torch.Generator().manual_seed(0), code.load(torch.device("cpu"))

    def drawn(array: Array, scale: float) -> torch.Tensor:
        return torch.randn(array.shape, generator=generator).mul_(scale).to(dtype_of(array))

    drawn_weights = [drawn(array, max(array.shape, default=1) ** -0.5) for array in weights]
    first, second, kept = drawn(rows, 1), drawn(rows, 8), rows.shape[0] // 2
    second[kept] = first[kept]
    answers = (
        as_tensor(kernels.forward([each], drawn_weights, 0)[0][0])[kept] for each in (first, second)
    )
    return not torch.equal(*(each.nan_to_num() for each in answers))


def _weight_behind(
    value: int, views: Sequence[Operation], segment: Segment, routed: Operation
) -> int:
    """The weight of which `value` is a reshape. Anything else is refused."""
    for view in reversed(views):
        if value in view.outputs and view.role == "reshape":
            value = view.inputs[0]
    if value not in segment.weights:
        raise CaptureError(
            f"The experts{at_line(routed)} are given an array that is computed, and so could not be "
            "divided among devices.\nGive the model's own weights, stacked over the experts, and "
            "cast or transpose them inside the expert's function."
        )
    return value
