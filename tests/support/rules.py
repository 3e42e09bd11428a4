"""Rules for `graph.reshard_with`."""

from dataclasses import replace

import torch

import piper
from piper import where


def in_two_levels(x, comm):
    """In the place of an all-reduce."""
    part = comm.within(2).reduce_scatter(x)
    return comm.within(2).all_gather(comm.across(2).all_reduce(part))


def scattered_in_two_levels(x, comm):
    return comm.within(2).reduce_scatter(comm.across(2).reduce_scatter(x))


def gathered_in_two_levels(x, comm):
    return comm.across(2).all_gather(comm.within(2).all_gather(x))


def by_all_reduce_and_back(x, comm):
    """In the place of an all-reduce: a reduce-scatter and an all-gather."""
    return comm.all_gather(comm.reduce_scatter(x))


def doubled_on_the_wire(collective):
    """Local work that changes shape and values, but not the result: each row travels twice, doubled."""

    def rule(x, comm):
        wire = comm.local(
            lambda tensor: (2 * tensor).repeat_interleave(2, dim=0),
            x,
            describe=lambda array: replace(array, shape=(2 * array.shape[0], *array.shape[1:])),
        )
        return comm.local(
            lambda tensor: tensor[::2] / 2,
            getattr(comm, collective)(wire),
            describe=lambda array: replace(array, shape=(array.shape[0] // 2, *array.shape[1:])),
        )

    return rule


def in_bfloat16(x, comm, collective="all_reduce"):
    narrow = comm.local(
        lambda tensor: tensor.bfloat16(),
        x,
        describe=lambda array: replace(array, dtype="bfloat16", itemsize=2),
    )
    if collective == "all_reduce":
        return comm.local(lambda tensor, array: tensor, comm.all_reduce(narrow), like=x)
    dtype, wide = x.array.dtype, {"dtype": x.array.dtype, "itemsize": x.array.itemsize}
    return comm.local(
        lambda tensor: tensor.to(getattr(torch, dtype)),
        getattr(comm, collective)(narrow),
        describe=lambda array: replace(array, **wide),
    )


@piper.directive
def resharded(graph, kind, rule, of_weights=True):
    """With `rule` in the place of the collectives of one kind: those of weights, or of activations."""
    nodes = graph.select(where(KIND=kind))
    chosen = [
        node
        for node in nodes
        if (node.weights if of_weights else "PASS" in node.tags and not node.weights)
    ]
    return graph.reshard_with(chosen, rule)
