"""How the workers of a user's `DataLoader` agree on where an iteration starts.

They have no channel to each other or back to their parent, they may start in any order, and any of
them may be killed. So they meet in a temporary folder, where making a link is an atomic vote and
nobody ever waits.
"""

import contextlib
import json
import multiprocessing
import multiprocessing.context
import multiprocessing.util
import os
import re
import shutil
import tempfile
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from shardify._sampling.state import Checkpoint, Progress

_ROUNDS_KEPT = 16


class Ticket(NamedTuple):
    """What the workers of one iteration of one `DataLoader` have in common.

    Attributes:
        seed: The `DataLoader`'s. It repeats where a user seeds torch before each epoch.
        launch: The serial number of worker 0 among its parent's processes, as this worker sees it.
        iteration: How many this worker has been through, which is none unless it is persistent.
    """

    workers: int
    seed: int
    launch: int
    iteration: int

    @classmethod
    def of(cls, info: Any, iteration: int) -> "Ticket":
        serial = re.search(r"\d+$", multiprocessing.current_process().name)
        launch = int(serial[0]) - info.id if serial else 0
        return cls(info.num_workers, info.seed - info.id, launch, iteration)

    def matches(self, other: "Ticket") -> bool:
        # Another thread may start a process between two workers. Launches are `workers` apart.
        near = abs(self.launch - other.launch) < self.workers
        return near and self._replace(launch=other.launch) == other


class Entry(NamedTuple):
    """A start. `generation` counts the times that the parent has moved its own position."""

    generation: int
    start: Checkpoint
    ticket: Ticket | None = None


class WorkerSync:
    """Shared with child processes. Any other copy is a new, empty ledger."""

    def __init__(self) -> None:
        self._root = Path(tempfile.gettempdir(), f"shardify-{uuid.uuid4().hex}")
        # Unlike weakref's, this finaliser runs when a child exits, and only in its own process.
        multiprocessing.util.Finalize(self, shutil.rmtree, (self._root, True), exitpriority=0)

    def __reduce_ex__(self, protocol: Any) -> Any:
        if multiprocessing.context.get_spawning_popen():
            return super().__reduce_ex__(protocol)
        return WorkerSync, ()

    def post(self, entry: Entry) -> None:
        """In the parent: tell persistent workers where their next iteration starts."""
        folder = self._folder(os.getpid())
        self._draft(folder, entry).replace(folder / "posted")

    def latest(self, generation: int) -> Checkpoint | None:
        """In the parent: where its workers last started, if they have in this generation."""
        return _latest(_rounds(self._folder(os.getpid())), generation)

    def posted(self) -> Entry | None:
        """In a worker: what its parent last posted."""
        return _read(self._folder(_parent()) / "posted")

    def join(
        self, ticket: Ticket, generation: int, choose: Callable[[Checkpoint | None], Checkpoint]
    ) -> Checkpoint:
        """In a worker: its iteration's start. The first to ask chooses it, given the one before."""
        folder = self._folder(_parent())
        while True:
            rounds = _rounds(folder)
            for entry in rounds.values():
                if entry.ticket and entry.ticket.matches(ticket):
                    return entry.start
            start, number = choose(_latest(rounds, generation)), max(rounds, default=0) + 1
            draft = self._draft(folder, Entry(generation, start, ticket))
            try:
                os.link(draft, folder / str(number))
            except FileExistsError:
                continue
            finally:
                draft.unlink()
            (folder / str(number - _ROUNDS_KEPT)).unlink(missing_ok=True)
            return start

    def _folder(self, pid: int) -> Path:
        """Ranks that were spawned with one loader have one root, and a folder each."""
        return self._root / str(pid)

    def _draft(self, folder: Path, entry: Entry) -> Path:
        self._root.mkdir(mode=0o700, exist_ok=True)
        folder.mkdir(exist_ok=True)
        path, progress = folder / f"draft-{os.getpid()}", entry.start.progress
        start = entry.start.parts, progress.epoch, progress.stints, entry.start.fixed_rounding
        row = entry.generation, start, entry.ticket
        path.write_text(json.dumps(row))
        return path


def _parent() -> int:
    parent = multiprocessing.parent_process()
    return (parent and parent.pid) or os.getppid()


def _read(path: Path) -> Entry | None:
    try:
        generation, (parts, epoch, stints, fixed_rounding), ticket = json.loads(path.read_text())
    except FileNotFoundError:
        return None
    start = Checkpoint(parts, Progress(epoch, tuple(map(tuple, stints))), fixed_rounding)
    return Entry(generation, start, ticket and Ticket(*ticket))


def _rounds(folder: Path) -> dict[int, Entry]:
    """The workers' iterations, by number and in order."""
    numbers = []
    with contextlib.suppress(FileNotFoundError):
        numbers = sorted(int(path.name) for path in folder.iterdir() if path.name.isdecimal())
    return {number: entry for number in numbers if (entry := _read(folder / str(number)))}


def _latest(rounds: dict[int, Entry], generation: int) -> Checkpoint | None:
    own = (entry.start for entry in reversed(rounds.values()) if entry.generation == generation)
    return next(own, None)
