"""Exports the loss with its tags, and refuses what export would silently drop."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, NoReturn

import torch
from torch import nn

from piper.errors import CaptureError, PiperError
from piper.frontends.pytorch.capture import autograd_internals, export_internals
from piper.frontends.pytorch.capture.annotating import Annotating, current_line
from piper.frontends.pytorch.capture.attributes import (
    check_no_state,
    differing,
    keep_as_it_is,
    kept_tensors,
    restoring,
)
from piper.frontends.pytorch.capture.conditions import answering_conditions
from piper.frontends.pytorch.capture.functions import keeping_backwards
from piper.frontends.pytorch.capture.program import LossProgram
from piper.frontends.pytorch.capture.seeds import Seeds
from piper.frontends.pytorch.capture.unsupported import (
    check_dense,
    check_no_autocast,
    check_result,
    explain,
    refuse_function,
    valueless,
)
from piper.frontends.pytorch.experts import Expert, marking_experts
from piper.frontends.pytorch.ops.calls import Layout
from piper.frontends.pytorch.ops.default_dtype import default_dtype
from piper.frontends.util import torch_internals, torch_settings
from piper.frontends.util.patterns import never_called
from piper.frontends.util.trees import Tree, Unpacked
from piper.ir.tags import Numbering, annotate, recording


class LossModule(nn.Module):
    """The user's function as a module, with flat tensors going in and out."""

    def __init__(self, function: Callable[..., Any], model: nn.Module, trees: Sequence[Tree]):
        super().__init__()
        self.model = model
        self.function, self.trees = [function], trees  # in a list, lest a module be registered
        self.results: list[Tree] = []
        self.outer_settings: dict[str, Any] = {}
        """While the function runs: torch's settings as they were when it began."""

    def forward(self, *leaves: torch.Tensor) -> tuple[torch.Tensor, ...]:
        remaining = iter(leaves)
        arguments = [tree.build([next(remaining) for _ in tree.leaves]) for tree in self.trees]
        self.outer_settings.update(torch_settings.current())
        result = Tree.of(self.function[0](self.model, *arguments), torch_internals.unpack)
        self.outer_settings.clear()
        self.results.append(result)
        return tuple(torch.as_tensor(leaf) for leaf in result.leaves)


@dataclass(frozen=True)
class Exported:
    """An exported loss, with what was observed while it ran."""

    program: LossProgram
    result: Tree
    reached: set[str]
    """The parameters to which autograd would give a gradient, under all of their names."""
    experts: Sequence[Expert]
    seeded: Mapping[int, torch.Generator]
    """The streams of random numbers that are the same at every step, by their numbers."""
    step: LossModule
    """What was exported, with nothing of Piper's around the function."""
    draws_otherwise: bool = False
    """Whether its random numbers are drawn in another way than the function's own."""


Exporter = Callable[
    [LossModule, tuple[torch.Tensor, ...], AbstractContextManager[Any]],
    LossProgram,
]
"""Makes the program of a module on some arguments. The module runs under the modes that it is given."""


def _torch_export(
    step: LossModule, leaves: tuple[torch.Tensor, ...], modes: AbstractContextManager[Any]
) -> LossProgram:
    with restoring(step.model), modes:  # export leaves copies in place of lists and dicts
        return LossProgram.of(torch.export.export(step, leaves, strict=False))


