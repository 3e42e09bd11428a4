"""The CSV files that the installed torch writes for its own pipeline schedules."""

from unittest.mock import MagicMock

SCHEDULES = {
    "GPipe": ("ScheduleLoopedBFS", 1),
    "1F1B": ("ScheduleInterleaved1F1B", 1),
    "LoopedBFS": ("ScheduleLoopedBFS", 2),
    "Interleaved1F1B": ("ScheduleInterleaved1F1B", 3),
    "InterleavedZeroBubble": ("ScheduleInterleavedZeroBubble", 2),
    "ZBVZeroBubble": ("ScheduleZBVZeroBubble", 2),
    "DualPipeV": ("ScheduleDualPipeV", 2),
}
"""Each one's class, and its stages on a rank. The classes for one stage a rank cannot dump."""


def dump(name, ranks, microbatches, path, format):
    from torch.distributed.pipelining import schedules

    kind, chunks = SCHEDULES[name]
    sizes = {"group_size": ranks, "group_rank": 0, "num_stages": ranks * chunks}
    stages = [MagicMock(stage_index=chunk * ranks, **sizes) for chunk in range(chunks)]
    getattr(schedules, kind)(stages, microbatches)._dump_csv(str(path), format)
    return path
