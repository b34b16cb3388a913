"""Making batches in worker processes, for `num_workers=`."""

import pickle
import traceback
import warnings
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
import webdataset as wds

from shardify._loading.course import PlanStage
from shardify._schema.errors import ShardifyError

_FEEDER_SECONDS = 1.0

_LIVE: set[Any] = set()
"""Iterators with workers. Collected in a cycle, their queues would close before the workers end."""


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


def _pickled(batch: Any) -> _Pickled:
    return _Pickled(bytes(ForkingPickler.dumps(batch)))


@cache
def _silence_sparse_notices() -> None:
    """Torch gives two, once a process, on rebuilding a CSR tensor. Users can act on neither."""
    with warnings.catch_warnings(action="ignore"):
        torch.sparse_csr_tensor(torch.tensor([0, 1]), torch.tensor([0]), torch.ones(1), (1, 1))


def from_workers(
    plan: PlanStage, stages: Sequence[Callable[..., Any]], workers: int, pin_memory: bool
) -> Generator[Any, None, None]:
    """The batches, in order. However it ends, no worker is left."""
    _silence_sparse_notices()
    # The workers' seeds, for the user's transforms, come from here and not from global state.
    key = (plan.plan.sampling.seed, plan.start.progress.epoch, plan.rank, plan.steps)
    batches: Any = iter(
        torch.utils.data.DataLoader(
            wds.DataPipeline(plan, *stages, _errors_as_values),
            batch_size=None,
            collate_fn=_pickled,
            num_workers=workers,
            pin_memory=pin_memory,
            generator=torch.Generator().manual_seed(hash(key) % 2**63),
        )
    )
    _LIVE.add(batches)
    try:
        for batch in batches:
            if isinstance(batch, _Raised):
                raise batch.error
            yield batch
    except (EOFError, ConnectionError, FileNotFoundError) as error:
        # A tensor's memory is fetched from its worker, which may die before torch has noticed.
        if "DataLoader worker" in str(error):
            raise
        raise RuntimeError(
            "A DataLoader worker died while handing over a batch. The system may have killed it "
            "for want of memory: try fewer num_workers, or a smaller shuffle_buffer."
        ) from error
    finally:
        batches._shutdown_workers()
        _LIVE.discard(batches)
        # Torch closes its queues, but does not wait for the threads that feed them.
        for queue in getattr(batches, "_index_queues", ()):
            if feeder := getattr(queue, "_thread", None):
                feeder.join(_FEEDER_SECONDS)
