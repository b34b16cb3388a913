"""Probing many HDF5 files in several processes, while the caller works on the earlier files.

Nothing is refused here. If a probe fails, the caller checks that file with `guard.probe_file`,
which explains the failure.
"""

import json
import os
import subprocess
from collections import deque
from collections.abc import Generator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from shardify._core.cores import usable_cores
from shardify._core.errors import InputError
from shardify._sources.hdf5 import guard, probe

_MAX_PROCESSES = 4
_FILES_AHEAD = 8
"""Requests queued for each process. They are few enough that writing to its pipe never blocks."""


class Probed(NamedTuple):
    """A file that passed the probe.

    Attributes:
        stamp: Its `stamp_of`, from before the probe read it.
        genes: The probe's digest of its genes, or empty text if there is none.
    """

    stamp: int | None
    genes: str


def stamp_of(path: str | Path) -> int | None:
    """A number that changes whenever the file does. None if it cannot be reached."""
    with suppress(OSError):
        stat = os.stat(path)  # noqa: PTH116 (pathlib costs more than the stat)
        return hash((stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns))
    return None


def probe_ahead(paths: Sequence[Path], entries: Sequence[str]) -> Generator[Probed | None]:
    """Yield a result for each of these local files in turn, or None if its probe failed."""
    queues = [_ProbeQueue() for _ in range(min(usable_cores(), _MAX_PROCESSES))]
    sent = 0
    try:
        for number in range(len(paths)):
            while sent < min(len(paths), number + _FILES_AHEAD * len(queues)):
                queues[sent % len(queues)].put(guard.request_for(paths[sent], entries, digest=True))
                sent += 1
            yield queues[number % len(queues)].get()
    finally:
        for queue in queues:
            queue.stop()


class _ProbeQueue:
    """A probe process, and the requests that it has yet to answer."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._waiting: deque[tuple[probe.ProbeRequest, int | None]] = deque()
        self._received = b""

    def put(self, request: probe.ProbeRequest) -> None:
        self._waiting.append((request, stamp_of(request.path)))
        with suppress(OSError):
            # A new process takes over the requests of one that has failed.
            unsent = [request] if self._process else [request for request, _ in self._waiting]
            self._process = self._process or guard.start_probe()
            assert self._process.stdin
            for one in unsent:
                self._process.stdin.write(json.dumps(one).encode() + b"\n")

    def get(self) -> Probed | None:
        """The result of the oldest request."""
        request, stamp = self._waiting.popleft()
        with suppress(OSError, InputError):
            while self._process and probe.DONE not in self._received:
                if not (more := guard.receive(self._process, request, guard.STALL_SECONDS)):
                    break
                self._received += more
        answer, is_done, self._received = self._received.partition(probe.DONE)
        if is_done:
            return Probed(stamp, answer.lstrip(probe.PROGRESS).decode())
        self.stop()
        return None

    def stop(self) -> None:
        process, self._process, self._received = self._process, None, b""
        if process is not None:
            guard.stop_probe(process)
