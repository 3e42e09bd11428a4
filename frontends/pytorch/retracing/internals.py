"""The private APIs of torch that retracing uses, each behind one small function."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NamedTuple

import torch
from torch._subclasses import FakeTensor

_META = torch.device("meta")


class TensorForm(NamedTuple):
    """All that an operator can tell of a fake tensor, but for the memory that it lies in."""

    shape: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int
    dtype: torch.dtype
    device: torch.device
    requires_grad: bool

    @staticmethod
    def of(tensor: torch.Tensor) -> "TensorForm":
        layout = tensor.shape, tensor.stride(), tensor.storage_offset()
        return TensorForm(*layout, tensor.dtype, tensor.device, tensor.requires_grad)  # type: ignore[arg-type]


def has_fixed_form(value: Any) -> bool:
    """Whether it is a dense fake whose sizes are all known."""
    return (
        type(value) is FakeTensor
        and value.layout is torch.strided
        and not (value._has_symbolic_sizes_strides or value.is_conj() or value.is_neg())
    )


def is_plain_fake(tensor: Any) -> bool:
    """Whether it is a fake of which its `TensorForm` tells everything."""
    return has_fixed_form(tensor) and (tensor.constant is None or not tensor.numel())


def is_wrapped(tensor: torch.Tensor) -> bool:
    """Whether it stands for another tensor inside `vmap` or another transform of `torch.func`."""
    return bool(torch._C._functorch.is_functorch_wrapped_tensor(tensor))


class FakeMaker:
    """Makes fake tensors of one mode, in a third of the time that their constructor takes."""

    def __init__(self, mode: Any) -> None:
        self._mode = mode
        self._attributes: dict[torch.device, dict[str, Any]] = {}
        """What the constructor has given to the first fake on each device."""

    def make(self, form: TensorForm, memory: torch.UntypedStorage) -> torch.Tensor:
        """A fake on `memory`, which is on the meta device. No operator is traced for it."""
        shape, stride, offset, dtype, device, requires_grad = form
        with torch._C._DisableTorchDispatch(), torch._C._DisablePythonDispatcher():
            empty = torch.empty(0, dtype=dtype, device=_META).set_(memory, offset, shape, stride)
            if device not in self._attributes:
                self._attributes[device] = dict(vars(FakeTensor(self._mode, empty, device)))
            fake = torch.Tensor._make_subclass(
                FakeTensor,
                empty,
                requires_grad,
                dispatch_device=True,
                device_for_backend_keys=device,
            )
        torch._C._set_throw_on_mutable_data_ptr(fake)
        vars(fake).update(self._attributes[device])
        return fake

    def empty(
        self, shape: Sequence[int], dtype: torch.dtype, strides: Sequence[int] | None = None
    ) -> torch.Tensor:
        """A fake on the CPU with memory of its own. By default it is contiguous."""
        with torch._C._DisableTorchDispatch():
            like = torch.empty(shape, dtype=dtype, device=_META)
            like = like if strides is None else like.new_empty_strided(shape, strides)
        form = TensorForm.of(like)._replace(device=torch.device("cpu"))
        return self.make(form, like.untyped_storage())

    def as_operators_see(self, real: torch.Tensor) -> torch.Tensor:
        """The fake that an operator gets in the place of a real tensor, and of which it takes views."""
        fake: torch.Tensor = self._mode.from_tensor(real, static_shapes=True)
        return fake


def mark_as_parameter(fake: torch.Tensor) -> None:
    """Makes it an instance of `nn.Parameter`, without the operator that the constructor calls."""
    fake._is_param = True


def stop_caching(mode: Any) -> None:
    """A fake mode otherwise keeps the result of every call, which costs as much as the call."""
    mode.cache_enabled = False


def layout_settings() -> Hashable:
    """The settings by which an operator below autograd may lay out its results, as a convolution does."""
    libraries: Any = torch.backends.cudnn, torch.backends.mkldnn
    return *(each.enabled for each in libraries), torch.are_deterministic_algorithms_enabled()


def annotations() -> dict[str, Any]:
    """What a node that was traced now would have as `meta["custom"]`."""
    return dict(torch.fx.traceback.get_current_meta().get("custom", ()))


def annotate_node(node: torch.fx.Node, annotations: dict[str, Any], **notes: Any) -> None:
    """Gives a node what `annotations` gave, and more `notes` as `torch_internals.annotated` would."""
    node.meta["custom"] = annotations | {f"piper.{name}": note for name, note in notes.items()}


def is_added_by_export(op: Any) -> bool:
    """Whether it is a check that export writes into its graph, and that the model has not called."""
    aten = torch.ops.aten
    return op is aten._assert_tensor_metadata.default or op is aten._assert_scalar.default


def identity_of(value: Any) -> Hashable:
    """A key for a result. `id` will not do for a symbolic truth value, which each call wraps anew."""
    return value.node._expr if isinstance(value, torch.SymBool) else id(value)


def without_autocast_cache() -> AbstractContextManager[None]:
    """As in `make_fx`, each use of a weight under autocast casts it anew."""
    from torch.fx.experimental.proxy_tensor import disable_autocast_cache

    return disable_autocast_cache()


@contextmanager
def as_in_export(run: Callable[[Any, Sequence[Any], dict[str, Any]], Any]) -> Iterator[None]:
    """`run(op, args, kwargs)` takes the place of every operator that `torch.export` would record.

    Those are the operators above autocast and autograd, before any is decomposed. Code that asks whether
    it is being exported is told so.
    """
    from torch._dispatch.python import enable_python_dispatcher
    from torch._export.utils import _compiling_state_context
    from torch._subclasses.schema_check_mode import SchemaCheckMode
    from torch.export._trace import _ignore_backend_decomps
    from torch.utils._python_dispatch import TorchDispatchMode

    class Intercepting(SchemaCheckMode):  # the one class of observer that torch lets in up there
        def __init__(self) -> None:
            TorchDispatchMode.__init__(self, torch._C.DispatchKey.PreDispatch)

        def __torch_dispatch__(
            self, called: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            return run(called, args, kwargs or {})

    with (
        _ignore_backend_decomps(),
        _compiling_state_context(),
        enable_python_dispatcher(),
        Intercepting(),
    ):
        yield
