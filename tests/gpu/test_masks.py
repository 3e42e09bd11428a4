"""Boolean indexing, the CTC loss and `vmap` on one GPU, against the plain step."""

import pytest
import torch

import piper
from support.masked_losses import BY_ROWS, Tagger, as_loss, tagged_batch
from support.plain import piper_outcome, plain_outcome, sgd


@pytest.mark.slow
@pytest.mark.parametrize("captured_there", [False, True])
def test_picked_entries(one_worker, machine, captured_there):
    names = ("cross-entropy", "numel", "assigns_results", "routes", "ctc", "vmap")

    def loss(model, batch):
        assert batch["labels"].max().item() < 5
        return sum(as_loss(BY_ROWS[name])(model, batch) for name in names)

    torch.manual_seed(0)
    model, batches = Tagger(), [tagged_batch(0, empty_rows=2)]
    wanted = plain_outcome(loss, model, batches, sgd)
    model.to(machine.device if captured_there else "cpu")
    graph = piper.capture(loss, model, batches[0], optimizer=sgd(model))
    run = one_worker["torch"].launch(piper.compile(graph, piper.split(2)))
    piper_outcome(run, batches).assert_equals(wanted, 1e-9)
