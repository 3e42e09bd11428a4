"""A JAX model, as Piper sees it from the user's process."""

import copy
import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch

from piper.errors import CaptureError, PiperError
from piper.frontends.batch_axis.steps import RowProgram
from piper.frontends.jax import caches, internals
from piper.frontends.jax.capture import mutation
from piper.frontends.jax.capture.debugging import without_debugging
from piper.frontends.jax.capture.flat import FlatLoss, flatten
from piper.frontends.jax.capture.operations import record
from piper.frontends.jax.capture.reading import reading
from piper.frontends.jax.capture.tagging import tagging
from piper.frontends.jax.capture.trainable import trained_names
from piper.frontends.jax.capture.unsupported import explain
from piper.frontends.jax.context import LossContext, running
from piper.frontends.jax.jaxpr.autocast import narrowed
from piper.frontends.jax.jaxpr.equations import Atom, Const, Equation, Var, array_of, plain
from piper.frontends.jax.jaxpr.export import ExportedUpdate
from piper.frontends.jax.jaxpr.shardings import single_device, unsharded_jaxpr
from piper.frontends.jax.jaxpr.stacks import row_name, undivided
from piper.frontends.jax.kernels.chunked_loss import find_losses
from piper.frontends.jax.kernels.code import JaxCode
from piper.frontends.jax.kernels.identical_layers import CodeCache
from piper.frontends.jax.optim.optimizer_cost import optimizer_costs
from piper.frontends.jax.optim.optimizers import check_optimizer
from piper.frontends.jax.optim.trainer import JaxTrainer
from piper.frontends.jax.ragged import with_experts
from piper.frontends.jax.reference import JaxReference
from piper.frontends.jax.sharding import batch_axis
from piper.frontends.jax.sharding.dividing import JaxDivisionRules
from piper.frontends.jax.sharding.tensor_parallel import JaxShardingRules
from piper.frontends.jax.state import watching
from piper.frontends.jax.state.state_dict import JaxStateDict
from piper.frontends.partition.chunked_loss import keep_loss_with_head
from piper.frontends.protocol import MakeTrainer, Segment
from piper.frontends.state.state_dict import LocalParams
from piper.frontends.tape import KEY, Operation, Tape
from piper.frontends.util import arrays as host
from piper.frontends.util.patterns import Patterns
from piper.frontends.util.trees import Tree, Unpacked
from piper.frontends.watching.snapshots import Watch
from piper.frontends.watching.walk import Walk
from piper.ir.regions import Array, OptimizerCost, ParamPartition, Weight, WholeWeights

SHAPES_BETWEEN_CLEARINGS = 32


def _as_captured(method: Any) -> Any:
    """Runs a method on no mesh, with 64-bit types and the precision of products as at capture."""

    @functools.wraps(method)
    def wrapped(self: "JaxPart", *args: Any, **kwargs: Any) -> Any:
        with single_device(self.x64), jax.default_matmul_precision(self.precision):
            return method(self, *args, **kwargs)

    return wrapped


def _canonical(array: Array) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(array.shape, jax.dtypes.canonicalize_dtype(jnp.dtype(array.dtype)))


