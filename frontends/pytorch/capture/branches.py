"""Tells a guard, which only raises or only logs, from a real branch, by the bytecode that follows it.

Bytecode is there for every function, also for one from a notebook or from standard input.
"""

import dis
from collections.abc import Hashable
from functools import lru_cache
from types import CodeType, FrameType
from typing import NamedTuple

_LOGGERS = {
    "critical", "debug", "error", "exception", "info", "info_once", "log", "pprint", "print", "warn",
    "warning", "warning_advice", "warning_once",
}  # fmt: skip
_PREDICATES = {"all", "allclose", "any", "bool", "equal", "is_nonzero"}
"""The functions whose result is the truth of a tensor that they are given."""
_NAMING = {"LOAD_ATTR", "LOAD_DEREF", "LOAD_FAST", "LOAD_GLOBAL", "LOAD_METHOD", "LOAD_NAME"}
_IDLE = {"EXTENDED_ARG", "NOP", "NOT_TAKEN", "TO_BOOL"}
_GOTOS = {"JUMP_BACKWARD", "JUMP_BACKWARD_NO_INTERRUPT", "JUMP_FORWARD"}
_RAISES = {"RAISE_VARARGS", "RERAISE"}
_RETURNS = {"RETURN_CONST", "RETURN_VALUE", "YIELD_VALUE"}
_JUMPS = {*dis.hasjrel, *dis.hasjabs}


class Guard(NamedTuple):
    """A test that does not change what the code computes."""

    answer: bool
    """The condition's value with which the code goes straight on."""
    is_assertion: bool
    """Whether the other value always raises. If not, it only logs, or leads to further tests."""


def guard_at(frame: FrameType) -> Guard | None:
    """The guard whose condition `frame` is asking for, or None if it is a real branch."""
    return _guard(frame.f_code, frame.f_lasti)


@lru_cache(maxsize=1024)
def _guard(code: CodeType, offset: int) -> Guard | None:
    flow = _Flow(code)
    position = max(index for index, each in enumerate(flow.instructions) if each.offset <= offset)
    if flow.instructions[position].opname == "PRECALL":  # Python 3.11 may make the call from there
        position += 1
    asking = flow.instructions[position]
    callee = flow.callee_of(position) if asking.opname.startswith("CALL") else "bool"
    if callee not in _PREDICATES:
        return None
    is_negated = (asking.opname, asking.argval) in (("CONTAINS_OP", 1), ("COMPARE_OP", "!="))
    if asking.opname.startswith(("CALL", "CONTAINS_OP", "COMPARE_OP")):
        position += 1  # these leave the answer on the stack, for the next instruction
    arms = {answer: flow.arm(position, answer != is_negated) for answer in (False, True)}
    going_on = [answer for answer, arm in arms.items() if not flow.always_raises(arm.start)]
    if len(going_on) == 1:
        # One true element settles `any`, and the others may then be false.
        return Guard(going_on[0], callee != ("any" if going_on[0] else "all"))
    if not going_on or any(arm.keeps_answer for arm in arms.values()):
        return None
    detours = flow.detours(arms[False].start, arms[True].start)
    return None if detours is None else Guard(detours[1] < detours[0], False)


class _Arm(NamedTuple):
    """Where the code goes for one value of a condition."""

    start: int
    keeps_answer: bool
    """Whether later code can still read that value."""


