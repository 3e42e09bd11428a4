"""Megatron-LM on Selene's A100s: Table 5 of Korthikanti et al. (arXiv 2205.05198).

The folder has steps.csv, with the settings that github.com/calculon-ai/calculon gives those runs.
"""

from dataclasses import dataclass
from functools import partial

import megatron
import split
from deepening import deepened
from training import Run, Training, rows_of

import piper
from piper import where
from piper.costs import Cluster

COLUMNS = (
    "hidden", "heads", "sequence", "microbatch_rows", "tp", "layers", "batch", "dp", "pp", "chunks",
)  # fmt: skip


@dataclass(frozen=True, order=True)
class Settings(megatron.Settings):
    chunks: int
    is_selective: bool
    """Sequence parallelism with only attention recomputed, or else whole layers recomputed."""

    def strategy(self, microbatches):
        return piper.recipe(
            self.pp, self.dp, tp=self.tp, sequence_parallel=self.is_selective,
            microbatches=microbatches, over="LAYER", chunks=self.chunks,
            schedule="interleaved" if self.chunks > 1 else "one_f_one_b",
            recompute=where("CORE" if self.is_selective else "LAYER"),
        )  # fmt: skip

    def training(self):
        shape = megatron.Shape(self.width, self.heads, self.sequence, True, self.is_selective)
        graph = deepened(megatron.shallow(shape, self.rows), self.layers)
        costs = partial(megatron.costs, tp=self.tp, pp=self.pp, is_selective=self.is_selective)
        return Training(graph, self.strategy, self.microbatches, self.pp, Cluster.a100(), costs)


def read(folder):
    for row in rows_of(folder / "steps.csv"):
        settings = Settings(*(int(row[name]) for name in COLUMNS), row["recompute"] == "attn_only")
        yield Run(
            settings,
            seconds=float(row["measured_s"]),
            tokens=settings.batch * settings.sequence // int(row["gpus"]),
            table="Selene",
            job=row["model"],
            is_fitted=split.selene(settings),
        )
