"""Writes a snapshot of a worker's shards to a file, while the worker goes on with other requests."""

import socket
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from piper.errors import CheckpointError
from piper.frontends.state.shard_spec import ShardMetadata
from piper.runtime.checkpoint import manifest
from piper.runtime.control import rpc


class BackgroundWriter:
    """Writes files on a thread, and reports on each over a socket that is for nothing else."""

    def __init__(self, reports: socket.socket) -> None:
        self._reports = reports
        self._thread = ThreadPoolExecutor(1, "piper save")

    def start(self, path: Path, shards: Mapping[ShardMetadata, torch.Tensor]) -> None:
        """Returns once the shards have been copied to the host's memory."""
        try:
            snapshot = {
                shard: tensor.to("cpu", copy=True, memory_format=torch.contiguous_format)
                for shard, tensor in shards.items()
            }
        except (MemoryError, RuntimeError) as error:
            raise CheckpointError(
                f"The state cannot be copied to the host's memory: {error}\n"
                "Save without background=True."
            ) from error
        self._thread.submit(self._write, path, snapshot)

    def _write(self, path: Path, snapshot: dict[ShardMetadata, torch.Tensor]) -> None:
        report: tuple[int, int] | str
        try:
            written = manifest.write_shards(path, snapshot)
            report = written.nbytes, written.checksum
        except BaseException as error:  # the driver must hear of any, or it would wait for ever
            report = f"{path} cannot be written: {error}"
        snapshot.clear()
        self._reports.sendall(rpc.encode((path, report)))
