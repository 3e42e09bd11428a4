"""Gives the tensors of a model on `meta` their first values, one at a time."""

import functools
import inspect
import math
import warnings
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import nn

from piper.errors import LaunchError
from piper.frontends.captured.batches import mix
from piper.frontends.pytorch.capture.attributes import restoring
from piper.frontends.util.torch_tensors import first_names, set_tensor, tensor_at, twin_of


class Initialiser:
    """Runs the model's own initialisation with one tensor real. On the others, which stay on `meta`,
    it does nothing and draws no random numbers, so a value depends only on the seed and its name."""

    def __init__(self, model: nn.Module, function: Callable[..., Any] | None, seed: int) -> None:
        self._model, self._function, self._seed = twin_of(model, {}), function, seed
        self._first_names, self._makers = first_names(self._model), dict[str, str]()

    def __call__(self, name: str) -> torch.Tensor:
        if name not in self._makers:
            self._makers[name] = self._maker(name)
        value = self._value(self._makers[name])
        if value is None:
            owner = type(self._model.get_submodule(name.rpartition(".")[0])).__name__
            raise LaunchError(
                f"{name} is on the meta device, and nothing gives all of it a value.\n"
                f"Set it in {owner}.reset_parameters() or in launch(..., weights=function), or give "
                "it a real tensor before capture."
            )
        return value

    def adjusted(self, name: str, value: torch.Tensor) -> torch.Tensor:
        """What the user's function alone makes of a tensor that starts as `value`."""
        assert self._function
        return self._after(name, value.clone(), [functools.partial(self._function, self._model)])

    def _maker(self, name: str) -> str:
        """Which of a tied tensor's names is that of the module whose initialisation it gets.

        Plainly it is the module that made the tensor, and `a.weight = b.weight` leaves no trace of that.
        """
        borrowed, holders = _declared_as_tied(self._model), dict[tuple[int, str], str]()
        for alias, first in self._first_names.items():
            if first == name and alias not in borrowed:
                path, _, attribute = alias.rpartition(".")
                holders.setdefault((id(self._model.get_submodule(path)), attribute), alias)
        if len(holders) < 2:
            return next(iter(holders.values()), name)
        digests = {}
        for alias in holders.values():
            value = self._value(alias, reseeding=True)
            if value is not None:
                digests[alias] = zlib.crc32(
                    value.contiguous().view(-1).view(torch.uint8).numpy().data
                )
        maker = next(reversed(digests), name)
        if len(set(digests.values())) > 1:
            warnings.warn(
                f"{' and '.join(digests)} are one weight on the meta device, and their modules "
                f"initialise it differently. It starts as {maker} would, as nothing shows which module "
                "made it. To choose, initialise it in launch(..., weights=function).",
                stacklevel=2,
            )
        return maker

    def _value(self, name: str, reseeding: bool = False) -> torch.Tensor | None:
        """A tensor's first value, or None if the initialisation leaves an element untouched."""
        dtype = tensor_at(self._model, name).dtype
        if dtype.is_floating_point or dtype.is_complex:
            value = self._starting_from(name, math.nan, reseeding)
            untouched = value.is_meta or bool(value.isnan().any())
        else:
            value, again = (self._starting_from(name, fill, reseeding) for fill in (0, 1))
            untouched = value.is_meta or not torch.equal(value, again)
        return None if untouched else value

    def _starting_from(self, name: str, fill: float, reseeding: bool) -> torch.Tensor:
        old = tensor_at(self._model, name)
        start = torch.full(old.shape, fill, dtype=old.dtype, device="cpu")
        return self._after(name, start, self._steps(name), reseeding)

    def _after(
        self,
        name: str,
        start: torch.Tensor,
        steps: Iterable[Callable[[], Any]],
        reseeding: bool = False,
    ) -> torch.Tensor:
        """The value that `steps` leave in a tensor.

        With `reseeding`, a step that sets the whole tensor hides what the earlier ones drew.
        """
        model, old = self._model, tensor_at(self._model, name)
        seed = mix(self._seed, zlib.crc32(self._first_names[name].encode()))
        with restoring(model), torch.random.fork_rng(devices=[]), torch.no_grad():
            set_tensor(model, old, start)
            torch.default_generator.manual_seed(seed)
            try:
                for step in steps:
                    step()
                    if reseeding:
                        torch.default_generator.manual_seed(seed)
            except Exception as error:
                raise LaunchError(
                    f"Initialising {name} failed: {type(error).__name__}: {error}\nEach tensor is "
                    "initialised while the others are on the meta device, so none can depend on another."
                ) from error
            value = tensor_at(model, name).detach()
        if value.shape != old.shape:
            raise LaunchError(f"Initialising {name} gave it the shape {list(value.shape)}.")
        return value.to(old.dtype)

    def _steps(self, name: str) -> Iterator[Callable[[], Any]]:
        """The calls that initialise a tensor: from its module outwards, as `Module.apply` goes."""
        elements = name.split(".")
        ends = reversed(range(len(elements)))
        modules = [self._model.get_submodule(".".join(elements[:end])) for end in ends]
        for module in modules:
            if reset := _method(module, "reset_parameters") or _method(module, "_reset_parameters"):
                yield reset
        for depth, module in enumerate(modules):
            above = (_method(each, "_init_weights", module) for each in modules[depth:])
            if initialise := next(filter(None, above), None):
                yield functools.partial(initialise, module)
        if self._function:
            yield functools.partial(self._function, self._model)


def _declared_as_tied(model: nn.Module) -> set[str]:
    """The names to which a model of transformers gives another's tensor, once it has initialised all."""
    return {
        f"{path}.{name}".lstrip(".")
        for path, module in model.named_modules()
        for name in getattr(module, "all_tied_weights_keys", None) or ()
    }


def _method(module: nn.Module, name: str, *arguments: Any) -> Any:
    """The module's method of this name, or None unless it has one that takes these arguments."""
    try:
        method = getattr(module, name)
        inspect.signature(method).bind(*arguments)
    except (AttributeError, TypeError):
        return None
    return method
