"""Images that follow their rows, with sizes that Python reads, on one GPU, against the plain step."""

import pytest
import torch

import piper
from support.plain import piper_outcome, plain_outcome, sgd


def loss(model, batch):
    patches = model["encoder"](batch["patches"]).split(batch["grids"].prod(1).tolist())
    features = torch.cat([each - each.mean(0) for each in patches])
    is_image = (batch["tokens"] == 0)[..., None]
    hidden = model["embedding"](batch["tokens"]).masked_scatter(is_image, features)
    return hidden.cumsum(1).tanh().mean()


@pytest.mark.slow
@pytest.mark.parametrize("captured_there", [False, True])
def test_images_of_several_sizes(one_worker, machine, captured_there):
    layers = {"embedding": torch.nn.Embedding(4, 3), "encoder": torch.nn.Linear(5, 3, bias=False)}
    model = torch.nn.ModuleDict(layers).double()
    batch = {
        "tokens": torch.tensor([[0, 0, 1, 0, 0, 0], [1, 2, 3, 1, 2, 3], [3, 0, 0, 1, 2, 2]]),
        "patches": torch.randn(7, 5, dtype=torch.float64),
        "grids": torch.tensor([[1, 2], [3, 1], [2, 1]]),
    }
    wanted = plain_outcome(loss, model, [batch], sgd)
    model.to(machine.device if captured_there else "cpu")
    graph = piper.capture(loss, model, batch, optimizer=sgd(model))
    run = one_worker["torch"].launch(piper.compile(graph, piper.split(3)))
    piper_outcome(run, [batch]).assert_equals(wanted, 1e-9)
