"""How many cores this process may really use."""

import contextlib
import os

from shardify._core.cgroups import cpu_quota


def ranks_on_node() -> int:
    """Return how many ranks share this machine, according to the launcher's variables."""
    for name in ("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "SLURM_NTASKS_PER_NODE"):
        if os.environ.get(name, "").isdecimal():
            return max(int(os.environ[name]), 1)
    return 1


def usable_cores(sharers: int = 1) -> int:
    """Return this process's share of the cores that its CPU affinity and its cgroup allow.

    Args:
        sharers: How many processes on this machine use the same cores, such as ranks.
    """
    own = shared = os.cpu_count() or 1
    with contextlib.suppress(AttributeError, OSError):
        own = shared = len(os.sched_getaffinity(0))
        # If a launcher pins each rank to its own cores, they must not be divided again. So divide
        # the parent's cores, which are those of all ranks.
        shared = max(len(os.sched_getaffinity(os.getppid())), own)
    return max(min(own, int(min(shared, cpu_quota() + 0.5) // sharers)), 1)
