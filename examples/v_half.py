"""A schedule of your own: V-Half, which holds about half of 1F1B's activations.

From Qi et al., Pipeline Parallelism with Controllable Memory (arXiv 2405.15362). A schedule is one
microbatch's pattern, repeated every six slots: two stages on a device have six passes between them.
"""

import piper
from piper.schedules import V_SHAPE, order_each_device, schedule

DOWN, UP = 0, 1  # a device's two chunks, on either side of the V


def steps(device, p, v, m):
    # Two slots for each hop away from device 0 and one for each hop back, as in the paper. The
    # pause before the backward pass keeps a device's four passes in different slots.
    turn = 3 * p + (3 if p % 2 == 0 else 0)
    pattern = {
        ("F", DOWN): 2 * device,
        ("F", UP): 3 * p - 2 - device,
        ("BI", UP): turn + 2 * device - 1,
        ("BI", DOWN): turn + 3 * p - 2 - device,
    }
    for chunk in (UP, DOWN):  # each BW takes the first free slot after its BI
        taken = {slot % 6 for slot in pattern.values()}
        start = pattern["BI", chunk]
        pattern["BW", chunk] = next(s for s in range(start, start + 6) if s % 6 not in taken)
    slots = {slot + 6 * mb: step for step, slot in pattern.items() for mb in range(m)}
    return [slots[slot] for slot in sorted(slots)]


@schedule(V_SHAPE)
def v_half(graph):
    return order_each_device(graph, V_SHAPE, steps)


def strategy(devices, microbatches):
    return piper.recipe(devices, microbatches=microbatches, over="LAYER", schedule=v_half())


if __name__ == "__main__":
    costs = piper.costs.Fixed(F=1, BI=1, BW=1)
    for name, each in [
        ("1F1B", piper.recipe(8, microbatches=32, over="LAYER")),
        ("V-Half", strategy(8, 32)),
    ]:
        print(name, piper.simulate(piper.compile(piper.synthetic(16), each, costs), costs))