def export(
    function: Callable[..., Any],
    model: nn.Module,
    trees: Sequence[Tree],
    tagged: Mapping[str, Sequence[str]],
    all_tags: bool = True,
    exporter: Exporter = _torch_export,
) -> Exported:
    """Exports `function(model, *trees)`.

    `trees` are the function's further arguments, and `tagged` the tags of module paths.

    With `all_tags`, the function must call a module of every tag.
    """
    check_no_autocast()
    observed: dict[str, Any] = {}
    assigned: list[str] = []
    scopes: list[ExitStack] = []

    def watched(model: nn.Module, *arguments: Any) -> Any:
        buffers, kept = dict(model.named_buffers(remove_duplicate=False)), kept_tensors(model)
        with restoring(model):
            with keeping_backwards(), _closing(scopes):
                returned = function(model, *arguments)
            _assign_in_place(model, buffers)
            assigned.extend(differing(kept, kept_tensors(model)))
        observed["result"] = Tree.of(returned, _unpack_result)
        observed["reached"] = _reached(model, observed["result"].leaves)
        return returned

    def attempt() -> LossProgram:
        with suppress(_InputReshaped), _tagging(model, tagged, all_tags, scopes):
            return _export(_OnInputs(watched, model, trees), trees, seeds, exporter)
        with _tagging(model, tagged, all_tags, scopes):
            return _export(_OnViews(watched, model, trees), trees, seeds, exporter)

    devices = (leaf.device for tree in trees for leaf in tree.leaves)
    seeds = Seeds(next(devices, torch.device("cpu")))
    with marking_experts(model) as experts, seeds.following():
        program = attempt()
        if streams := len(seeds.streams):  # only a second call tells which of them start again
            program = attempt()
        seeded = seeds.repeated(streams)
        if assigned:
            with suppress(_Finished):
                _export(_Twice(function, model, trees), trees, seeds, exporter)
    step = LossModule(function, model, trees)
    return Exported(program, experts=experts, seeded=seeded, step=step, **observed)


def _unpack_result(node: Any) -> Unpacked | None:
    check_result(node)
    return torch_internals.unpack(node)


class _Finished(PiperError):
    """Ends an export whose program is not wanted."""


class _InputReshaped(PiperError):
    """Raised at `unsqueeze_` and the like on an input, which export takes only on a view of it."""


class _OnInputs(LossModule):
    """The loss on the inputs themselves, which it must not reshape in place."""

    def forward(self, *leaves: torch.Tensor) -> tuple[torch.Tensor, ...]:
        layouts = list(map(Layout.of, leaves))
        results = super().forward(*leaves)
        if layouts != list(map(Layout.of, leaves)):
            raise _InputReshaped
        return results


class _OnViews(LossModule):
    """The loss on views of the inputs, which it may reshape in place."""

    def forward(self, *leaves: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return super().forward(*(leaf.view(leaf.shape) for leaf in leaves))


class _Twice(LossModule):
    """Calls the loss twice, to find state that it keeps in attributes."""

    def forward(self, *leaves: torch.Tensor) -> NoReturn:
        with restoring(self.model):
            check_no_state(self.model, super().forward, leaves, current_line)
        raise _Finished


def _export(
    step: LossModule, trees: Sequence[Tree], seeds: Seeds, exporter: Exporter
) -> LossProgram:
    """Runs `exporter` with tags and lines noted, and explains its failures."""
    numbering = Numbering()

    @contextmanager
    def scope(tag: str) -> Iterator[None]:
        numbering.enter(tag)
        try:
            with torch_internals.annotated(tags=tuple(numbering.tags.items())):
                yield
        finally:
            numbering.leave()

    def explained(error: Exception) -> CaptureError:
        empty = [path for path, each in kept_tensors(step.model).items() if each.is_meta]
        if empty and "meta" in str(error):
            return valueless(empty[0])
        return explain(error, annotating.data_at)

    def explaining(*arguments: Any) -> Any:
        """Export prints its graph so far if one of torch's own errors passes through it."""
        try:
            return function(*arguments)
        except RuntimeError as error:
            raise explained(error) from error

    function, step.function[0] = step.function[0], explaining
    annotating = Annotating(step.outer_settings, seeds)
    for tree in trees:
        for name, leaf in zip(tree.names, tree.leaves, strict=True):
            check_dense(f"The batch's {name or 'array'}", leaf)
    seeds.unseed()
    try:
        with (
            default_dtype(torch.get_default_dtype()),
            torch_internals.quiet_export(),
            torch.inference_mode(False),
            torch.enable_grad(),
            torch_internals.keeping_annotations(),
            torch_internals.unvalidated_distributions(),
            export_internals.exporting_vmap(),
            export_internals.replacing_conversions(keep_as_it_is),
            answering_conditions(),
            recording(scope),
        ):
            # Export takes two arguments that share memory for one, as with labels=input_ids. It
            # reads no values, so these are never written, and a host gives them no pages.
            leaves = tuple(
                torch.empty_like(
                    leaf, memory_format=torch.contiguous_format, requires_grad=leaf.requires_grad
                )
                for tree in trees
                for leaf in tree.leaves
            )
            return exporter(step, leaves, annotating)
    except PiperError:
        raise
    except Exception as error:
        raise explained(error) from error


def _assign_in_place(model: nn.Module, before: Mapping[str, torch.Tensor]) -> None:
    """Turns `self.buffer = value` into a copy: export drops it if the old value was never read."""
    after = dict(model.named_buffers(remove_duplicate=False))
    changed = {n: new.detach().clone() for n, new in after.items() if before.get(n) is not new}
    for name, new in changed.items():
        old = before.get(name)
        if old is None or (old.shape, old.dtype) != (new.shape, new.dtype):
            raise CaptureError(
                f"The forward pass gives the buffer {name} a new shape or type.\n"
                "Register it with the shape and type that it will have."
            )
        path, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(path), attribute, old)
        old.copy_(new)


