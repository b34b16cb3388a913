"""Call one function in a fresh process, so that no run inherits another's memory or caches."""

import importlib
import json
import os
import resource
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any


class RunFailed(Exception):
    """A process ended in an error. The message holds the end of its output."""


def check_call(command: list[str | Path], what: str, env: Mapping[str, str] | None = None) -> None:
    done = subprocess.run(
        command, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )
    if done.returncode:
        raise RunFailed(f"{what} ended with status {done.returncode}:\n{done.stdout[-3000:]}")


def call(
    function: str,
    *,
    python: str | Path = sys.executable,
    cores: int | None = None,
    env: Mapping[str, str] | None = None,
    **arguments: Any,
) -> Any:
    """Return what `function`, a dotted name in this package, returns. Both ways go by JSON."""
    with tempfile.TemporaryDirectory() as scratch:
        message = Path(scratch, "message.json")
        message.write_text(json.dumps([function, cores, arguments], default=str))
        tools = str(Path(__file__).resolve().parents[1])
        env = {**os.environ, **(env or {}), "PYTHONPATH": tools}
        check_call([python, "-P", "-m", __name__, message], function, env)
        return json.loads(message.read_text())


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def peak_memory() -> int:
    """The most bytes that this process has had resident."""
    # On Linux, ru_maxrss starts from the parent's figure.
    status = Path("/proc/self/status")
    if status.exists():
        return int(status.read_text().split("VmHWM:")[1].split()[0]) * 1024
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def _answer(message: Path) -> None:
    function, cores, arguments = json.loads(message.read_text())
    if cores:
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:cores])
    module, _, name = function.rpartition(".")
    result = getattr(importlib.import_module(f"{__package__}.{module}"), name)(**arguments)
    message.write_text(json.dumps(result))


if __name__ == "__main__":
    _answer(Path(sys.argv[1]))
