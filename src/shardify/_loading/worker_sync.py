"""How the workers of a user's own `DataLoader` agree on where an iteration starts.

Each worker has a copy of `loader.dataset`, and all must start at the same step of the same epoch.
They have no channel to each other or to their parent, they start in any order, and any of them may
be killed. So they use files in a temporary folder, and none of them ever waits for another:

1. A worker computes an `IterationId`, which is the same for all workers of one iteration.
2. It reads the files `1`, `2`, ..., one for each recent iteration. If one of them has its id, it
   starts where that file says.
3. Otherwise it chooses the start, writes it to a draft, and hard-links the draft to the next free
   number. If another worker took that number first, the link fails and it goes back to step 2.

The parent reads the same files to learn which epochs its workers have run. After `set_epoch` or
`load_state_dict` it writes the file `next`, since persistent workers get no new copy of it.
"""

import contextlib
import json
import multiprocessing
import os
import re
import shutil
import tempfile
import uuid
from collections.abc import Callable
from dataclasses import astuple

# Python does not document these two. tests/loading/test_undocumented_apis.py checks them.
from multiprocessing.context import get_spawning_popen
from multiprocessing.util import Finalize
from pathlib import Path
from typing import Any, NamedTuple

from shardify._sampling.state import Checkpoint
from shardify._sampling.steps import Progress

_ITERATIONS_KEPT = 16


class IterationId(NamedTuple):
    """What the workers of one iteration of one `DataLoader` have in common.

    Attributes:
        seed: The `DataLoader`'s base seed. It repeats if the user seeds torch before each epoch.
        first_process: The N in worker 0's name, `Process-N`, as estimated from this worker's name.
        iteration: How many iterations this worker has begun before. 0 unless it is persistent.
    """

    workers: int
    seed: int
    first_process: int
    iteration: int

    @classmethod
    def of(cls, worker: Any, iteration: int) -> "IterationId":
        """Compute the id from torch's `get_worker_info()`."""
        number = re.search(r"\d+$", multiprocessing.current_process().name)
        first_process = int(number[0]) - worker.id if number else 0
        return cls(worker.num_workers, worker.seed - worker.id, first_process, iteration)

    def matches(self, other: "IterationId") -> bool:
        # The estimates differ a little if another thread started a process between two workers.
        # Those of two iterations differ by at least `workers`.
        is_near = abs(self.first_process - other.first_process) < self.workers
        return is_near and self._replace(first_process=other.first_process) == other


class IterationStart(NamedTuple):
    """What one file holds. `generation` is the parent's `EpochState.generation`."""

    generation: int
    start: Checkpoint
    id: IterationId | None = None


class WorkerSync:
    """The temporary folder. It is shared with child processes, and other copies get a new one."""

    def __init__(self) -> None:
        self._root = Path(tempfile.gettempdir(), f"shardify-{uuid.uuid4().hex}")
        # Unlike `weakref.finalize`, this runs only in the process that set it up, and also when
        # that process is a forked child, which exits without running `atexit`.
        Finalize(self, shutil.rmtree, (self._root, True), exitpriority=0)

    def __reduce_ex__(self, protocol: Any) -> Any:
        is_for_a_child = get_spawning_popen() is not None
        return super().__reduce_ex__(protocol) if is_for_a_child else (WorkerSync, ())

    def write_next(self, generation: int, start: Checkpoint) -> None:
        """In the parent: tell persistent workers where their next iteration starts."""
        folder = self._folder(os.getpid())
        self._write_draft(folder, IterationStart(generation, start)).replace(folder / "next")

    def read_next(self) -> IterationStart | None:
        """In a worker: return what the parent last gave to `write_next`."""
        return _read(self._folder(_parent_pid()) / "next")

    def last_start(self, generation: int) -> Checkpoint | None:
        """In the parent: return where its workers last started, if they did in this generation."""
        return _last_start(_read_iterations(self._folder(os.getpid())), generation)

    def agree(
        self, id: IterationId, generation: int, choose: Callable[[Checkpoint | None], Checkpoint]
    ) -> Checkpoint:
        """In a worker: return where its iteration starts.

        The first worker to ask calls `choose` with the generation's previous start, if any.
        """
        folder = self._folder(_parent_pid())
        while True:
            iterations = _read_iterations(folder)
            for iteration in iterations.values():
                if iteration.id and iteration.id.matches(id):
                    return iteration.start
            start = choose(_last_start(iterations, generation))
            number = max(iterations, default=0) + 1
            draft = self._write_draft(folder, IterationStart(generation, start, id))
            try:
                os.link(draft, folder / str(number))
            except FileExistsError:
                continue
            finally:
                draft.unlink()
            (folder / str(number - _ITERATIONS_KEPT)).unlink(missing_ok=True)
            return start

    def _folder(self, parent_pid: int) -> Path:
        """Return one parent's subfolder. Ranks that inherit the same loader each have their own."""
        return self._root / str(parent_pid)

    def _write_draft(self, folder: Path, record: IterationStart) -> Path:
        self._root.mkdir(mode=0o700, exist_ok=True)
        folder.mkdir(exist_ok=True)
        path = folder / f"draft-{os.getpid()}"
        path.write_text(json.dumps(record, default=astuple))
        return path


def _parent_pid() -> int:
    parent = multiprocessing.parent_process()
    return (parent and parent.pid) or os.getppid()


def _read(path: Path) -> IterationStart | None:
    try:
        generation, (parts, (epoch, steps), fixed_rounding), id = json.loads(path.read_text())
    except FileNotFoundError:
        return None
    start = Checkpoint(parts, Progress(epoch, tuple(map(tuple, steps))), fixed_rounding)
    return IterationStart(generation, start, id and IterationId(*id))


def _read_iterations(folder: Path) -> dict[int, IterationStart]:
    """Return the workers' recent iterations by number, oldest first."""
    numbers = []
    with contextlib.suppress(FileNotFoundError):
        numbers = sorted(int(path.name) for path in folder.iterdir() if path.name.isdecimal())
    return {number: record for number in numbers if (record := _read(folder / str(number)))}


def _last_start(iterations: dict[int, IterationStart], generation: int) -> Checkpoint | None:
    starts = [record.start for record in iterations.values() if record.generation == generation]
    return starts[-1] if starts else None