@contextmanager
def _closing(scopes: list[ExitStack]) -> Iterator[None]:
    """Ends the scopes that an error leaves open, as a fake run then skips the modules' hooks.

    The garbage collector would otherwise end them, maybe in the middle of another export.
    """
    try:
        yield
    finally:
        while scopes:
            scopes.pop().close()


@contextmanager
def _tagging(
    model: nn.Module, tagged: Mapping[str, Sequence[str]], all_tags: bool, scopes: list[ExitStack]
) -> Iterator[None]:
    """Hooks `annotate` around the calls of the tagged modules. `scopes` has those that are open."""
    called: set[str] = set()
    by_module: dict[nn.Module, dict[str, None]] = {}
    for path, tags in tagged.items():
        by_module.setdefault(model.get_submodule(path), {}).update(dict.fromkeys(tags))

    # A hook may be handed export's stand-in for a module, in place of the module itself.
    def enter(tags: Iterable[str], module: nn.Module, args: Any) -> None:
        scopes.append(ExitStack())
        for tag in tags:
            called.add(tag)
            scopes[-1].enter_context(annotate(tag))

    def leave(module: nn.Module, args: Any, output: Any) -> None:
        scopes.pop().close()

    with ExitStack() as hooks:
        for module, module_tags in by_module.items():
            hooks.enter_context(
                module.register_forward_pre_hook(partial(enter, module_tags), prepend=True)
            )
            hooks.enter_context(module.register_forward_hook(leave, always_call=True))
        yield
    uncalled = [tag for tags in tagged.values() for tag in tags if tag not in called]
    if all_tags and uncalled:
        raise never_called(uncalled[0], tagged)


def _reached(model: nn.Module, results: Sequence[Any]) -> set[str]:
    """The names of the parameters that autograd reaches from `results`, in the graph that tracing built."""
    leaves = {id(result) for result in results}
    pending = list(map(autograd_internals.node_of, results))
    seen = set()
    while pending:
        node = pending.pop()
        if node is None or node in seen:
            continue
        seen.add(node)
        if function := autograd_internals.custom_function(node):
            refuse_function(function)
        leaves.add(id(getattr(node, "variable", None)))
        pending += autograd_internals.edges_of(node)
    named = model.named_parameters(remove_duplicate=False)
    return {name for name, parameter in named if id(parameter) in leaves}
