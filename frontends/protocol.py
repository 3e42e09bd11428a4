"""What a frontend provides.

`Part` and `Reference` live in the user's process. `Code` and the result of `Part.trainer` are pickled
and sent to the workers, where they make `Kernels` and a `Trainer`. Wherever an array goes in, it is
the frontend's own, a torch tensor, or another frontend's; wherever one comes out, it needs only to
support DLPack.

The protocols that are checked at run time are optional: a frontend that lacks one lacks only that feature.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Generator, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

import torch

from piper.frontends.state.shard_spec import ShardMetadata
from piper.frontends.state.state_dict import LocalParams, StateDictAdapter
from piper.frontends.tape import Operation, Tape
from piper.frontends.util.patterns import Patterns
from piper.frontends.util.trees import Tree, Unpacked
from piper.ir.regions import Array, Footprint, OptimizerCost, ParamPartition, WholeWeights

Arrays = Sequence[Any]


@dataclass(frozen=True)
class Segment:
    """One region's operations, for `Part.code` to make kernels of. Values are given by their numbers.

    Attributes:
        values: The shape and type of each value, by its number.
        operations: The operations, in an order in which they can run.
        inputs: The values that the kernels are given, weights aside.
        weights: The values that are weights.
        outputs: The values that the forward pass returns. One may be an input or a weight, unchanged.
        gradient_inputs: The inputs whose gradients the backward pass returns.
        gradient_weights: The weights whose gradients it computes.
        gradient_outputs: The outputs for which it is given cotangents.
    """

    values: Sequence[Array]
    operations: Sequence[Operation]
    inputs: tuple[int, ...]
    weights: tuple[int, ...]
    outputs: tuple[int, ...]
    gradient_inputs: tuple[int, ...] = ()
    gradient_weights: tuple[int, ...] = ()
    gradient_outputs: tuple[int, ...] = ()


class Kernels(Protocol):
    """A segment's kernels on one device. None of them changes an input, a weight or a cotangent.

    Arrays are in the segment's order. The backward kernels add to `gradients`, in place or not, and
    return the sums, which are float32 for 16-bit weights.
    Sharded weights, and their gradients, come as torch tensors. A kernel that runs on another
    stream than torch's current one calls `wait_for` on a result before it lets go of any tensor.
    """

    def forward(self, inputs: Arrays, weights: Arrays, seed: int) -> tuple[Arrays, Any]:
        """Runs the forward pass.

        Args:
            inputs: An array for each of the segment's inputs.
            weights: An array for each of its weights.
            seed: The seed of this call's random operations.

        Returns:
            The outputs, and whatever the backward pass needs. `piper.offload` finds the arrays of the
            latter within lists, tuples, dicts and dataclasses. They come back as torch's, or NumPy's as
            NumPy's.
        """

    def backward(
        self, saved: Any, cotangents: Arrays, weights: Arrays, gradients: Arrays
    ) -> tuple[Arrays, Arrays]:
        """Runs the whole backward pass, and returns the inputs' gradients and the weights'.

        Args:
            saved: What `forward` returned for the backward pass.
            cotangents: The gradient of each of the segment's `gradient_outputs`.
            weights: As for `forward`.
            gradients: The sums so far for the `gradient_weights`, to which it adds.
        """

    def backward_inputs(
        self, saved: Any, cotangents: Arrays, weights: Arrays
    ) -> tuple[Arrays, Any]:
        """Runs the half of the backward pass that computes the inputs' gradients (BI).

        Args:
            saved, cotangents, weights: As for `backward`.

        Returns:
            The inputs' gradients, and whatever `backward_weights` needs, weights included.
        """

    def backward_weights(self, rest: Any, gradients: Arrays) -> Arrays:
        """Runs the half that computes the weights' gradients (BW), and returns their new sums.

        Args:
            rest: What `backward_inputs` returned for it.
            gradients: As for `backward`.
        """


class Code(Protocol):
    """A segment's kernels, for no device in particular. It is pickled to the workers."""

    @property
    def key(self) -> str:
        """A text that is equal for segments that differ only in which arrays they are given."""

    @property
    def footprint(self) -> Footprint:
        """What the kernels compute and hold, for predictions."""

    def keeping_matmuls(self) -> "Code":
        """A `Code` that saves only inputs and the results of matmuls, and recomputes the rest."""

    def load(self, device: torch.device) -> Kernels:
        """Makes the kernels, on a worker.

        Args:
            device: The worker's device.
        """