class _Flow:
    """The control flow of one function. Instructions go by their index."""

    def __init__(self, code: CodeType) -> None:
        self.instructions = list(dis.get_instructions(code))
        self._indices = {each.offset: index for index, each in enumerate(self.instructions)}

    def arm(self, at: int, answer: bool) -> _Arm:
        """Runs the instructions from `at` on, for as long as they only pass `answer` around."""
        stack, variables = [answer], dict[str, bool]()
        while True:
            instruction = self.instructions[at]
            name, following = instruction.opname, at + 1
            if name.startswith("LOAD_FAST") and instruction.argval in variables:
                stack.append(variables[instruction.argval])
            elif name in _IDLE:
                pass
            elif not stack:
                return _Arm(at, bool(variables))
            elif "_IF_TRUE" in name or "_IF_FALSE" in name:
                jumps = stack[-1] == ("_IF_TRUE" in name)
                following = self._indices[instruction.argval] if jumps else following
                if not (jumps and name.endswith("OR_POP")):
                    stack.pop()
            elif name == "UNARY_NOT":
                stack[-1] = not stack[-1]
            elif name == "COPY" and instruction.arg == 1:
                stack.append(stack[-1])
            elif name == "POP_TOP":
                stack.pop()
            elif name == "STORE_FAST":
                variables[instruction.argval] = stack.pop()
            else:
                return _Arm(at, True)
            at = following

    def always_raises(self, start: int) -> bool:
        seen, pending = set[int](), [start]
        while pending:
            at = pending.pop()
            if self.instructions[at].opname in _RETURNS:
                return False
            if at not in seen:
                seen.add(at)
                pending += self._successors(at)
        return True

    def detours(self, first: int, second: int) -> tuple[int, int] | None:
        """How many statements each arm passes before they meet. None if either does any work there."""
        places = self._walk(first, None)[0] & self._walk(second, None)[0]
        walks = [(self._walk(first, place), self._walk(second, place)) for place in places]
        lengths = [
            (len(a), len(b)) for (a, a_works), (b, b_works) in walks if not a_works + b_works
        ]
        return min(lengths, default=None)

    def callee_of(self, call: int) -> str:
        """The last name of the function that an instruction calls."""
        start, depth = call + 1, 0
        while depth < 1 and start:
            start -= 1
            depth += self._effect(start)
        callee, depth = "", 0
        for at in range(start, call):
            depth += self._effect(at)
            if depth <= 2 and self.instructions[at].opname in _NAMING:  # arguments lie deeper
                callee = self.instructions[at].argval
        return callee

    def _walk(self, start: int, end: Hashable) -> tuple[set[Hashable], bool]:
        """The places that tests and logs lead through up to `end`, and whether other work is met."""
        places, pending, works = set[Hashable](), [start], False
        while pending:
            at = pending.pop()
            place = self._place(at)
            if place in places or self.always_raises(at):
                continue
            places.add(place)
            if place != end:
                last = self._end_of_idle_statement(at)
                works = works or last is None
                pending += [] if last is None else self._successors(last)
        return places, works

    def _place(self, start: int) -> Hashable:
        """The compiler gives each arm its own copy of a short last block, and those are one place."""
        block = []
        for instruction in self.instructions[start:]:
            block.append((instruction.opname, instruction.arg))
            if instruction.opname.startswith("RETURN"):
                return tuple(block)
            if instruction.opcode in _JUMPS:
                break
        return start

    def _end_of_idle_statement(self, start: int) -> int | None:
        """The last instruction of a statement that only tests, jumps, logs or prepares a log."""
        end = self._end_of_statement(start)
        if end is None:
            return None
        last = self.instructions[end]
        if last.opname == "STORE_FAST":
            # pytest's `assert` keeps the parts of its test in variables with names like "@py_assert0".
            return end if last.argval.startswith("@") or self._is_only_logged(last.argval) else None
        return end if last.opcode in _JUMPS or last.opname in _IDLE or self._logs(end) else None

    def _end_of_statement(self, start: int) -> int | None:
        """Where the stack is as high again as at `start`, if no jump or return comes before that."""
        depth = 0
        for at in range(start, len(self.instructions)):
            instruction = self.instructions[at]
            depth += self._effect(at)
            if depth <= 0:
                return at if depth == 0 else None
            if instruction.opcode in _JUMPS or instruction.opname in (*_RETURNS, *_RAISES):
                break
        return None

    def _logs(self, end: int) -> bool:
        """Whether the statement that ends here calls a logger, and drops the result."""
        call, last = self.instructions[end - 1].opname, self.instructions[end].opname
        return last == "POP_TOP" and call.startswith("CALL") and self.callee_of(end - 1) in _LOGGERS

    def _is_only_logged(self, variable: str) -> bool:
        def is_logged(read: int) -> bool:
            for at in range(read, len(self.instructions)):
                name = self.instructions[at].opname
                if name.startswith(("POP_", "STORE_", "JUMP", "RETURN", "RAISE")):
                    return name in _RAISES or self._logs(at)
            return False

        return all(
            is_logged(at)
            for at, each in enumerate(self.instructions)
            if "LOAD_FAST" in each.opname
            and variable in (each.argval if isinstance(each.argval, tuple) else [each.argval])
        )

    def _successors(self, at: int) -> list[int]:
        instruction = self.instructions[at]
        if instruction.opname in _RAISES:
            return []
        targets = [self._indices[instruction.argval]] if instruction.opcode in _JUMPS else []
        return targets if instruction.opname in _GOTOS else [*targets, at + 1]

    def _effect(self, at: int) -> int:
        instruction = self.instructions[at]
        return dis.stack_effect(instruction.opcode, instruction.arg, jump=False)
