"""Making batches in worker processes, for `num_workers=`."""

import errno
import os
import pickle
import traceback
import warnings
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
import webdataset as wds

from shardify._core.errors import ShardifyError
from shardify._core.system_errors import permission_message
from shardify._loading.epoch_state import PlanStage

_FEEDER_SECONDS = 1.0

_SPARE_FILES = 8
"""Handing a batch over takes sockets too. A worker that cannot open one would wait forever."""

_LIVE: set[Any] = set()
"""Iterators with workers. Collected in a cycle, their queues would close before the workers end."""


class WorkerError(ShardifyError, RuntimeError):
    """A batch cannot get from a worker to the loop. Like torch's, it is a `RuntimeError`."""


def _open_spare_files() -> None:
    """Raise `OSError` if this process is at, or close to, its limit of open files."""
    with ExitStack() as opened:
        for _ in range(_SPARE_FILES):
            opened.callback(os.close, os.open(os.devnull, os.O_RDONLY))


def _diagnose(error: Exception) -> WorkerError | None:
    """The limit or permission that kept a batch from being handed over, if one did.

    torch reports these as text, and a process with no file descriptor left only sees that a
    connection has ended or that a message is incomplete.
    """
    text = str(error)
    try:
        _open_spare_files()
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


@dataclass(frozen=True)
class _Pickled:
    """Arrives as the value itself.

    A queue pickles on a thread of its own, where a failure (no shared memory left, or a transform's
    result that cannot be pickled) loses the batch and leaves the consumer waiting for ever.
    """

    data: bytes

    def __reduce__(self) -> tuple[Any, ...]:
        return pickle.loads, (self.data,)


@dataclass(frozen=True)
class _Raised:
    """torch would rebuild the error from its text, without its attributes."""

    error: ShardifyError


def _errors_as_values(batches: Iterator[Any]) -> Iterator[Any]:
    try:
        yield from batches
    except ShardifyError as error:
        error.add_note("In a worker:\n" + "".join(traceback.format_tb(error.__traceback__)))
        yield _Raised(error)


def _pickled(batch: Any) -> _Pickled | _Raised:
    if isinstance(batch, _Raised):
        return batch
    try:
        data = bytes(ForkingPickler.dumps(batch))
        _open_spare_files()
    except (OSError, RuntimeError) as error:
        if diagnosis := _diagnose(error):
            return _Raised(diagnosis)
        raise
    return _Pickled(data)


@cache
def _silence_sparse_notices() -> None:
    """Torch gives two, once a process, on rebuilding a CSR tensor. Users can act on neither."""
    with warnings.catch_warnings(action="ignore"):
        torch.sparse_csr_tensor(torch.tensor([0, 1]), torch.tensor([0]), torch.ones(1), (1, 1))


@contextmanager
def _explained() -> Iterator[None]:
    """Name the cause of a failure to start the workers or to receive a batch."""
    try:
        yield
    except (EOFError, OSError, RuntimeError) as error:
        # torch raises a transform's error again, with the worker's traceback as its text.
        if isinstance(error, ShardifyError) or "in DataLoader worker process" in str(error):
            raise
        if diagnosis := _diagnose(error):
            raise diagnosis from error
        # A tensor's memory is fetched from its worker, which may die before torch has noticed.
        if isinstance(error, EOFError | ConnectionError | FileNotFoundError):
            raise WorkerError(
                "A DataLoader worker died while handing over a batch. If it printed no error, "
                "the system may have killed it for lack of memory: try fewer num_workers, or a "
                "smaller shuffle_buffer."
            ) from error
        raise


def from_workers(
    plan: PlanStage, stages: Sequence[Callable[..., Any]], workers: int, pin_memory: bool
) -> Generator[Any, None, None]:
    """The batches, in order. However it ends, no worker is left."""
    _silence_sparse_notices()
    # The workers' seeds, for the user's transforms, come from here and not from global state.
    key = (plan.plan.sampling.seed, plan.start.progress.epoch, plan.rank, plan.steps)
    loader = torch.utils.data.DataLoader(
        wds.DataPipeline(plan, *stages, _errors_as_values),
        batch_size=None,
        collate_fn=_pickled,
        num_workers=workers,
        pin_memory=pin_memory,
        generator=torch.Generator().manual_seed(hash(key) % 2**63),
    )
    with _explained():
        batches: Any = iter(loader)
    _LIVE.add(batches)
    try:
        with _explained():
            for batch in batches:
                if isinstance(batch, _Raised):
                    raise batch.error
                yield batch
    finally:
        batches._shutdown_workers()
        _LIVE.discard(batches)
        # Torch closes its queues, but does not wait for the threads that feed them.
        for queue in getattr(batches, "_index_queues", ()):
            if feeder := getattr(queue, "_thread", None):
                feeder.join(_FEEDER_SECONDS)