@runtime_checkable
class Compilable(Protocol):
    """A `Code` that serves `launch(..., compile_kernels=True)`."""

    def load_compiled(self, device: torch.device) -> Kernels: ...


@runtime_checkable
class SavesInputs(Protocol):
    """A `Code` whose backward pass can do without copies of the inputs that are gathered again for it."""

    def regathering(self, positions: Sequence[int]) -> Code:
        """A `Code` that saves its inputs as they are, and no view, cast or selection of them.

        Piper takes those at `positions` out of what it saves, so its footprint does not count them.
        """


class OwnRegion(ABC):
    """The payload of an operation that is a region by itself, and whose kernels are Piper's own."""

    @abstractmethod
    def code(self, segment: Segment) -> Code: ...


class Trainer(Protocol):
    """One worker's optimizer state for one part, and the weights and gradients that it holds whole.

    Attributes:
        weights: The weights that it holds whole, by name, as its kernels take them.
        gradients: Their gradients so far, by name.
    """

    weights: dict[str, Any]
    gradients: dict[str, Any]

    def clear(self) -> None:
        """Zeroes the gradients."""

    def bucket(self, names: tuple[str, ...]) -> torch.Tensor:
        """One flat tensor of some gradients, for a collective. What is written to it counts until `clear`.

        Args:
            names: The weights of one of the buckets that the trainer was made with.
        """

    def gradient(self, name: str) -> Any:
        """A weight's gradient as it stands, reduced or not.

        Args:
            name: The weight.
        """

    def squared_norm(self, names: Sequence[str]) -> Any:
        """The sum of the squares of some gradients, as a scalar array.

        Args:
            names: Their weights.
        """

    def update(
        self, settings: Any, scale: torch.Tensor | None, pieces: Mapping[str, torch.Tensor]
    ) -> Generator[Any, Any, None]:
        """Steps the optimizer, on its own gradients and on those of its shards.

        It is a generator. It yields a vector of local statistics `Part.update_rounds` times, and each
        time is sent its sum over all devices.

        Args:
            settings: What `Part.settings` returned for this step.
            scale: A factor for all gradients, as clipping gives, or None.
            pieces: The gradient of this worker's shard of each sharded weight, by name.
        """

    def put(self, name: str, value: torch.Tensor) -> None:
        """Gives a value to a weight that it holds whole.

        Args:
            name: The weight.
            value: Its new value.
        """

    def state(self, names: Collection[str]) -> Mapping[ShardMetadata, Any]:
        """The optimizer's arrays for some weights, and those that belong to no weight.

        Args:
            names: The weights.

        Returns:
            Each array, by where it lies in the whole state.
        """

    def notes(self, names: Collection[str]) -> Mapping[str, Any]:
        """The state of the optimizer that is no array. The notes of all workers are merged.

        Args:
            names: The weights, as for `state`.
        """

    def resume(self, notes: Mapping[str, Any]) -> None:
        """Starts the optimizer again from saved notes. Its arrays follow, through `put_state`.

        Args:
            notes: The merged results of `notes`.
        """

    def put_state(self, portion: ShardMetadata, value: torch.Tensor) -> None:
        """Gives a value to one shard of the optimizer's state. It ignores a shard that it does not hold.

        Args:
            portion: Where the shard lies in the whole state.
            value: Its new value.
        """


@runtime_checkable
class Foreign(Protocol):
    """A `Trainer` whose arrays are not torch's, and whose conversion calibration can time."""

    def adopt(self, tensor: torch.Tensor) -> Any:
        """Converts a tensor to the framework's own array, as its kernels do with a sharded weight."""


@runtime_checkable
class SupportsLentState(Protocol):
    """A `Trainer` whose state a CPU worker can keep outside its heap, once it has been offloaded."""

    def lend_state(self, portion: ShardMetadata, memory: torch.Tensor) -> None:
        """Keeps one array of the optimizer's state in memory that Piper provides.

        Args:
            portion: One of the keys that `Trainer.state` gave.
            memory: A flat tensor that already has the array's value.
        """


