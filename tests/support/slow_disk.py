"""A disk on which the workers' next writes wait until a test lets them go on, or fail."""

import errno
import time

from piper.runtime.checkpoint import manifest


def _hold(worker, gate, devices):
    write = manifest.write_shards

    def held(path, contents):
        manifest.write_shards = write
        deadline = time.monotonic() + 120
        while not gate.exists() and time.monotonic() < deadline:
            time.sleep(0.01)
        if worker.device.index == devices[-1] and gate.is_dir():
            path.write_bytes(b"half")
            raise OSError(errno.ENOSPC, "No space left on device")
        return write(path, contents)

    if worker.device.index in devices:
        manifest.write_shards = held


class SlowDisk:
    """Holds the next write of each of `devices`, which must all have one to make."""

    def __init__(self, run, gate, devices=(0, 1)):
        self._gate = gate
        run._workers.visit(_hold, gate, devices)

    def go_on(self):
        self._gate.touch()

    def fill_up(self):
        """The last of the devices fails."""
        self._gate.mkdir(exist_ok=True)


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)
