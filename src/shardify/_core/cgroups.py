"""The limits that containers and job schedulers set through cgroups, of version 1 or 2."""

import contextlib
import math
import os
import sys
from pathlib import Path

ROOT = Path("/sys/fs/cgroup")
MEMBERSHIP = Path("/proc/self/cgroup")


def _groups(controller: str) -> set[Path]:
    """Return this process's cgroup and all above it, relative to `ROOT`. All their limits apply."""
    names = ["."]
    with contextlib.suppress(OSError):  # Only Linux has the file.
        for line in os.fsdecode(MEMBERSHIP.read_bytes()).splitlines():
            controllers, _, name = line.partition(":")[2].partition(":")
            if not controllers or controller in controllers.split(","):
                names.append(name.lstrip("/"))
    return {group for name in names for group in (Path(name), *Path(name).parents)}


def memory_limit() -> int:
    """Return the bytes that this process may use: the machine's memory, or a cgroup's limit."""
    limits = [sys.maxsize]
    if hasattr(os, "sysconf"):
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    for group in _groups("memory"):
        for file in ROOT / group / "memory.max", ROOT / "memory" / group / "memory.limit_in_bytes":
            # A group without a limit has no such file, or the word "max" in it.
            with contextlib.suppress(OSError, ValueError):
                limits.append(int(file.read_text()))
    return min(limit for limit in limits if limit > 0)


def cpu_quota() -> float:
    """Return the tightest CPU quota in cores, or infinity if there is none."""
    quota = math.inf
    for group in _groups("cpu"):
        version_1 = [ROOT / "cpu" / group / f"cpu.cfs_{name}_us" for name in ("quota", "period")]
        for files in [ROOT / group / "cpu.max"], version_1:
            with contextlib.suppress(OSError, ValueError):
                allowed, period = map(int, " ".join(file.read_text() for file in files).split())
                if allowed > 0:
                    quota = min(quota, allowed / period)
    return quota