@runtime_checkable
class Borrowing(Protocol):
    """A `Trainer` that can update weights which exist whole only during the update."""

    def lend(self, pieces: Mapping[str, torch.Tensor]) -> None:
        """Puts these tensors in the place of the pieces with their names, which have the same shapes."""


MakeTrainer = Callable[
    [torch.device, Sequence[tuple[str, ...]], Mapping[str, torch.Tensor]], Trainer
]
"""Takes the device, the names in each bucket of whole gradients, and the pieces of sharded weights,
which `update` changes in place. A piece is flat, unless it is the whole weight."""


class Reference(Protocol):
    """A private copy of a part, run by its own framework with no help from Piper, for `piper.check`."""

    def run(
        self, batch: Tree, carried: Tree | None, key: torch.Tensor
    ) -> tuple[Tree, Callable[[Sequence[torch.Tensor | None]], Sequence[torch.Tensor | None]]]:
        """Runs the part's function once.

        Args:
            batch: The batch, or one microbatch.
            carried: The result of the part before, or None for the first part.
            key: The random key of this call, as `Tape.key` describes it.

        Returns:
            The results, and a function from their cotangents to those of `carried`. That function also
            adds to the gradients of the weights.
        """

    def gradients(self) -> Mapping[str, Any]:
        """The weights' gradients, summed over all calls of `run`."""

    def update(self, gradients: Mapping[str, torch.Tensor]) -> Mapping[str, Any]:
        """Steps the optimizer, and returns all weights by name.

        Args:
            gradients: The gradients to step on, by name.
        """


class Part(Protocol):
    """One framework's function, model and optimizer, as `Frontend.open` returns them.

    Attributes:
        clip_epsilon: What the framework's own clipping adds to the norm before it divides by it.
    """

    clip_epsilon: float

    @property
    def keeper(self) -> StateDictAdapter:
        """The adapter that names the weights and the optimizer's state."""

    def unpack(self, node: Any) -> Unpacked | None:
        """Opens a container that is registered with the framework, for `Tree.of`.

        Args:
            node: Any object.

        Returns:
            Its children by key, and a function that makes a like container from a list of new children.
            None if it is no such container.
        """

    def trace(self, tape: Tape, batch: Tree, carried: Tree | None) -> Tree:
        """Writes one call of the function to a tape. It is called once for each shape of microbatch.

        Args:
            tape: The tape to write to.
            batch: One microbatch, whose leaves are tensors.
            carried: The result of the part before, whose leaves are values of the tape. None for the
                first part.

        Returns:
            The function's result, with values of the tape as its leaves.
        """

    def code(self, segment: Segment) -> Code:
        """Makes the code of one region's kernels.

        Args:
            segment: The region's operations.
        """

    def update_rounds(self, division: ParamPartition) -> int:
        """How many times the update needs statistics summed over all devices.

        Args:
            division: How the plan divides the weights. It raises if the optimizer would then be wrong.
        """

    def trainer(self, holding: LocalParams) -> MakeTrainer:
        """Returns a function that is pickled to one worker, and makes its `Trainer` there.

        That function takes the device, the names in each bucket of whole gradients, and the worker's
        shards of the sharded weights, which `Trainer.update` changes in place. The trainer's weights
        and state start as zeros.

        Args:
            holding: What that worker has of the weights.
        """

    def settings(self) -> Any:
        """What the optimizer needs anew at each step, such as the learning rate."""

    def parameters(self, arrays: Mapping[str, torch.Tensor]) -> Any:
        """All weights in the form that the user expects from `Run.parameters`.

        Args:
            arrays: The whole weights, by key.
        """

    def gradients(self, arrays: Mapping[str, torch.Tensor]) -> Any:
        """The gradients in the form that the user expects from `Run.gradients`.

        Args:
            arrays: The whole gradients that there are, by key.
        """

    def without_dropout(self) -> "Part":
        """A part with the same regions whose random numbers `plain` can reproduce."""

    def narrowed(self, dtype: str) -> "Part":
        """A part whose matrix products are computed in a narrower type.

        Args:
            dtype: The `compute_dtype` of `piper.capture`, such as "bfloat16".
        """

    def evaluating(self, function: Callable[..., Any] | None) -> "Part":
        """A part with the same weights, in its mode for evaluation.

        Args:
            function: A function to take the place of the part's own, or None.
        """

    def plain(self) -> Reference:
        """The framework's own run of this part, which `check` compares with."""


