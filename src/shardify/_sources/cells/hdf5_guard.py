"""The guard against HDF5 files that hang or crash the library.

The library loops for ever on some damaged heaps of text, and crashes on some damaged types.
Neither can be caught, so another process (`hdf5_probe.py`) reads the text and the attributes
first. It is a new interpreter, because forking is not safe in a program with threads, and it
serves one file after another.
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
from shardify._sources.cells import hdf5_probe
from shardify._sources.cells.containers import ORGANISM

SECONDS = 3.0
"""Of processor time for one step, so that slow storage is never taken for a loop."""

STALL_SECONDS = 60.0
"""The longest wait for one step, which is a small read. A whole file may take any time."""

_START_SECONDS = 300.0


class _Probe:
    """The probe process, started when it is first needed and again after it has ended."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None

    def check(self, request: hdf5_probe.ProbeRequest) -> None:
        # A process that has served earlier files may have left, or been corrupted by one of them.
        # So only a new process can condemn a file.
        if self._process is not None and self._ask(request) is None:
            return
        failure = self._ask(request)
        if failure is None:
            return
        if failure > 0:
            raise OSError(f"it ended with status {failure}")
        if failure == -signal.SIGKILL:
            raise InputError(
                f"The process that checks {request.path} was killed, probably for lack of memory. "
                "If memory is not short, the file is damaged: copy or write it again."
            )
        effect = "hangs" if failure == -signal.SIGVTALRM else "crashes"
        raise InputError(
            f"{request.path} is damaged: the HDF5 library {effect} on it. Copy or write it again."
        )

    def stop(self) -> None:
        process, self._process = self._process, None
        if process is not None:
            assert process.stdin and process.stdout
            process.kill()
            process.stdin.close()
            process.stdout.close()
            # A process that waits for a dead mount cannot be killed.
            with suppress(subprocess.TimeoutExpired):
                process.wait(1)

    def forget(self) -> None:
        """After a fork, the process and the lock still belong to the parent."""
        self.lock, self._inherited, self._process = threading.Lock(), self._process, None

    def _ask(self, request: hdf5_probe.ProbeRequest) -> int | None:
        """None if the probe read the file, else the exit status with which it failed."""
        timeout = STALL_SECONDS if self._process else _START_SECONDS
        process = self._process = self._process or _start()
        assert process.stdin and process.stdout
        done = False
        try:
            with suppress(BrokenPipeError):
                process.stdin.write(json.dumps(request).encode() + b"\n")
            with selectors.DefaultSelector() as selector:
                selector.register(process.stdout, selectors.EVENT_READ)
                while selector.select(timeout):
                    if not (answer := process.stdout.read(1 << 16)):
                        return process.wait() or 1
                    if done := answer.endswith(hdf5_probe.DONE):
                        return None
                    timeout = STALL_SECONDS
        finally:
            if not done:
                self.stop()
        raise InputError(
            f"Reading {request.path} made no progress for {timeout:g} seconds. Check that its "
            "storage responds, and that of any file it links to, then run again."
        )


_probe = _Probe()
atexit.register(_probe.stop)
os.register_at_fork(after_in_child=_probe.forget)


def rehearse(path: Path, obsm: Sequence[str] = (), *, depth: int = 7) -> None:
    """Refuse a file that hangs or crashes HDF5 within this many levels of its groups."""
    if os.path.exists(path) and not path.is_file():  # noqa: PTH110
        raise InputError(f"{path} is not a regular file, which HDF5 needs. Save it to a file.")
    request = hdf5_probe.ProbeRequest(
        str(path.absolute()), list(obsm), list(ORGANISM), depth, SECONDS
    )
    try:
        with _probe.lock:
            _probe.check(request)
    except OSError as error:
        raise_if_temporary(error, path)
        warn(
            f"The process that checks HDF5 files cannot run ({error}), so a damaged file may "
            "crash or hang this one."
        )


def _start() -> subprocess.Popen[bytes]:
    paths = os.pathsep.join(os.path.abspath(entry) for entry in sys.path)  # noqa: PTH100
    return subprocess.Popen(
        [sys.executable, "-P", "-m", hdf5_probe.__name__],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        bufsize=0,
        env=os.environ | {"PYTHONPATH": paths, "OPENBLAS_NUM_THREADS": "1"},
        start_new_session=True,  # Ctrl-C is for the converter, which then stops the probe.
    )
