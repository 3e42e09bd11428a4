"""What Piper uses of the insides of `autograd.Function`, and of autograd's graph."""

import inspect
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode


class Methods(NamedTuple):
    """An `autograd.Function` as its author wrote it."""

    name: str
    forward: Any
    setup_context: Any
    """None if `forward` takes the context."""
    backward: Any


class _GradMode(TorchFunctionMode):
    """Follows whether Python code has turned autograd on, which a Function's `forward` cannot ask."""

    def __init__(self) -> None:
        super().__init__()
        self.enabled = torch.is_grad_enabled()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch._C._set_grad_enabled:
            self.enabled = args[0]
        return func(*args, **(kwargs or {}))


@contextmanager
def intercepting_functions(apply: Callable[[Methods, Sequence[Any]], Any]) -> Iterator[None]:
    """Runs `apply` in the place of each `autograd.Function` outside torch that needs a gradient.

    `Function.apply` is native, and a model may have bound it to a name long before. So this goes into
    each class's `forward`, and leaves the autograd graph of what `apply` returns in `edges_of`.
    """
    base, thread = torch.autograd.Function, threading.get_ident()
    originals: dict[type, Methods] = {}
    outside = _GradMode()

    def patch(kind: Any) -> None:
        inherited = next((originals[each] for each in kind.__mro__ if each in originals), None)
        setup_context = kind.setup_context if kind.setup_context is not base.setup_context else None
        is_inherited = inherited and "forward" not in vars(kind)
        originals[kind] = methods = Methods(
            kind.__name__,
            inherited.forward if inherited and is_inherited else kind.forward,
            setup_context or (inherited.setup_context if inherited else None),
            kind.vjp if kind.backward is base.backward else kind.backward,
        )

        def forward(*given: Any, **named: Any) -> Any:
            if not given or not isinstance(given[0], torch.autograd.function.BackwardCFunction):
                return methods.forward(*given, **named)  # as a subclass calls it
            context, arguments = given[0], _positional(methods, given[1:], named)
            if threading.get_ident() != thread:
                return run_forward(methods, context, arguments)
            # Autograd is off in here, unseen by the export, which would record a later "restore".
            with torch._C.DisableTorchFunction():
                torch._C._set_grad_enabled(outside.enabled)
            if not (outside.enabled and any(context.needs_input_grad)):
                with torch.no_grad():
                    return run_forward(methods, context, arguments)
            returned = apply(methods, arguments)
            results = returned if isinstance(returned, tuple) else (returned,)
            tensors = [each for each in results if isinstance(each, torch.Tensor)]
            vars(context)["piper_results"] = tensors
            context.mark_non_differentiable(*(each for each in tensors if not each.requires_grad))
            # Autograd will replace the history of what it is given.
            copies = [x.clone() if getattr(x, "requires_grad", False) else x for x in results]
            return tuple(copies) if isinstance(returned, tuple) else copies[0]

        for name, method in (("forward", forward), ("setup_context", base.setup_context)):
            undo.enter_context(mock.patch.object(kind, name, staticmethod(method)))

    def patch_new(kind: Any) -> None:
        if not kind.__module__.startswith("torch."):  # as those that `vmap` makes
            patch(kind)

    def patch_all(kind: Any) -> None:
        for subclass in kind.__subclasses__():
            if subclass not in originals:
                patch_new(subclass)
            patch_all(subclass)

    with ExitStack() as undo, outside:
        patch_all(base)
        undo.enter_context(mock.patch.object(base, "__init_subclass__", classmethod(patch_new)))
        yield


def _positional(methods: Methods, given: Sequence[Any], named: dict[str, Any]) -> Sequence[Any]:
    context = () if methods.setup_context else (None,)
    bound = inspect.signature(methods.forward).bind(*context, *given, **named)
    if methods.setup_context:
        bound.apply_defaults()
    return bound.args[len(context) :]


def run_forward(methods: Methods, context: Any, arguments: Sequence[Any]) -> Any:
    if not methods.setup_context:
        return methods.forward(context, *arguments)
    result = methods.forward(*arguments)
    methods.setup_context(context, tuple(arguments), result)
    return result


def node_of(value: Any) -> Any:
    """The node of the autograd graph that made `value`, if any. No mode takes this for the model's call."""
    with torch._C.DisableTorchFunction():
        return getattr(value, "grad_fn", None)


def edges_of(node: Any) -> list[Any]:
    """The nodes of the autograd graph to which `node` passes gradients."""
    if hasattr(node, "piper_results"):
        return list(map(node_of, node.piper_results))
    return [each for each, _ in node.next_functions]


class FunctionContext(torch.autograd.function.FunctionCtx):
    """Stands for the `ctx` of one call of an `autograd.Function`."""

    to_save: Any = ()
    dirty_tensors: Any = ()
    non_differentiable: Any = ()
    materialize_grads = True

    def __init__(self, needs_input_grad: Sequence[bool]) -> None:
        self.needs_input_grad = tuple(needs_input_grad)

    @property
    def saved_tensors(self) -> tuple[Any, ...]:
        """Copies, as the backward may work in place on what is no longer needed by then."""
        return tuple(None if each is None else each.detach().clone() for each in self.to_save)

    @property
    def changes_inputs(self) -> bool:
        return bool(self.dirty_tensors)

    @property
    def materializes(self) -> bool:
        return self.materialize_grads

    def is_constant(self, output: torch.Tensor) -> bool:
        return any(output is each for each in self.non_differentiable)


def custom_function(node: Any) -> type | None:
    """The `autograd.Function` behind a node of the autograd graph, if export would drop its backward.

    That of an intercepted Function is kept, and so is that of a custom operator, which torch generates.
    """
    function: type | None = getattr(node, "_forward_cls", None)
    if function is None or hasattr(node, "piper_results"):
        return None
    return None if function.__name__.startswith("GeneratedBackward") else function
