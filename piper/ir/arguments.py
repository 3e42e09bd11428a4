"""Checks the arguments of edits, and puts them in the form that a graph keeps."""

import math
import operator
from collections.abc import Iterable, Sized
from typing import Any

from piper.errors import StrategyError
from piper.ir.nodes import COMPUTE_STREAM, Devices, interned
from piper.ir.strategy import Replication, Sharding
from piper.ir.streams import StreamConfig
from piper.util.arguments import positive
from piper.util.limits import LARGEST_AMOUNT, check_devices, listed


def mesh(on: Any) -> Devices:
    try:
        check_devices(len(on) if isinstance(on, Sized) else 1)
        devices = tuple(map(operator.index, listed(on) if isinstance(on, Iterable) else [on]))
    except (TypeError, OverflowError):
        devices = ()
    if (
        not devices
        or len(set(devices)) < len(devices)
        or not 0 <= min(devices) <= max(devices) < 2**63
    ):
        raise StrategyError(
            f"on={on!r} is no list of devices. Give distinct numbers from 0, as in on=[0, 1]."
        )
    return interned(devices)


def stream_name(name: object, default: str) -> str:
    """For communication."""
    name = default if name is None else name
    if not isinstance(name, str) or not name or name == COMPUTE_STREAM:
        raise StrategyError(
            f"A stream's name is any text but {COMPUTE_STREAM!r}, which is kept for compute; "
            f"not {name!r}."
        )
    return name


def replication(
    zero: Any,
    shard_ways: Any = None,
    bucket_mb: Any = None,
    prefetch: Any = None,
    keep_weights: Any = False,
    keep_gradients: Any = False,
    reduce_stream: Any = None,
    gather_stream: Any = None,
) -> Replication:
    if isinstance(zero, bool | float) or zero not in (0, 1, 2, 3):
        raise StrategyError(f"zero={zero!r} is no ZeRO level.\nChoose 0, 1, 2 or 3.")
    if bucket_mb is not None and not (
        isinstance(bucket_mb, int | float) and 0 < bucket_mb < LARGEST_AMOUNT
    ):
        raise StrategyError(f"bucket_mb is a positive size in MiB, not {bucket_mb!r}.")
    if keep_weights not in (False, True, "pass"):
        raise StrategyError(f"keep_weights is False, True or 'pass', not {keep_weights!r}.")
    if keep_gradients not in (False, True):
        raise StrategyError(f"keep_gradients is False or True, not {keep_gradients!r}.")
    for option, value, least in (
        ("shard_ways", shard_ways, 1),
        ("gather_stream", gather_stream, 1),
        ("keep_gradients", keep_gradients, 2),
        ("keep_weights", keep_weights, 3),
        ("prefetch", prefetch, 3),
    ):
        if value is not None and value is not False and zero < least:
            raise StrategyError(
                f"{option}={value!r} has no effect with zero={zero}.\n"
                f"Leave it out, or use zero={least}{' or more' * (least < 3)}."
            )
    usual = Replication()
    return Replication(
        int(zero),
        None if shard_ways is None else positive(shard_ways, "shard_ways"),
        None if bucket_mb is None else math.ceil(bucket_mb * 2**20),
        usual.prefetch if prefetch is None else positive(prefetch, "prefetch", least=0),
        "pass" if keep_weights == "pass" else bool(keep_weights),
        bool(keep_gradients),
        stream_name(reduce_stream, usual.reduce_stream),
        stream_name(gather_stream, usual.gather_stream),
    )


def sharding(
    origin: str, ways: Any = None, stream: Any = None, capacity: Any = None, drop: Any = False
) -> Sharding:
    if capacity is not None and not (
        isinstance(capacity, int | float) and 0 < capacity < LARGEST_AMOUNT
    ):
        raise StrategyError(
            f"capacity is a multiple of an even share, such as 1.5, not {capacity!r}."
        )
    if drop not in (False, True):
        raise StrategyError(f"drop is False or True, not {drop!r}.")
    if drop and capacity is None:
        raise StrategyError(
            "Nothing is dropped without a capacity.\nGive one, as in capacity=1.25."
        )
    ways = None if ways is None else positive(ways, "ways")
    return Sharding(ways, stream_name(stream, "experts"), capacity, bool(drop), origin)


def budget(before: StreamConfig, priority: Any, sms: Any) -> StreamConfig:
    if priority is not None and (type(priority) is not int or not -100 <= priority <= 0):
        raise StrategyError(
            f"As in CUDA, priority is 0, or below 0 for more urgent; not {priority!r}."
        )
    return StreamConfig(
        before.priority if priority is None else priority,
        before.sms if sms is None else positive(sms, "sms"),
    )
