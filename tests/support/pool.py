"""Workers that run one plan after another: starting them takes longer than most tests."""

from piper.graph import ir_of
from piper.runtime.control.pool import WorkerPool
from piper.runtime.control.requests import LaunchOptions
from piper.runtime.driver.initial_weights import InitialWeights
from piper.runtime.driver.run import Run
from piper.testing import check_run


class Pool:
    def __init__(self, count=4, kind="cpu"):
        self._count, self._kind, self._workers = count, kind, None

    @property
    def workers(self):
        if self._workers is None or not self._workers.alive:
            options = LaunchOptions(share_gpus=self._kind == "cuda")
            self._workers = WorkerPool(range(self._count), self._kind, timeout=120, options=options)
        return self._workers

    def launch(self, plan, weights=None, optimizer_state=None):
        initial = InitialWeights(ir_of(plan.graph).model, weights, optimizer_state)
        return Run(plan, self.workers, False, initial)

    def check(self, plan, batch):
        return check_run(self.launch(plan), batch)

    def close(self):
        if self._workers:
            self._workers.close()