class JaxPart:
    """The `Part` for a JAX function, model and optax optimizer."""

    clip_epsilon = 0.0
    has_own_stream = True

    def __init__(
        self,
        function: Callable[..., Any],
        model: Any,
        optimizer: Any,
        tags: Mapping[str, Patterns],
        trainable: Any,
    ) -> None:
        check_optimizer(optimizer)
        self.function, self.transformation, self.tags = function, optimizer, tags
        self.keeper = keeper = JaxStateDict(model, optimizer)
        self.leaves, self.likes, self.x64 = keeper.leaves, keeper.likes, keeper.x64
        self.sharding_rules = JaxShardingRules(self.x64)
        self.division_rules = JaxDivisionRules(self.x64)
        self._codes = CodeCache(self.x64)
        self.trains, self.precision = True, internals.matmul_precision()
        self.compute_dtype: str | None = None
        self.trained = trained_names(self.leaves, trainable)
        self._must_train = trainable is not None or self.leaves.declares_parameters()
        self._changed: set[str] = set()
        self.size_arrays: set[str] = set()
        self.watch, self._traces = Watch(), 0

    def walk(self, model: Any, ignored: Collection[str]) -> Walk:
        return Walk(watching.rules(model), ignored).over(model, self.function)

    def as_it_is_now(self) -> "JaxPart":
        part = copy.copy(self)
        part.watch, part.leaves = Watch(), self.leaves.as_it_is_now()
        return part

    def call(
        self, arrays: Mapping[str, Any], words: Any, trees: Sequence[Tree], tagged: bool = False
    ) -> tuple[Tree, dict[str, Any]]:
        """The user's function: its result, and the leaves of the model that it changed."""
        key = jax.random.wrap_key_data(words, impl="threefry2x32")
        model = self.leaves.for_loss(arrays, jax.random.fold_in(key, 1))
        updates = mutation.Updates()
        model = model if self.trains else self.leaves.in_evaluation(model)
        scopes = tagging(model, self.tags, self.trains) if tagged else nullcontext()
        with (
            running(LossContext(key, updates.add, self.trains)),
            self.watch.calling(self, model),
            scopes,
        ):
            result = Tree.of(self.function(model, *(tree.build() for tree in trees)), self.unpack)
        before, changes = {**self.leaves.constants, **arrays}, {}
        for name, new in self.leaves.changes(model, updates.trees).items():
            if new is before[name] or not self.trains:  # evaluation changes nothing
                continue
            if name in arrays or isinstance(new, jax.core.Tracer):
                changes[name] = new
            else:
                with jax.ensure_compile_time_eval():
                    mutation.check_constant(name, before[name], new)
        return result, changes

    @_as_captured
    def trace(self, tape: Tape, batch: Tree, carried: Tree | None) -> Tree:
        given = [_canonical(host.array_of(leaf)) for leaf in batch.leaves]
        values = [tape.batch(position, array_of(like)) for position, like in enumerate(given)]
        for name, value in zip(carried.names, carried.leaves, strict=True) if carried else ():
            like = _canonical(tape.values[value])
            given.append(like)
            values.append(value)
            if array_of(like) != tape.values[value]:
                raise CaptureError(
                    f"The part before passes on {name or 'its result'} as {tape.values[value].dtype}, "
                    f"which JAX would narrow to {like.dtype}.\nConvert it there, or set jax_enable_x64."
                )
        trees = [batch, carried] if carried else [batch]
        jaxpr, result, changed = self._trace_jaxpr(tape, trees, given)
        inputs = [Var(aval) for aval in jaxpr.in_avals]
        weights = dict(zip(self.likes, inputs, strict=False))
        forward = flatten(jaxpr, inputs, weights, changed, self._check_change)
        if missing := [tag for tag in self.tags if tag not in forward.tags and self.trains]:
            raise CaptureError(
                f"The tag {missing[0]} matches only modules that the loss never calls.\n"
                "Name others, or put piper.annotate(tag) around each layer."
            )
        changes = forward.changes
        equations, by_name = self._split(forward, weights)
        numbers = dict(zip(inputs[len(weights) :], [tape.key(), *values], strict=True))
        numbers |= self._declare(tape, by_name, equations)
        fixed = [var for name, var in by_name.items() if name not in changes]
        equations = with_experts(equations, fixed, forward.outputs, self.compute_dtype)
        record(tape, equations, numbers)
        for name, var in changes.items():
            tape.change(name, numbers[var])
        results = [numbers[var] for var in forward.results]
        return result.holding(keep_loss_with_head(tape, results, find_losses))

    def _trace_jaxpr(
        self, tape: Tape, trees: Sequence[Tree], given: Sequence[Any]
    ) -> tuple[Any, Tree, list[str]]:
        """The function's jaxpr, its result, and the names of the leaves that it writes.

        `trees` are its arguments, the batch first, and `given` the shapes and types of their leaves. The
        jaxpr maps (weights, a key, those leaves) to (the result's leaves, the written ones).
        """
        outcomes: list[tuple[Tree, list[str]]] = []

        def flat(
            known: Mapping[int, Any], weights: Sequence[Any], words: Any, leaves: Sequence[Any]
        ) -> Any:
            remaining = (known.get(position, leaf) for position, leaf in enumerate(leaves))
            filled = [tree.holding([next(remaining) for _ in tree.leaves]) for tree in trees]
            result, changes = self.call(
                dict(zip(self.likes, weights, strict=True)), words, filled, tagged=True
            )
            outcomes.append((result, list(changes)))
            outputs = [plain(jnp.asarray(leaf)) for leaf in result.leaves]
            return outputs + [jnp.asarray(new) for new in changes.values()]

        def trace_with(known: Mapping[int, Any]) -> Any:
            likes = list(self.likes.values()), _canonical(KEY), given
            with self.watch.tracing(self, self.keeper.model), internals.fresh_traces():
                return unsharded_jaxpr(functools.partial(flat, known), self.keeper.mesh, *likes)

        self._traces += 1
        if self._traces % SHAPES_BETWEEN_CLEARINGS == 0:
            caches.clear()
        try:
            jaxpr = reading(trace_with, trees[0], tape.meta.reads)
        except PiperError:
            raise
        except Exception as error:
            raise explain(error) from error
        if tape.meta.reads:
            self.size_arrays.update(trees[0].names[leaf] for leaf in tape.meta.reads.read)
        jaxpr = narrowed(without_debugging(jaxpr, tape.meta.checks), self.compute_dtype)
        return jaxpr, *outcomes[-1]

    def _check_change(self, name: str, atom: Atom, equations: Sequence[Equation]) -> None:
        """Refuses a new value for a leaf that is a constant, is trained, or would change its type."""
        if name in self.leaves.constants:
            new = atom.value if isinstance(atom, Const) else atom
            where = mutation.made_at(atom, equations)
            mutation.check_constant(name, self.leaves.constants[name], new, where)
        elif name in self.trained and (self._must_train or self.keeper.stacks is not None):
            raise mutation.changed_and_trained(name, mutation.made_at(atom, equations))
        elif array_of(atom.aval) != array_of(self.likes[name]):
            old, turned = array_of(self.likes[name]), array_of(atom.aval)
            raise CaptureError(
                f"The loss turns {name} from {old} into {turned}.\nKeep its shape and type."
            )

    def _split(
        self, forward: FlatLoss, leaves: Mapping[str, Var]
    ) -> tuple[list[Equation], dict[str, Var]]:
        """The equations on a stack's rows in its place, and the weights that they then have."""
        self._changed.update(forward.changes)
        if self.keeper.stacks is None:
            self.trained = [name for name in self.trained if name not in forward.changes]
            by_var = forward.stacks.axes
            stacks = {name: by_var[var] for name, var in leaves.items() if var in by_var}
            self.keeper.settle(self.trained, stacks)
        axes = self.keeper.stacks or {}
        equations, rows = forward.stacks.split({leaves[name]: axis for name, axis in axes.items()})
        weights: dict[str, Var] = {}
        for name, var in leaves.items():
            named_rows = {row_name(name, at): row for at, row in enumerate(rows.get(var, ()))}
            weights |= named_rows or {name: var}
        return equations, weights

    def _declare(
        self, tape: Tape, weights: Mapping[str, Var], equations: Sequence[Equation]
    ) -> dict[Var, int]:
        """Declares the weights on the tape, and returns their values."""
        causes, shards = undivided(equations, weights.values()), self.keeper.portions()
        numbers, trained = {}, set(self.trained)
        for name, var in weights.items():
            trains = shards[name].key in trained
            weight = Weight(array_of(var.aval), trains, is_stacked=True, undivided=causes.get(var))
            numbers[var] = tape.weight(name, weight)
        return numbers

    def unpack(self, node: Any) -> Unpacked | None:
        children, structure = jax.tree.flatten(node, is_leaf=lambda each: each is not node)
        if node is None or jax.tree_util.treedef_is_leaf(structure):
            return None
        return dict(enumerate(children)), functools.partial(jax.tree.unflatten, structure)

    @_as_captured
    def code(self, segment: Segment) -> JaxCode:
        return self._codes.code(segment)

    def describe_rows(self, operation: Operation, program: RowProgram) -> None:
        with single_device(self.x64):
            batch_axis.describe(operation, program)

    def whole(self, arrays: Mapping[str, torch.Tensor], names: Sequence[str]) -> dict[str, Any]:
        """The leaves with these names. One that `arrays` lacks is zero."""
        return {
            name: self.keeper.native(arrays[name]) if name in arrays else self._zeros(name)
            for name in names
        }

    @_as_captured
    def _zeros(self, name: str) -> Any:
        return jnp.zeros(self.likes[name].shape, self.likes[name].dtype)

    def model_arrays(self) -> list[tuple[str, Any, bool]]:
        return [
            (name, leaf, name in self.trained or name in self._changed)
            for name, leaf in self.leaves.arrays().items()
            if isinstance(leaf, jax.Array | np.ndarray)
        ]

    @_as_captured
    def whole_weights(self, division: ParamPartition) -> list[WholeWeights]:
        optimizer = self.keeper.optimizer
        if not optimizer or division == ParamPartition():
            return []
        return list(optimizer.partition(division.ways).needed_whole.values())

    @_as_captured
    def update_rounds(self, division: ParamPartition) -> int:
        optimizer = self.keeper.optimizer
        if not optimizer or division == ParamPartition():
            return 0
        return optimizer.partition(division.ways).rounds

    @_as_captured
    def optimizer_costs(self, on_gpu: bool) -> dict[str, OptimizerCost]:
        return optimizer_costs(self.keeper.optimizer) if self.keeper.optimizer else {}

    @_as_captured
    def trainer(self, holding: LocalParams) -> MakeTrainer:
        optimizer, shards = self.keeper.optimizer, self.keeper.portions()
        whole = {n: replace(shards[n].whole, shape=shards[n].shape) for n in holding.whole}
        update = optimizer.update(holding) if optimizer else ExportedUpdate((), (), ())
        return functools.partial(JaxTrainer, whole, update, internals.settings())

    def settings(self) -> Any:
        return None

    def parameters(self, arrays: Mapping[str, torch.Tensor]) -> Any:
        return self.leaves.build(self.whole(arrays, list(self.likes)))

    def gradients(self, arrays: Mapping[str, torch.Tensor]) -> Any:
        return self.leaves.only(self.whole(arrays, self.trained))

    def without_dropout(self) -> "JaxPart":
        return self  # the plain run is given the same keys

    def in_full_precision(self) -> "JaxPart":
        if self.compute_dtype or self.precision in ("highest", "float32"):
            return self
        part = self.as_it_is_now()
        part.precision = "highest"
        return part

    def narrowed(self, dtype: str) -> "JaxPart":
        part = self.as_it_is_now()
        part.compute_dtype = dtype
        return part

    def evaluating(self, function: Callable[..., Any] | None) -> "JaxPart":
        part = self.as_it_is_now()
        part.function, part.trains = function or self.function, False
        return part

    def plain(self) -> JaxReference:
        return JaxReference(self)
