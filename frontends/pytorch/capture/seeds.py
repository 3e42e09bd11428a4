"""Random numbers that the loss seeds itself, with `torch.manual_seed` or a `torch.Generator`.

Export sees neither. A draw that follows a fixed seed is the same at every step, so it is made once
and becomes a constant. One from a generator that runs on takes its numbers from Piper's seed.
"""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from types import BuiltinFunctionType, MethodDescriptorType, MethodWrapperType
from typing import Any

import torch

from piper.frontends.pytorch.capture.arguments import leaves_of
from piper.frontends.pytorch.capture.functionalize import Recorder, Traced
from piper.frontends.pytorch.ops.calls import Constant, nested
from piper.frontends.util import torch_internals

aten = torch.ops.aten

UNSEEDED = 0x5049_5045_5200_0000
"""A seed that nobody chooses. A generator that has been looked at gets this plus its stream's number."""
_MOST_STREAMS = 2**20
NATIVE = (BuiltinFunctionType, MethodDescriptorType, MethodWrapperType)
"""The types of torch's functions that are written in C++."""
_SWITCHES = ("train", "training", "dropout", "dropout_p")
_DROPOUTS = ("dropout", "dropout_", "feature_dropout", "feature_dropout_")
_FILLS = (
    "bernoulli_", "cauchy_", "exponential_", "geometric_", "log_normal_", "normal_", "random_",
    "uniform_",
)  # fmt: skip


class Seeds:
    """Follows the generators through exports of one loss. A stream is what one seeding gives."""

    def __init__(self, device: torch.device) -> None:
        self._defaults = {torch.default_generator, default_generator(device)}
        self.streams: list[torch.Generator] = []
        self._originals: dict[torch.Generator, torch.Tensor] = {}

    @contextmanager
    def following(self) -> Iterator[None]:
        """Goes around the exports, and puts back the states of all generators afterwards."""
        for generator in (*self._defaults, *torch.cuda.default_generators):
            self._originals[generator] = generator.get_state()
        try:
            yield
        finally:
            for generator, state in self._originals.items():
                generator.set_state(state)

    def unseed(self) -> None:
        """Gives the default generators a seed of ours before an export, so that the loss's own shows."""
        for generator in self._defaults:
            generator.manual_seed(UNSEEDED)

    def streams_of(self, chosen: torch.Generator | None) -> dict[str, int | None]:
        """For each type of device, the stream that a call with `generator=chosen` would draw from."""
        generators = self._defaults if chosen is None else [chosen]
        return {generator.device.type: self._stream_of(generator) for generator in generators}

    def _stream_of(self, generator: torch.Generator) -> int | None:
        """The stream's number, or None if the loss has not seeded this default generator.

        Export draws nothing, so a generator whose seed is not one of ours starts a new stream.
        """
        if not 0 <= generator.initial_seed() - UNSEEDED < _MOST_STREAMS:
            self._originals.setdefault(generator, generator.get_state())
            self.streams.append(generator.clone_state())
            generator.manual_seed(UNSEEDED + len(self.streams))
        number = generator.initial_seed() - UNSEEDED
        return number - 1 if number else None

    def repeated(self, first: int) -> dict[int, torch.Generator]:
        """The later streams that start in the same state as one of the `first` so many, by number."""
        earlier = [stream.get_state() for stream in self.streams[:first]]
        return {
            number: stream
            for number, stream in enumerate(self.streams)
            if number >= first and any(torch.equal(stream.get_state(), each) for each in earlier)
        }


def could_draw(function: Any) -> bool:
    """Whether a function may draw random numbers. Most of torch's native ones are known not to."""
    return not isinstance(function, NATIVE) or _may_draw(function.__name__)


_may_draw = functools.cache(torch_internals.may_draw)


def is_draw(op: Any, arguments: dict[str, Any]) -> bool:
    """Whether a call draws random numbers. Dropout with a rate of 0, or outside training, does not."""
    switches = [arguments[name] for name in _SWITCHES if name in arguments]
    if "dropout" in torch_internals.name(op):
        switches.append(arguments.get("p", True))
    return torch.Tag.nondeterministic_seeded in op.tags and all(switches)


def record_seeded(
    recorder: Recorder, stream: torch.Generator, op: Any, arguments: dict[str, Any], result: Any
) -> Any:
    """Makes the draw now, and records its numbers."""
    name, operands = torch_internals.name(op), leaves_of(arguments, Traced)
    takes_only_shape = name.endswith("_like") or name in (*_FILLS, *_DROPOUTS)
    data_operands = operands[1:] if takes_only_shape else operands
    if data_operands:
        recorder.refuse(
            f"{name or op} follows a seed that the loss sets, and what it draws depends on the data",
            "Remove the seed, as capture(seed=) makes a run repeatable, or draw with torch.rand.",
        )

    def real(argument: Any) -> Any:
        if not isinstance(argument, Traced):
            return argument
        fake = argument.fake
        return torch.empty_strided(
            fake.shape, fake.stride(), dtype=fake.dtype, device=fake.device
        ).fill_(1)

    with _drawing_from(stream):
        drawn = op(**nested(real, arguments)).to(result.dtype)
    with result.fake_mode:
        fake = torch.empty_like(result, requires_grad=False)
    [value] = recorder.emit("constant", Constant(drawn.cpu().contiguous()), [], [fake])
    constant = recorder.root(value, fake)
    if name in _FILLS:
        return recorder.call(aten.copy_.default, {"self": operands[0], "src": constant}, result)
    if name in _DROPOUTS:
        product = aten.mul_.Tensor if name.endswith("_") else aten.mul.Tensor
        return recorder.call(product, {"self": operands[0], "other": constant}, result)
    return recorder.call(aten.clone.default, {"self": constant}, result)


@contextmanager
def _drawing_from(stream: torch.Generator) -> Iterator[None]:
    generator = default_generator(stream.device)
    before = generator.get_state()
    generator.set_state(stream.get_state())
    try:
        yield
        stream.set_state(generator.get_state())
    finally:
        generator.set_state(before)


def default_generator(device: torch.device) -> torch.Generator:
    if device.type != "cuda":
        return torch.default_generator
    index = torch.cuda.current_device() if device.index is None else device.index
    return torch.cuda.default_generators[index]
