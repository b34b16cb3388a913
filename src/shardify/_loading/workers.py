"""Running the loader's stages in worker processes, for `num_workers=`.

Each iteration starts a torch `DataLoader`. Most of this module turns the ways in which that can
hang or fail obscurely into errors that name the cause.
"""

import errno
import os
import pickle
import threading
import traceback
import warnings
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache

# Python does not document this class. tests/loading/test_undocumented_apis.py checks it.
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
import webdataset as wds

from shardify._core.errors import ShardifyError
from shardify._core.system_errors import permission_message
from shardify._loading.devices import as_current
from shardify._loading.options import RuntimeOptions
from shardify._loading.stages import PlanStage

_SPARE_FILES = 8
"""Sending a batch also takes sockets. A worker that cannot open one would wait forever."""

_FILES_IN_FLIGHT = 64
"""About how many more files a worker may hold than the loop's process: those of waiting batches."""

_iterators: set[Any] = set()
"""Hides running iterators from the cycle collector, which would close their queues too early."""


class WorkerError(ShardifyError, RuntimeError):
    """A batch cannot get from a worker to the loop. Like torch's errors, it is a `RuntimeError`."""


def batches_from_workers(
    plan: PlanStage, stages: Sequence[Callable[..., Any]], runtime: RuntimeOptions
) -> Generator[Any, None, None]:
    """Run the stages in each worker, and yield the workers' batches in order."""
    key = (plan.plan.sampling.seed, plan.start.progress.epoch, plan.rank, plan.steps)
    return from_workers(wds.DataPipeline(plan, *stages, _errors_as_values), key, runtime)


def from_workers(
    dataset: Any,
    key: tuple[int, ...],
    runtime: RuntimeOptions,
    indices: Iterator[Any] | None = None,
) -> Generator[Any, None, None]:
    """Yield a dataset's items, which workers make, in order. No worker outlives the generator.

    Args:
        key: Seeds the workers, and so the user's transforms, in place of torch's global generator.
        indices: For a map-style dataset, the items to make. This process takes from it.
    """
    _silence_sparse_notices()
    loader = torch.utils.data.DataLoader(
        dataset,
        batch_size=None,
        sampler=indices,
        collate_fn=_pickle_batch,
        num_workers=runtime.num_workers,
        pin_memory=runtime.pin_memory,
        generator=torch.Generator().manual_seed(hash(key) % 2**63),
    )
    batches, threads_before, queue_threads = None, set(threading.enumerate()), []
    try:
        # torch's pinning thread takes the device that is current now, and opens a context on it.
        with as_current(runtime.device if runtime.pin_memory else None):
            batches = iter(loader)
        _iterators.add(batches)
        started = set(threading.enumerate()) - threads_before
        queue_threads = [thread for thread in started if thread.name == "QueueFeederThread"]
        for batch in batches:
            if isinstance(batch, _ErrorInWorker):
                raise batch.error
            yield batch
    except BaseException as error:
        traceback.clear_frames(error.__traceback__)  # torch's frames refer to the iterator.
        if explained := _explain(error):
            raise explained from error
        raise
    finally:
        # torch stops the workers when the iterator's last reference is dropped, but a reference
        # cycle can delay that until the next garbage collection. Its private method does it now.
        # If a later torch lacks the method, dropping the reference is the fallback.
        getattr(batches, "_shutdown_workers", lambda: None)()
        _iterators.discard(batches)
        del batches
        for thread in queue_threads:
            thread.join(timeout=1)


@cache
def _silence_sparse_notices() -> None:
    """Use up torch's two once-per-process notices about rebuilding a CSR tensor."""
    with warnings.catch_warnings(action="ignore"):
        torch.sparse_csr_tensor(torch.tensor([0, 1]), torch.tensor([0]), torch.ones(1), (1, 1))


@dataclass(frozen=True)
class _ErrorInWorker:
    """Sends an error in place of a batch. torch would rebuild it from text, losing attributes."""

    error: ShardifyError


def _errors_as_values(batches: Iterator[Any]) -> Iterator[Any]:
    try:
        yield from batches
    except ShardifyError as error:
        error.add_note("In a worker:\n" + "".join(traceback.format_tb(error.__traceback__)))
        yield _ErrorInWorker(error)


@dataclass(frozen=True)
class _Pickled:
    """A value that is already pickled. Unpickling this wrapper gives the value itself."""

    data: bytes

    def __reduce__(self) -> tuple[Any, ...]:
        return pickle.loads, (self.data,)


def _pickle_batch(batch: Any) -> _Pickled | _ErrorInWorker:
    """In a worker: pickle the batch now, so that a failure reaches the training loop.

    The queue would pickle it on a background thread. A failure there (no shared memory left, or a
    transform's result that cannot be pickled) loses the batch, and the loop waits forever.
    """
    if isinstance(batch, _ErrorInWorker):
        return batch
    try:
        data = bytes(ForkingPickler.dumps(batch))
        _check_spare_files(_SPARE_FILES)
    except (OSError, RuntimeError) as error:
        if explained := _find_system_limit(error):
            return _ErrorInWorker(explained)
        raise
    return _Pickled(data)


def _check_spare_files(count: int) -> None:
    """Raise `OSError` unless this process can open `count` more files."""
    with ExitStack() as opened:
        for _ in range(count):
            opened.callback(os.close, os.open(os.devnull, os.O_RDONLY))


def _explain(error: BaseException) -> WorkerError | None:
    """Return a clearer error for a failure to start the workers or to receive a batch."""
    if isinstance(error, ShardifyError) or not isinstance(error, EOFError | OSError | RuntimeError):
        return None
    if "in DataLoader worker process" in str(error):  # torch is passing on a transform's error.
        return None
    if explained := _find_system_limit(error):
        return explained
    # A tensor's memory is fetched from its worker, which may die before torch has noticed.
    if isinstance(error, EOFError | ConnectionError | FileNotFoundError):
        return WorkerError(
            "A DataLoader worker died while sending a batch. If it printed no error, the system "
            "may have killed it for lack of memory: try fewer num_workers, or a smaller "
            "shuffle_buffer."
        )
    return None


def _find_system_limit(error: Exception) -> WorkerError | None:
    """Return an error that names the limit or permission that kept a batch from being sent.

    torch reports these only as text. A process with no file descriptor left may just see that a
    connection has ended or that a message is incomplete, so that limit is probed directly.
    """
    text = str(error)
    try:
        # If the connection has ended, it may be the worker that had none left.
        is_cut = isinstance(error, EOFError | ConnectionError)
        _check_spare_files(_FILES_IN_FLIGHT if is_cut else _SPARE_FILES)
    except OSError as probe:
        text = str(probe)
    if os.strerror(errno.EMFILE) in text or "items of ancdata" in text:
        return WorkerError(
            "Batches cannot come from the workers: there are too many open files. Each tensor "
            "from a worker holds one for as long as you keep it. Raise the limit with `ulimit -n`, "
            "keep `.clone()`s of batches in place of the batches, or use fewer num_workers."
        )
    if "shared memory" in text or "/torch_" in text:
        return WorkerError(
            f"A worker cannot put a batch in shared memory ({text}). Make /dev/shm larger and "
            "writable (in Docker, --shm-size), use smaller batches, or pass num_workers=0."
        )
    message = permission_message(error)
    return WorkerError(message) if message else None
