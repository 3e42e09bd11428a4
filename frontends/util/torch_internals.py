"""Private or experimental APIs of torch, each behind one small function.

Those that only one folder uses are in that folder, in files whose names end in `internals.py`.
"""

import functools
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NamedTuple

import torch
from torch import fx

from piper.frontends.util.trees import Unpacked

OpOverload = torch._ops.OpOverload
TO_COPY = torch.ops.aten._to_copy.default
GROUPED_MM = torch.ops.aten._grouped_mm.default
_LOUD = (
    "_subclasses.fake_tensor",
    "fx.experimental.recording",
    "fx.experimental.symbolic_shapes",
)


def keeping_annotations() -> AbstractContextManager[Any]:
    """Makes an export keep what `annotated` notes. Without it, every tag is silently absent."""
    context: AbstractContextManager[Any] = torch.fx.traceback.preserve_node_meta()
    return context


def annotated(**notes: Any) -> AbstractContextManager[Any]:
    """Puts `notes` on the nodes that are traced inside the block, for `annotation` to read."""
    named = {f"piper.{name}": note for name, note in notes.items()}
    context: AbstractContextManager[Any] = torch.fx.traceback.annotate(named)
    return context


def annotation(node: fx.Node, name: str) -> Any:
    return node.meta.get("custom", {}).get(f"piper.{name}")


def fake_mode(for_export: bool = False) -> Any:
    """A new mode in which tensors have shapes and strides, but no memory."""
    from torch._subclasses import FakeTensorMode
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    if for_export:  # which takes over the mode of any fake parameter
        return FakeTensorMode(allow_non_fake_inputs=True, shape_env=ShapeEnv(tracked_fakes=[]))
    return FakeTensorMode()


def is_fake(tensor: torch.Tensor) -> bool:
    return isinstance(tensor, torch._subclasses.FakeTensor)


def needs_data(error: Exception) -> bool:
    """Whether it says that an operator on fake tensors would have to know their values."""
    from torch._subclasses import fake_tensor

    kinds = fake_tensor.DataDependentOutputException, fake_tensor.DynamicOutputShapeException
    return isinstance(error, kinds)


def tensor_tables(module: torch.nn.Module) -> tuple[dict[str, Any], ...]:
    return module._parameters, module._buffers


def make_graph(function: Callable[..., Any], fakes: Sequence[torch.Tensor]) -> fx.GraphModule:
    """The operators that `function` reaches below autograd."""
    from torch.fx.experimental.proxy_tensor import make_fx

    module: fx.GraphModule = make_fx(function, tracing_mode="fake")(*fakes)
    return module


def trace(
    function: Callable[..., Any],
    fakes: Sequence[torch.Tensor],
    amend: Callable[[fx.Graph], None] | None = None,
    make: Callable[[Callable[..., Any], Sequence[torch.Tensor]], fx.GraphModule] = make_graph,
) -> fx.GraphModule:
    """The operators that `function` reaches below autograd, with none in place.

    `amend` changes them as they were first traced, before anything runs them again.
    """
    traced = make(function, fakes)
    if amend:
        amend(traced.graph)
        traced.recompile()
    if any(isinstance(n.target, OpOverload) and written(n.target) for n in traced.graph.nodes):
        plain = [fake.detach() for fake in fakes]
        traced = make(torch.func.functionalize(traced), plain)
    return traced


def inductor(module: fx.GraphModule, examples: Sequence[torch.Tensor]) -> Callable[..., Any]:
    """`torch.compile` without Dynamo, whose guards take as long as a small kernel.

    Sizes and strides are still checked. With torch's own random operators, dropout draws what it would
    uncompiled.
    """
    from torch._inductor import standalone_compile

    distinct: Any = [each.detach() for each in examples]  # a later call may not repeat a tensor
    options = {"config_patches": {"fallback_random": True}}
    return standalone_compile(
        module, distinct, dynamic_shapes="from_example_inputs", options=options
    )


@contextmanager
def vmap_without_loops() -> Iterator[None]:
    """Inside the block, `torch.vmap` raises for an operator that it would run sample by sample."""
    functorch: Any = torch._C._functorch
    before = functorch._is_vmap_fallback_enabled()
    functorch._set_vmap_fallback_enabled(False)
    try:
        yield
    finally:
        functorch._set_vmap_fallback_enabled(before)


def storage(tensor: torch.Tensor) -> int:
    """Equal for tensors that share memory, fake ones too."""
    return int(tensor.untyped_storage()._cdata)


def version(tensor: torch.Tensor) -> int:
    """Counts changes in place."""
    return 0 if tensor.is_inference() else int(tensor._version)


