"""`launch`: checks a plan, starts its workers and gives them the first weights."""

from contextlib import ExitStack
from typing import Any, cast

from piper.errors import LaunchError
from piper.frontends.captured.model import CapturedModel
from piper.graph import ir_of
from piper.plan import Plan
from piper.runtime.control import gpus, rendezvous
from piper.runtime.control.control_plane import Ranks
from piper.runtime.control.pool import START_UP_SECONDS, WorkerPool
from piper.runtime.control.requests import LaunchOptions
from piper.runtime.driver import checkpointing, consistency, preflight
from piper.runtime.driver.initial_weights import InitialWeights
from piper.runtime.driver.run import Run
from piper.util.progress import working
from piper.util.source_info import blame, origin_of


def launch(
    plan: Plan,
    device: str = "auto",
    *,
    weights: Any = None,
    optimizer_state: Any = None,
    timeout: float = 600.0,
    compile_kernels: bool = False,
    share_gpus: bool = False,
) -> Run:
    """Starts one worker process for each of a plan's devices, and returns the `Run` that trains on them.

    Under `torchrun`, each rank starts its own worker. The workers take copies of the model's weights
    and the optimizer's state as they are now, and torch's settings, such as TF32, determinism and the
    backends of attention. See `docs/running.md`.

    Args:
        plan: From `piper.compile`.
        device: "cuda" for GPUs and NCCL, "cpu" for gloo, or "auto" for GPUs if there are any.
        weights: Where the first weights come from, if not from the model. This is a name on the Hugging
            Face hub, a folder or file of weights, a saved PEFT adapter or a checkpoint, from which each
            worker reads its own shards. A list of those is read in order, and a dict gives them by
            submodule or by part. For weights that have no values yet, it may be a function: in PyTorch
            one that initialises the model that it is given, and in JAX the one that `jax.eval_shape`
            was given. A PyTorch model on `meta` needs none of these if its modules can initialise
            themselves. See `docs/weights.md`.
        optimizer_state: For a JAX model, an optax state to go on from, or an `nnx.Optimizer`. For
            `piper.compose`, a dict of those by part. A PyTorch optimizer brings its own.
        timeout: The seconds that a step may take before the run is given up.
        compile_kernels: Has Inductor compile PyTorch's kernels, within the first step of each shape.
            Identical layers are compiled once, and kept in Inductor's cache on disk. JAX's kernels are
            always compiled.
        share_gpus: If the plan has more devices than there are GPUs, puts device d on GPU d modulo
            their number, so that one GPU can try any plan. Times then mean nothing.

    Example:
        >>> import torch, piper
        >>> model, batch = torch.nn.Linear(8, 1), torch.ones(4, 8)
        >>> optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        >>> def loss(model, batch):
        ...     return model(batch).square().mean()
        >>> graph = piper.capture(loss, model, batch, optimizer=optimizer)
        >>> with piper.launch(piper.compile(graph, piper.recipe(dp=2)), device="cpu") as run:
        ...     losses = [run.step(batch).loss for _ in range(3)]
        >>> losses[0] > losses[1] > losses[2]
        True
    """
    with blame(origin_of("launch")), working("starting the workers"), ExitStack() as held:
        if not isinstance(timeout, int | float) or not 0 < timeout < 1e6:
            raise LaunchError(f"timeout is a number of seconds between 0 and 1e6, not {timeout!r}.")
        if device not in ("auto", "cpu", "cuda"):
            raise LaunchError(f"device is 'auto', 'cpu' or 'cuda', not {device!r}.")
        for name, flag in (("compile_kernels", compile_kernels), ("share_gpus", share_gpus)):
            if not isinstance(flag, bool):
                raise LaunchError(f"{name} is True or False, not {flag!r}.")
        kind = device
        if device == "auto":
            kind = "cuda" if gpus.count() else "cpu"
        if share_gpus and kind == "cpu":
            reason = 'device is "cpu"' if device == "cpu" else "this machine has no GPU"
            raise LaunchError(f"share_gpus=True, but {reason}.\nLeave it out for CPU workers.")
        options = LaunchOptions(compile_kernels, share_gpus)
        seconds, job = max(timeout, START_UP_SECONDS), rendezvous.current_job()
        ranks = rendezvous.join(job, seconds, timeout) if job else Ranks()

        def prepare() -> tuple[InitialWeights, str]:
            preflight.check(plan, kind, ranks, options)
            model = cast(CapturedModel, ir_of(plan.graph).model)
            initial = InitialWeights(model, weights, optimizer_state)
            return initial, initial.digest

        try:
            held.enter_context(checkpointing.holding_weights(weights, ranks))
            initial_weights, digests = ranks.run_and_gather("launch", prepare, seconds)
            consistency.check_plans(plan, ranks)
            if len(set(digests)) > 1:
                raise LaunchError("The ranks take their first weights from different places.")
        except BaseException as error:
            ranks.close(error)
            raise
        workers = WorkerPool(plan.devices, kind, timeout, ranks, options)
        return Run(plan, workers, owns_workers=True, initial_weights=initial_weights)
