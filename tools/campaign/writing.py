"""Faults that strike while a shard set is written: a kill, a full disk and a loss of power."""

import contextlib
import ctypes
import fcntl
import itertools
import json
import os
import random
import resource
import signal
import stat
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from campaign.commands import MANIFEST, PHASES, WORK, Command, commands, watch
from campaign.trials import REFUSED, RIGHT, Result, Settings, fork, run_trials, wait

_CLONE_NEWNS, _CLONE_NEWUSER = 0x20000, 0x10000000


def _profile(command: Command, notes: Path) -> tuple[dict[str, list[int]], float]:
    """Run the command undisturbed. Return its file changes' numbers by phase, and its duration."""

    def count() -> None:
        phases: list[str] = []
        watch(lambda *_: phases.append(command.phase()))
        command.run()
        notes.write_text(json.dumps(phases))

    command.reset()
    assert wait(fork(count)) == 0
    phases = json.loads(notes.read_text())
    command.reset()
    started = time.monotonic()
    assert wait(fork(command.run)) == 0
    numbers = {phase: [n for n, own in enumerate(phases) if own == phase] for phase in PHASES}
    return numbers, time.monotonic() - started


def _at_change(number: int, act: Callable[[], object]) -> None:
    """Call `act` just before this process's change to the file system with that number."""
    changes = itertools.count()
    watch(lambda *_: next(changes) == number and act())


def _kill(command: Command, *, change: int | None = None, seconds: float = 0) -> bool:
    """Run the command, and kill it at a `change` or after `seconds`. Return False if it ended."""

    def victim() -> None:
        os.setpgid(0, 0)
        if change is not None:
            _at_change(change, partial(os.kill, os.getpid(), signal.SIGKILL))
        command.run()

    os.setpgid(child := fork(victim), child)
    if change is None:
        time.sleep(seconds)
        # Kill its group, since it may have forked to probe an input.
        os.killpg(child, signal.SIGKILL)
    status = wait(child)
    assert status in (0, -signal.SIGKILL), f"{command.name} ended with {status}"
    # Such a fork shares the lock, and may die a moment after its parent.
    with contextlib.suppress(FileNotFoundError), (command.out / WORK / "lock").open("rb") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
    return bool(status)


def _kill_trial(
    command: Command, changes: dict[str, list[int]], seconds: float, number: int, rng: random.Random
) -> tuple[str, str]:
    """Kill mostly at file changes, since a random time would rarely hit the brief publishing."""
    killed = False
    while not killed:
        command.reset()
        if number % 5 < len(PHASES):
            killed = _kill(command, change=rng.choice(changes[PHASES[number % 5]]))
        else:
            killed = _kill(command, seconds=(seconds := seconds * 0.9) * rng.random())
    phase = command.phase()
    command.check_is_whole()
    if number % 4 == 3:
        _kill(command, change=rng.randrange(len(changes[PHASES[0]])))
        command.check_is_whole()
    command.finish()
    return RIGHT, phase


def kills(settings: Settings) -> Iterator[Result]:
    for command in commands(settings.folder):
        trial = partial(_kill_trial, command, *_profile(command, settings.folder / "notes"))
        yield run_trials(settings, f"SIGKILL during {command.name}", settings.count(40, 4), trial)


def mount_small_disk(folder: Path) -> None:
    """Mount a tmpfs that only this process and its children see, if the system allows it."""
    libc, uid, gid = ctypes.CDLL(None), os.getuid(), os.getgid()
    if libc.unshare(_CLONE_NEWUSER | _CLONE_NEWNS) == 0:
        maps = {"setgroups": "deny", "uid_map": f"{uid} {uid} 1", "gid_map": f"{gid} {gid} 1"}
        with contextlib.suppress(OSError):
            for name, text in maps.items():
                Path("/proc/self", name).write_text(text)
            libc.mount(b"tmpfs", bytes(folder), b"tmpfs", 0, b"size=16m")


def fill_disk(filler: Path, room: int) -> None:
    """Leave only `room` bytes free: by filling the tmpfs, or else by limiting file sizes."""
    if not filler.parent.is_mount():
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, room))
        return
    # Fill it up and then free `room`, since other threads may be taking space meanwhile.
    with filler.open("wb", buffering=0) as stream:
        with contextlib.suppress(OSError):
            while True:
                stream.write(bytes(1 << 20))
        stream.truncate(stream.tell() - room)


def _disk_trial(
    command: Command, changes: dict[str, list[int]], number: int, rng: random.Random
) -> tuple[str, str]:
    filler = command.out.with_name("filler")
    change = rng.choice(changes[PHASES[number % 3 == 2]])

    def victim() -> None:
        _at_change(change, partial(fill_disk, filler, rng.choice([0, 0, 4096, 40960])))
        ran = command.run()
        assert not ran.status or ("space" in ran.err and str(command.out) in ran.err), ran.err
        os._exit(2 if ran.status else 0)

    command.reset()
    status = wait(fork(victim))
    assert status in (0, 2), f"{command.name} gave no clear error at change {change}"
    filler.unlink(missing_ok=True)
    command.check_is_whole()
    command.finish()
    how = "on a full tmpfs" if filler.parent.is_mount() else "under RLIMIT_FSIZE"
    return REFUSED if status else RIGHT, how


def full_disks(settings: Settings) -> Iterator[Result]:
    for command in commands(settings.folder):
        trial = partial(_disk_trial, command, _profile(command, settings.folder / "notes")[0])
        setup = partial(mount_small_disk, command.out.parent)
        yield run_trials(
            settings, f"Full disk during {command.name}", settings.count(12), trial, setup
        )


def _flush_trial(command: Command, number: int, rng: random.Random) -> tuple[str, str]:
    """Check that a power cut loses nothing: only what was given to `fsync` counts as stored."""
    out, flushed, fsync, checked = command.out, {}, os.fsync, []

    def state(place: int | Path) -> tuple[int, Any]:
        status = os.stat(place)  # noqa: PTH116
        if stat.S_ISDIR(status.st_mode):
            return status.st_ino, {entry.name: entry.inode() for entry in os.scandir(place)}
        return status.st_ino, (status.st_size, status.st_mtime_ns)

    def flush(fd: int) -> None:
        inode, content = state(fd)
        fsync(fd)
        flushed[inode] = content

    def is_flushed(path: Path) -> bool:
        inode, content = state(path)
        return flushed.get(inode) == content

    def is_linked(path: Path) -> bool:
        named = flushed.get(path.parent.stat().st_ino, {}).get(path.name) == path.stat().st_ino
        return named and (path.parent == out or is_linked(path.parent))

    old = {(out / name).as_posix() for name in command.before.keys() - command.after.keys()}
    new = [out / name for name in command.after.keys() - command.before.keys() - {MANIFEST}]

    def audit(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "os.rename" and Path(arguments[1]) == out / MANIFEST:
            assert is_flushed(Path(arguments[0])), "the manifest is not flushed"
            for path in new:
                assert is_flushed(path) and is_linked(path), f"{path} is named but not flushed"
                checked.append(path)
        elif event == "os.remove" and str(arguments[0]) in old:
            assert checked and is_linked(out / MANIFEST), "an old file goes before its manifest"

    command.reset()
    os.fsync = flush
    watch(audit)
    assert command.run().status == 0 and checked == new and is_linked(out / MANIFEST)
    return RIGHT, f"{len(new)} files flushed before the manifest named them"


def flushes(settings: Settings) -> Iterator[Result]:
    for command in commands(settings.folder):
        trial = partial(_flush_trial, command)
        yield run_trials(settings, f"Order of flushes in {command.name}", 1, trial)
