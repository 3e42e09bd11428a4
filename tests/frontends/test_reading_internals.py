"""Fails when a private API that reading values relies on moves."""

import torch

from piper.frontends.pytorch.capture.reading_internals import outside_tracing, replacing_tolist


def test_an_export_sees_neither_real_calls_nor_a_replaced_tolist():
    class Reading(torch.nn.Module):
        def forward(self, x):
            with outside_tracing():
                total = torch.arange(4).sum().item()
            with replacing_tolist(lambda original, tensor: [2]):
                return x * (total + x.tolist()[0])

    graph = torch.export.export(Reading(), (torch.ones(2),), strict=False).graph
    [product] = (node for node in graph.nodes if node.op == "call_function")
    assert product.args[1] == 8
