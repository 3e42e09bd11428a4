"""Changes after capture that replace no value: a key is swapped, a name is added, or code is reloaded."""

import pytest
import torch
from torch import nn

import piper
from piper.errors import CaptureError
from piper.frontends.captured import staleness
from piper.graph import ir_of


def captured(loss, model):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    return ir_of(piper.capture(loss, model, torch.ones(4, 2), optimizer=optimizer)).model


@pytest.mark.parametrize("chosen", [{0}, {0: None}], ids=["set", "dict"])
def test_a_key_that_is_swapped_for_another_is_noticed(chosen):
    model = captured(lambda model, x: model(x)[:, list(chosen)].mean(), nn.Linear(2, 2))
    staleness.refuse_changes(model)
    chosen.clear()
    chosen.update({1: None})
    with pytest.raises(CaptureError, match="chosen has changed"):
        staleness.refuse_changes(model)


def test_a_forward_that_is_set_on_a_layer_is_noticed():
    layers = nn.Sequential(nn.Linear(2, 2), nn.ReLU())
    model = captured(lambda model, x: model(x).mean(), layers)
    layers[1].forward = torch.tanh
    with pytest.raises(CaptureError, match=r"\.forward has changed"):
        staleness.refuse_changes(model)
    del layers[1].forward
    staleness.refuse_changes(model)


def test_a_class_attribute_that_hides_an_inherited_one_is_noticed():
    class Scaled(nn.Linear):
        scale = 1.0

    class Head(Scaled):
        pass

    model = captured(lambda model, x: model.scale * model(x).mean(), Head(2, 2))
    Head.scale = 2.0
    with pytest.raises(CaptureError, match=r"Head\.scale has changed"):
        staleness.refuse_changes(model)


def test_code_that_is_replaced_in_its_function_is_noticed():
    """IPython's autoreload does that."""

    def loss(model, x):
        return model(x).mean()

    model = captured(loss, nn.Linear(2, 2))
    loss.__code__ = (lambda model, x: model(x).square().mean()).__code__
    with pytest.raises(CaptureError, match="loss has changed"):
        staleness.refuse_changes(model)