def may_draw(function: str) -> bool:
    """Whether the torch function with this name can draw random numbers."""
    packet = getattr(torch.ops.aten, function, None)
    overloads = packet.overloads() if isinstance(packet, torch._ops.OpOverloadPacket) else ()
    return any(torch.Tag.nondeterministic_seeded in getattr(packet, o).tags for o in overloads)


@contextmanager
def unvalidated_distributions() -> Iterator[None]:
    """Inside the block, distributions do not validate their arguments, which branches on values."""
    distribution = torch.distributions.Distribution
    before = distribution._validate_args
    distribution.set_default_validate_args(False)
    try:
        yield
    finally:
        distribution.set_default_validate_args(before)


def is_foreign(op: object) -> bool:
    """Whether it is an operator of the user or of a library, and not of torch or Piper."""
    return isinstance(op, OpOverload) and op.namespace not in ("aten", "prims", "piper")


@functools.cache
def name(op: OpOverload) -> str:
    """The operator's name, which decides how it is treated.

    A user's has none, as it says nothing of what it does.
    """
    return "" if is_foreign(op) else str(op._opname)


def registered_flops(node: fx.Node) -> int | None:
    """The FLOPs of a traced call, if `register_flop_formula` has given its operator a formula."""
    from torch.utils.flop_counter import flop_registry

    op: Any = node.target
    if formula := flop_registry.get(op.overloadpacket):
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), lambda each: each.meta["val"])
        return int(formula(*args, **kwargs, out_val=node.meta["val"]))
    return None


def has_autocast_rule(op: OpOverload, device: torch.device) -> bool:
    key = f"Autocast{device.type.upper()}"
    return bool(torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), key))


def is_composite(op: OpOverload) -> bool:
    """Whether it only calls other operators."""
    key = "CompositeImplicitAutograd"
    return bool(torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), key))


