"""Refusing HDF5 files that would hang or crash the library.

The library loops for ever on some damaged text, and crashes on some damaged types. Python can catch
neither, so another process (`probe.py`) reads each file's text and attributes first. That process
is a new interpreter, because forking is not safe in a program with threads. One process checks any
number of files.
"""

import atexit
import json
import os
import selectors
import signal
import subprocess
import sys
import threading
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from shardify._core.errors import InputError, warn
from shardify._core.system_errors import raise_if_temporary
from shardify._sources.hdf5 import probe
from shardify._sources.hdf5.relay import answer_question

CPU_SECONDS = 3.0
"""The limit for one step. It counts processor time, so slow storage is not taken for a loop."""

STALL_SECONDS = 60.0
"""The longest wait for one step, which is a small read. A whole file may take any time."""

_START_SECONDS = 300.0
_DEPTH = 7


class _ProbeProcess:
    """The probe process, started when it is first needed and again after it has ended."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None

    def check(self, request: probe.ProbeRequest) -> None:
        # A process that checked earlier files may have exited, or been corrupted by one of them.
        # So if it fails, a new process tries again, and only that failure counts.
        if self._process is not None and self._ask(request) is None:
            return
        status = self._ask(request)
        if status is None:
            return
        if status > 0:
            raise OSError(f"it ended with status {status}")
        if status == -signal.SIGKILL:
            raise InputError(
                f"The process that checks {request.path} was killed, probably for lack of memory. "
                "If memory is not short, the file is damaged: copy or write it again."
            )
        effect = "hangs" if status == -signal.SIGVTALRM else "crashes"
        raise InputError(
            f"{request.path} is damaged: the HDF5 library {effect} on it. Copy or write it again."
        )

    def stop(self) -> None:
        process, self._process = self._process, None
        if process is not None:
            stop_probe(process)

    def forget(self) -> None:
        """In a forked child, drop the parent's process and lock without stopping that process."""
        self.lock, self._inherited, self._process = threading.Lock(), self._process, None

    def _ask(self, request: probe.ProbeRequest) -> int | None:
        """None if the probe read the file, else the exit status with which it failed."""
        timeout = STALL_SECONDS if self._process else _START_SECONDS
        process = self._process = self._process or start_probe()
        assert process.stdin
        done = False
        try:
            with suppress(BrokenPipeError):
                process.stdin.write(json.dumps(request).encode() + b"\n")
            while answer := receive(process, request, timeout):
                if done := answer.endswith(probe.DONE):
                    return None
                with suppress(BrokenPipeError):
                    answer_question(answer, request.path, process.stdin)
                timeout = STALL_SECONDS
            return process.wait() or 1
        finally:
            if not done:
                self.stop()


_running = _ProbeProcess()
atexit.register(_running.stop)
os.register_at_fork(after_in_child=_running.forget)


def probe_file(path: Path, entries: Sequence[str] = (), *, depth: int = _DEPTH) -> None:
    """Refuse a file that hangs or crashes HDF5 within this many levels of its groups."""
    if os.path.exists(path) and not path.is_file():  # noqa: PTH110
        raise InputError(f"{path} is not a regular file, which HDF5 needs. Save it to a file.")
    try:
        with _running.lock:
            _running.check(request_for(path, entries, depth=depth))
    except OSError as error:
        raise_if_temporary(error, path)
        warn(
            f"The process that checks HDF5 files cannot run ({error}), so a damaged file may "
            "crash or hang this one."
        )


def request_for(
    path: Path, entries: Sequence[str], *, depth: int = _DEPTH, digest: bool = False
) -> probe.ProbeRequest:
    return probe.ProbeRequest(str(path.absolute()), list(entries), depth, CPU_SECONDS, digest)


def receive(process: subprocess.Popen[bytes], request: probe.ProbeRequest, timeout: float) -> bytes:
    """Wait for the next bytes that a probe process writes. There are none if it has ended."""
    assert process.stdout
    with selectors.DefaultSelector() as selector:
        selector.register(process.stdout, selectors.EVENT_READ)
        if selector.select(timeout):
            return process.stdout.read(1 << 16)
    raise InputError(
        f"Reading {request.path} made no progress for {timeout:g} seconds. Check that its "
        "storage responds, and that of any file it links to, then run again."
    )


def stop_probe(process: subprocess.Popen[bytes]) -> None:
    assert process.stdin and process.stdout
    process.kill()
    process.stdin.close()
    process.stdout.close()
    # A process that waits for a dead mount cannot be killed.
    with suppress(subprocess.TimeoutExpired):
        process.wait(1)


def start_probe() -> subprocess.Popen[bytes]:
    paths = os.pathsep.join(os.path.abspath(entry) for entry in sys.path)  # noqa: PTH100
    return subprocess.Popen(
        [sys.executable, "-P", "-m", probe.__name__],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        bufsize=0,
        env=os.environ | {"PYTHONPATH": paths, "OPENBLAS_NUM_THREADS": "1"},
        start_new_session=True,  # Ctrl-C reaches only the conversion, which then stops the probe.
    )
