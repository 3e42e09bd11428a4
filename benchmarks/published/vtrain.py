"""Megatron-LM on A100s, measured by the authors of vTrain (Bang et al., MICRO 2024).

The folder has single_node.csv and multi_node.csv of github.com/VIA-Research/vTrain.
"""

import megatron
import split
from deepening import deepened
from training import Run, Training, rows_of

import piper
from piper import where
from piper.costs import Cluster, Connection

COLUMNS = (
    "hidden size", "attention heads", "sequence length", "micro batch", "tensor parallelism",
    "# layers", "global batch", "data parallelism", "pipeline parallelism",
)  # fmt: skip
CLUSTER = Cluster.a100(
    between=Connection(800e9 / 8, Cluster.a100().between.latency), devices_per_link=8
)


class Settings(megatron.Settings):
    def strategy(self, microbatches):
        one_bucket = 2**20 if self.dp > 1 else None
        return piper.recipe(
            self.pp, self.dp, tp=self.tp, microbatches=microbatches, over="LAYER",
            recompute=where("LAYER"), bucket_mb=one_bucket,
        )  # fmt: skip

    def costs(self, cluster, **constants):
        """Its gradients have 16 bits, where Piper's have 32."""
        costs = megatron.costs(cluster, tp=self.tp, pp=self.pp, **constants)
        of_gradients = where(KIND="all_reduce") - where("AXIS")
        return costs.faster(of_gradients, 2) if self.dp * self.pp > 1 else costs

    def training(self):
        fuses_softmax = self.rows * self.heads // self.tp % 4 == 0  # it takes matrices in fours
        shape = megatron.Shape(self.width, self.heads, self.sequence, fuses_softmax)
        graph = deepened(megatron.shallow(shape, self.rows), self.layers, sum_bytes=2)
        return Training(graph, self.strategy, self.microbatches, self.pp, CLUSTER, self.costs)


def read(folder):
    for file, nodes, fitted_among in (
        ("single_node.csv", "one node", split.vtrain_one_node),
        ("multi_node.csv", "many nodes", split.vtrain_many_nodes),
    ):
        rows = rows_of(folder / file)
        all_settings = [Settings(*(int(row[name]) for name in COLUMNS)) for row in rows]
        fitted = fitted_among(all_settings)
        for row, settings in zip(rows, all_settings, strict=True):
            gpus = settings.tp * settings.dp * settings.pp
            yield Run(
                settings,
                seconds=float(row["iteration time (ms)"]) / 1e3,
                tokens=settings.batch * settings.sequence // gpus,
                table=f"vTrain, {nodes}",
                job=(settings.width, settings.layers, settings.batch, gpus),
                is_fitted=settings in fitted,
            )
