"""How many cores this process may really use."""

import contextlib
import math
import os
from pathlib import Path

from shardify._core import cgroups


def _quota(root: Path, membership: Path) -> float:
    """The tightest CPU quota of this process's cgroup and those above it, in cores."""
    quota = math.inf
    for group in cgroups.groups("cpu", membership):
        version_1 = [root / "cpu" / group / f"cpu.cfs_{name}_us" for name in ("quota", "period")]
        for files in ([root / group / "cpu.max"], version_1):
            try:
                allowed, period = map(int, " ".join(file.read_text() for file in files).split())
            except (OSError, ValueError):
                continue
            if allowed > 0:
                quota = min(quota, allowed / period)
    return quota


def ranks_on_node() -> int:
    """How many ranks share this machine's cores and memory, by the launcher's variables."""
    for name in ("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "SLURM_NTASKS_PER_NODE"):
        if os.environ.get(name, "").isdecimal():
            return max(int(os.environ[name]), 1)
    return 1


def usable_cores(
    sharers: int = 1,
    root: Path = cgroups.ROOT,
    membership: Path = cgroups.MEMBERSHIP,
) -> int:
    """This process's part of the cores that its affinity and its cgroup allow.

    Args:
        sharers: Processes on this node that draw on the same cores, such as ranks.
    """
    own = shared = os.cpu_count() or 1
    with contextlib.suppress(AttributeError, OSError):
        own = shared = len(os.sched_getaffinity(0))
        # A launcher that pins each rank to cores of its own has the wider affinity itself.
        shared = max(len(os.sched_getaffinity(os.getppid())), own)
    return max(min(own, int(min(shared, _quota(root, membership) + 0.5) // sharers)), 1)
