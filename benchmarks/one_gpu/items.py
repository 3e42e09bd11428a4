"""Runs tests and commands in other processes, so that one that hangs or crashes costs only itself.

This module is also the plug-in through which pytest, in such a process, says how it is getting on.
"""

import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import ClassVar


@dataclass
class Outcome:
    name: str
    verdict: str
    """ "passed", "skipped", "failed", "timed out", "crashed" or "not reached"."""
    seconds: float = 0.0
    note: str = ""
    """One line: what was measured, or why it was skipped."""
    details: str = ""

    GOOD: ClassVar = ("passed", "skipped")


def run_command(name, command, limit, deadline):
    """The last line that the command prints is its result."""
    start = time.monotonic()
    if start >= deadline:
        return Outcome(name, "not reached")
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        try:
            seconds = min(limit, deadline - start)
            code = subprocess.call(command, stdout=log, stderr=log, timeout=seconds)
            verdict = "failed" if code else "passed"
        except subprocess.TimeoutExpired:
            verdict = _verdict_when_stopped(deadline)
        log.seek(0)
        printed = log.read().strip()
    if verdict == "passed":
        return Outcome(name, verdict, time.monotonic() - start, note=printed.rpartition("\n")[2])
    return Outcome(name, verdict, time.monotonic() - start, details=printed)


def _verdict_when_stopped(deadline):
    return "not reached" if time.monotonic() >= deadline else "timed out"


def run_tests(files, only, limit, deadline, done=()):
    """Yields each test's outcome as it ends. After a hang or a crash, a new pytest takes the rest."""
    done = set(done)
    while True:
        left = yield from _session(files, only, done, limit, deadline)
        if time.monotonic() >= deadline:
            yield from (Outcome(name, "not reached") for name in left)
            return
        if not left:
            return


def _session(files, only, done, limit, deadline):
    """One process of pytest, for the tests that are not `done`. Returns those that it did not begin."""
    ours, theirs = Pipe()
    ours.send((only, done))
    command = [sys.executable, "-m", "pytest", "-p", __name__, "-m", "", "--tb=short", *files]
    variables = os.environ | {"ONE_GPU_PIPE": str(theirs.fileno())}
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        with theirs:
            process = subprocess.Popen(
                command, stdout=log, stderr=log, env=variables, pass_fds=[theirs.fileno()]
            )
        waiting, since = None, time.monotonic()
        try:
            waiting = _receive(ours, min(since + limit, deadline))
            while waiting:
                since = time.monotonic()
                outcome = _receive(ours, min(since + limit, deadline))
                done.add(waiting.pop(0))
                yield outcome
            process.wait(10)
        except subprocess.TimeoutExpired:
            pass  # every test has ended
        except (TimeoutError, EOFError, ConnectionError) as error:
            name = waiting.pop(0) if waiting else "collecting the tests"
            done.add(name)
            log.seek(0)
            verdict = (
                _verdict_when_stopped(deadline) if isinstance(error, TimeoutError) else "crashed"
            )
            yield Outcome(name, verdict, time.monotonic() - since, details=log.read())
        finally:
            process.kill()  # Piper's workers end with it
            process.wait()
    return waiting or []


def _receive(connection, until):
    if not connection.poll(max(0.0, until - time.monotonic())):
        raise TimeoutError
    return connection.recv()


class _Reporter:
    """Inside pytest: sends the names of the tests that it will run, and then each one's outcome."""

    def __init__(self, connection):
        self._connection, self._phases = connection, []

    def pytest_collection_finish(self, session):
        if session.testsfailed:  # the parent then shows pytest's own account
            return
        only, done = self._connection.recv()
        named = {item.nodeid.rpartition("/")[2]: item for item in session.items}
        names = [name for name in named if only in name and name not in done]
        session.items[:] = [named[name] for name in names]
        self._names = iter(names)
        self._connection.send(names)

    def pytest_runtest_logreport(self, report):
        self._phases.append(report)

    def pytest_runtest_logfinish(self):
        phases, self._phases = self._phases, []
        telling = next((phase for phase in phases if not phase.passed), phases[-1])
        outcome = Outcome(next(self._names), telling.outcome, sum(p.duration for p in phases))
        outcome.note = ", ".join(f"{name} {value}" for name, value in phases[-1].user_properties)
        if telling.skipped:
            outcome.note = telling.longrepr[-1]
        elif telling.failed:
            outcome.details = f"{telling.longreprtext}\n{telling.capstderr}"
        self._connection.send(outcome)


def pytest_configure(config):
    descriptor = int(os.environ["ONE_GPU_PIPE"])
    os.set_inheritable(descriptor, False)
    config.pluginmanager.register(_Reporter(Connection(descriptor)))
