"""The error with which the verifier points at an instruction."""

from typing import NoReturn

from piper.errors import PlanError
from piper.ir.instructions import Instruction, Program
from piper.util import printing


def refuse(program: Program, instruction: Instruction, problem: str) -> NoReturn:
    position = next(at for at, each in enumerate(program.instructions) if each is instruction)
    raise PlanError(
        f"The plan for {printing.devices(program.devices)} is unsafe at instruction "
        f"{position} ({instruction}): {problem}."
    )
