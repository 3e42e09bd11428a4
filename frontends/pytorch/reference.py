"""The user's PyTorch function under autograd, and its optimizer on whole weights, for `check`."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

import torch

from piper.frontends.pytorch.capture.export import LossModule
from piper.frontends.pytorch.optim.optimizers import OptimizerSpec
from piper.frontends.pytorch.state.state_dict import TorchStateDict
from piper.frontends.util.torch_tensors import replacing, tensor_at
from piper.frontends.util.trees import Tree
from piper.ir.regions import Weight

Cotangents = Sequence[torch.Tensor | None]


class EagerTorchPart(Protocol):
    """What a reference run uses of a `TorchPart`."""

    model: torch.nn.Module
    optimizer: Any
    keeper: TorchStateDict
    weights: dict[str, Weight]
    parameter_names: dict[int, str]

    @property
    def device(self) -> torch.device: ...

    def call(self, *arguments: Any) -> Any: ...

    def as_captured(self) -> AbstractContextManager[None]: ...


class TorchReference:
    """The eager model and autograd, on copies of the weights."""

    def __init__(self, part: EagerTorchPart) -> None:
        self.part = part
        self.tensors = {
            name: array.detach().clone().requires_grad_(part.weights[name].trainable)
            for name, array in part.keeper.tensors().items()
        }

    def run(
        self, batch: Tree, carried: Tree | None, key: torch.Tensor
    ) -> tuple[Tree, Callable[[Cotangents], Cotangents]]:
        part, device = self.part, self.part.device
        given = [leaf.to(device, copy=True) for leaf in batch.leaves]
        passed = [
            leaf.detach().to(device).requires_grad_(leaf.is_floating_point())
            for leaf in (carried.leaves if carried else ())
        ]
        step = LossModule(part.call, part.model, [batch, carried] if carried else [batch])
        copies = {id(tensor_at(part.model, name)): copy for name, copy in self.tensors.items()}
        with part.as_captured(), replacing(part.model, copies), torch.enable_grad():
            outputs = step(*given, *(leaf.clone() for leaf in passed))
            self.tensors = {name: tensor_at(part.model, name) for name in self.tensors}

        def pull_back(cotangents: Cotangents) -> Cotangents:
            pairs = zip(outputs, cotangents, strict=True)
            seeds = [(o, c.to(o)) for o, c in pairs if c is not None and o.requires_grad]
            torch.autograd.backward([output for output, _ in seeds], [seed for _, seed in seeds])
            return [leaf.grad for leaf in passed]

        return step.results[0].holding(output.detach() for output in outputs), pull_back

    def gradients(self) -> dict[str, torch.Tensor]:
        trained = (name for name, weight in self.part.weights.items() if weight.trainable)
        gradients = {name: self.tensors[name].grad for name in trained}
        return {name: grad.to_dense() for name, grad in gradients.items() if grad is not None}

    def update(self, gradients: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        part = self.part
        names = list(part.parameter_names.values())
        optimizer = OptimizerSpec.of(part.optimizer, part.parameter_names, names).build(
            self.tensors
        )
        for name in names:
            tensor = self.tensors[name]
            tensor.grad = gradients[name].to(tensor, copy=True) if name in gradients else None
        optimizer.step()
        return self.tensors
