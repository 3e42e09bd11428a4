"""What the driver and an executor tell each other."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from piper.frontends.protocol import Code
from piper.frontends.state.shard_spec import ShardMetadata
from piper.ir.instructions import Program
from piper.ir.ops import ValueId
from piper.ir.recomputation import Kept
from piper.ir.regions import Array, Region
from piper.ir.streams import StreamConfig
from piper.profiling.recording import StepRecording
from piper.runtime.worker.moe.token_dispatcher import Faults


@dataclass(frozen=True)
class Assignment:
    """What a device is to run, on the state that it has."""

    program: Program
    budgets: Mapping[str, StreamConfig]
    counts_faults: bool
    """Whether the update's first round asks if any device has lost rows to a fixed capacity."""


@dataclass(frozen=True)
class Binding:
    """What a program needs of the trace for one shape of microbatch."""

    values: Sequence[Array]
    regions: Mapping[int, Region]
    codes: Mapping[tuple[int, Kept | None], Code]


@dataclass(frozen=True)
class StepInput:
    variants: Sequence[int]
    """Which binding each microbatch has the shapes of."""
    largest: int
    """The binding of the largest microbatch on any device."""
    seeds: Sequence[int]
    rank: int
    """The device's place in its tensor-parallel group."""
    feeds: Mapping[ValueId, torch.Tensor]
    settings: Sequence[Any] | None
    """For each part's optimizer; None to leave the weights as they are."""
    report_gradients: bool
    profile: bool | str


@dataclass
class StepOutput:
    reports: dict[ValueId, torch.Tensor] = field(default_factory=dict)
    gradients: dict[ShardMetadata, torch.Tensor] = field(default_factory=dict)
    squared_norm: float = 0.0
    updated: bool = False
    faults: Faults = field(default_factory=Faults)
    recording: StepRecording | None = None