def operands_below_autocast(op: OpOverload, arguments: dict[str, Any]) -> list[torch.Tensor]:
    """Calls `op`, and returns the tensors that its kernel was given."""
    given = []

    def note(called: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if called is op:
            given.extend(torch.utils._pytree.tree_leaves((args, kwargs)))
        return called(*args, **kwargs)

    with intercepting_operators(note):
        op(**arguments)
    return [each for each in given if isinstance(each, torch.Tensor)]


def intercepting_operators(
    run: Callable[[Any, Sequence[Any], dict[str, Any]], Any],
) -> AbstractContextManager[Any]:
    """`run(op, args, kwargs)` takes the place of every operator below autograd."""
    from torch.utils._python_dispatch import TorchDispatchMode

    class Intercepting(TorchDispatchMode):
        def __torch_dispatch__(
            self, called: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            return run(called, args, kwargs or {})

    return Intercepting()  # type: ignore[no-untyped-call]


def latest_backward_node() -> int:
    """The number of the node that autograd made last, which it does before an operator runs."""
    return int(torch._C._autograd._get_sequence_nr()) - 1


def running_backward_node() -> int | None:
    node = torch._C._current_autograd_node()
    return None if node is None else int(node._sequence_nr())


@contextmanager
def quiet_export() -> Iterator[None]:
    """Inside the block, fake tensors do not log a traceback for each error that they then raise."""

    def drop(record: logging.LogRecord) -> bool:
        return record.levelno < logging.WARNING

    loggers = [logging.getLogger(f"torch.{name}") for name in _LOUD]
    for logger in loggers:
        logger.addFilter(drop)
    try:
        yield
    finally:
        for logger in loggers:
            logger.removeFilter(drop)


def attention_priority() -> list[int]:
    """The order in which the backends of attention are tried."""
    return list(torch._C._get_sdp_priority_order())


def set_attention_priority(order: list[int]) -> None:
    torch._C._set_sdp_priority_order(order)


def choose_attention_once() -> None:
    """Has torch make its first choice of attention on a GPU, which may overrule an order set before."""
    query = torch.empty(1, 1, 8, 8, device="cuda")
    torch.ops.aten._fused_sdp_choice(query, query, query)


def has_flash_attention(
    queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, is_causal: bool
) -> bool:
    if queries.shape[-1] != values.shape[-1]:
        return False
    if not queries.is_cuda:
        return True
    call = torch.backends.cuda.SDPAParams(queries, keys, values, None, 0.0, is_causal, True)
    return queries.shape[-1] % 8 == 0 and torch.backends.cuda.can_use_flash_attention(call)


def flash_attention(
    queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, is_causal: bool, scale: float
) -> tuple[torch.Tensor, torch.Tensor]:
    """The output, and the log-sum-exp of each query's scores, which no public function gives."""
    aten: Any = torch.ops.aten
    kernel = aten._scaled_dot_product_flash_attention_for_cpu
    if queries.is_cuda:
        kernel = aten._scaled_dot_product_flash_attention
    output, log_sum_exp, *_ = kernel(queries, keys, values, 0.0, is_causal, scale=scale)
    return output, log_sum_exp


def flash_attention_backward(
    cotangent: torch.Tensor,
    queries: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    output: torch.Tensor,
    log_sum_exp: torch.Tensor,
    is_causal: bool,
    scale: float,
) -> list[torch.Tensor]:
    """The gradients of the queries, the keys and the values."""
    aten: Any = torch.ops.aten
    given = cotangent, queries, keys, values, output, log_sum_exp.contiguous()
    if not queries.is_cuda:
        kernel = aten._scaled_dot_product_flash_attention_for_cpu_backward
        return list(kernel(*given, 0.0, is_causal, scale=scale))
    lengths = None, None, queries.shape[2], keys.shape[2]
    # Only dropout reads the generator's state.
    state = (queries.new_empty(shape, dtype=torch.uint64) for shape in ((2,), ()))
    kernel = aten._scaled_dot_product_flash_attention_backward
    return list(kernel(*given, *lengths, 0.0, is_causal, *state, scale=scale))


@functools.cache
def written(op: OpOverload) -> Sequence[str]:
    """The arguments that `op` changes in place."""
    return [a.name for a in op._schema.arguments if a.alias_info and a.alias_info.is_write]


def result_count(op: OpOverload) -> int:
    return len(op._schema.returns)


def arguments(op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    """All arguments of a call by name, defaults included."""
    return {**_defaults(op), **dict(zip(argument_names(op), args, strict=False)), **kwargs}


@functools.cache
def _defaults(op: OpOverload) -> Mapping[str, Any]:
    return {a.name: a.default_value for a in op._schema.arguments if a.has_default_value()}


@functools.cache
def argument_names(op: OpOverload) -> Sequence[str]:
    return [argument.name for argument in op._schema.arguments]


def defining_module(op: OpOverload) -> str | None:
    """The module whose import registers a custom operator: that of its function, or of its fake."""
    if definition := torch._library.custom_ops.OPDEFS.get(op._schema.name):
        return str(definition._init_fn.__module__)
    fake = torch._library.simple_registry.singleton.find(op.name()).fake_impl.kernel
    function = fake and fake.func
    for cell in getattr(function, "__closure__", None) or ():  # torch may have wrapped it
        function = cell.cell_contents if callable(cell.cell_contents) else function
    return getattr(function, "__module__", None)


class CustomOp(NamedTuple):
    """All that makes a `torch.library.custom_op` again."""

    name: str
    schema: str
    changed: list[str]
    functions: tuple[Any, Any, Any, Any]
    """Its own, its fake, its backward, and what sets up the context."""

    def register(self) -> None:
        function, fake, backward, setup = self.functions
        op = torch.library.custom_op(
            self.name, function, mutates_args=self.changed, schema=self.schema
        )
        if fake:
            op.register_fake(fake)
        if backward:
            op.register_autograd(backward, setup_context=setup)


def custom_op_pieces(op: OpOverload) -> CustomOp | None:
    """What makes `op` again. None unless it is a `custom_op` with one kernel for all devices."""
    definition = torch._library.custom_ops.OPDEFS.get(op._schema.name)
    if definition is None or set(definition._backend_fns) != {None}:
        return None
    functions = (
        definition._init_fn,
        definition._abstract_fn,
        definition._backward_fn,
        definition._setup_context_fn,
    )
    return CustomOp(definition._qualname, definition._schema, list(written(op)), functions)


def has_gradient_hooks(parameter: torch.Tensor) -> bool:
    return bool(parameter._backward_hooks or parameter._post_accumulate_grad_hooks)


def has_step_hooks(optimizer: torch.optim.Optimizer) -> bool:
    return bool(optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks)


def mark_stepped(optimizer: torch.optim.Optimizer) -> None:
    """Keeps LR schedulers from warning that the optimizer was never stepped."""
    optimizer._opt_called = True  # type: ignore[attr-defined]


def unpack(node: Any) -> Unpacked | None:
    """Opens a container that is registered with torch's pytrees, for `Tree.of`."""
    definition = torch.utils._pytree.SUPPORTED_NODES.get(type(node))
    if definition is None:
        return None
    children, context = definition.flatten_fn(node)
    return dict(enumerate(children)), lambda new: definition.unflatten_fn(new, context)