@runtime_checkable
class Rounding(Protocol):
    """A `Part` whose float32 products may use TF32 on a GPU, which `check` has to turn off."""

    def in_full_precision(self) -> Part:
        """A part with the same regions whose products use no TF32."""


@runtime_checkable
class SupportsOptimizerCosts(Protocol):
    """A `Part` whose optimizer is counted in predicted memory and time."""

    def optimizer_costs(self, on_gpu: bool) -> Mapping[str, OptimizerCost]:
        """What the optimizer needs for each weight that trains, by the weight's name on the tape.

        Args:
            on_gpu: Whether to count for a GPU, on which the optimizer may use other kernels.
        """


@runtime_checkable
class SupportsWholeWeights(Protocol):
    """A `Part` whose optimizer may need some weights whole.

    Its trainers have a method `lend(pieces)`, which puts the given tensors in the place of the shards
    with their names and shapes. So a weight can be whole only during the update.
    """

    def whole_weights(self, division: ParamPartition) -> Sequence[WholeWeights]:
        """The groups of weights that the optimizer could not update in shards. Each then gets one owner.

        Args:
            division: How the plan would divide the weights.
        """


@runtime_checkable
class SupportsModelArrays(Protocol):
    """A `Part` that shows the user's own arrays, so that `compose` can refuse parts that share one."""

    def model_arrays(self) -> Iterable[tuple[str, Any, bool]]:
        """For each array: its path, the object itself, and whether a step may change it."""


@runtime_checkable
class HasOwnStream(Protocol):
    """A `Part` whose kernels may run on another GPU stream than torch's current one."""

    has_own_stream: bool
    """If True, `launch` warns that a stream's priority and SMs do not reach this part's kernels."""


class Frontend(Protocol):
    """A framework's entry to Piper: the object or module that an entry point names.

    The group of entry points is "piper.frontends". Installed frontends are asked before the built-in
    ones.
    """

    def accepts(self, model: Any, optimizer: Any) -> bool:
        """Whether this frontend takes a model.

        Args:
            model, optimizer: As given to `piper.capture`.
        """

    def open(
        self,
        function: Callable[..., Any],
        model: Any,
        optimizer: Any,
        tags: Mapping[str, Patterns],
        trainable: Any,
    ) -> Part:
        """Makes the `Part` for a model that this frontend accepts.

        Args:
            function: The loss function, or the function of a `piper.part`.
            model, optimizer: As given to `piper.capture`.
            tags, trainable: Likewise. A frontend that has no use for them refuses them.
        """

    def keep(self, model: Any, optimizer: Any) -> StateDictAdapter:
        """Makes a `StateDictAdapter` for `piper.load_checkpoint`, which has no loss function.

        Args:
            model: The model to load into.
            optimizer: Its optimizer, or None.
        """


@runtime_checkable
class SupportsExperts(Protocol):
    """A `Frontend` that serves `piper.experts` for its framework's arrays."""

    def owns_array_type(self, kind: type) -> bool:
        """Whether arrays of a type are this framework's, inside a trace or outside.

        Args:
            kind: The type of the tokens that `piper.experts` was given.
        """

    def unpack(self, node: Any) -> Unpacked | None:
        """Opens a container of weights that is no mapping, sequence or dataclass, as `Part.unpack` does.

        Args:
            node: Any object. The result is None if it is no such container.
        """

    def apply_experts(
        self, function: Callable[[Any, Any], Any], weights: Tree, x: Any, chosen: Any, gates: Any
    ) -> Any:
        """Computes the result of `piper.experts`, which has checked the shapes.

        While a model is traced, it records one operation with an `ExpertLayer` as its payload, under
        the tag EP, and the operations around it that `docs/frontends.md` lists.

        Args:
            function, x, chosen, gates: As given to `piper.experts`.
            weights: The experts' stacked weights, taken apart.
        """
