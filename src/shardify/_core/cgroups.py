"""The limits that containers and job schedulers set through cgroups, of version 1 or 2."""

import contextlib
import os
import sys
from pathlib import Path

ROOT = Path("/sys/fs/cgroup")
MEMBERSHIP = Path("/proc/self/cgroup")


def groups(controller: str, membership: Path) -> set[Path]:
    """This process's cgroup and all above it, relative to the root. The limits of each apply."""
    names = ["."]
    with contextlib.suppress(OSError):  # Only Linux has the file.
        for line in os.fsdecode(membership.read_bytes()).splitlines():
            controllers, _, name = line.partition(":")[2].partition(":")
            if not controllers or controller in controllers.split(","):
                names.append(name.lstrip("/"))
    return {group for name in names for group in (Path(name), *Path(name).parents)}


def memory_limit() -> int:
    """The bytes that this process may use: the machine's memory, or less if a cgroup says so."""
    limits = [sys.maxsize]
    if hasattr(os, "sysconf"):
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    for group in groups("memory", MEMBERSHIP):
        for file in ROOT / group / "memory.max", ROOT / "memory" / group / "memory.limit_in_bytes":
            # A group without a limit has no such file, or the word "max" in it.
            with contextlib.suppress(OSError, ValueError):
                limits.append(int(file.read_text()))
    return min(limit for limit in limits if limit > 0)
