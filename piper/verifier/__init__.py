"""Checks finished programs on their own evidence, without trusting the lowering that made them.

gloo forgives plans that hang NCCL, and a CPU forgives races between streams, so this is what
stands between a plan that ran on a laptop and a cluster.
"""

from collections.abc import Sequence

from piper.ir.instructions import Program
from piper.verifier.activations import check_activations
from piper.verifier.deadlock import check_payloads, walk
from piper.verifier.parameters import check_parameters
from piper.verifier.races import check_races
from piper.verifier.rules import check_wholes


def verify(programs: Sequence[Program]) -> None:
    """Raises `PlanError` if the programs could hang, mix up messages, lack a transfer or a
    collective, break an order, race or leak."""
    stretches = []
    for stretch in walk(programs):
        _, _, meeting = stretch
        if len(meeting) > 1:
            check_payloads(meeting)
        stretches.append(stretch)
    check_wholes(stretches)
    check_activations(stretches)
    for program in programs:
        check_parameters(program)
    for program in programs:
        check_races(program)
