"""Published strategies, each a short function on Piper's public names, to import, read and copy."""

from piper.strategies.all_reduce import (
    bfloat16_all_reduce,
    bfloat16_reduce_scatter,
    gradient_all_reduces,
    two_level_all_reduce,
)
from piper.strategies.local_updates import diloco, local_sgd
from piper.strategies.low_rank import powersgd
from piper.strategies.memory import bpipe, optimizer_on_host, pipe_offload
from piper.strategies.optimizers import greedy_owners
from piper.strategies.zero_plus_plus import quantised_gathers, quantised_gradients

__all__ = [
    "bfloat16_all_reduce",
    "bfloat16_reduce_scatter",
    "bpipe",
    "diloco",
    "gradient_all_reduces",
    "greedy_owners",
    "local_sgd",
    "optimizer_on_host",
    "pipe_offload",
    "powersgd",
    "quantised_gathers",
    "quantised_gradients",
    "two_level_all_reduce",
]
