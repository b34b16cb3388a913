"""Running a pass's tasks: on threads, on Dask, or on any executor."""

import contextlib
import socket
import threading
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import (
    BrokenExecutor,
    CancelledError,
    Executor,
    Future,
    ThreadPoolExecutor,
    as_completed,
    wait,
)
from dataclasses import replace
from pathlib import Path

from tqdm import tqdm

from shardify._core.cgroups import memory_limit
from shardify._core.errors import InputError, ShardifyError, require, warn
from shardify._core.units import in_bytes
from shardify._sources.base import Source
from shardify._write import spill, tars
from shardify._write.files import explained
from shardify._write.job import Job, Task

_CONNECT_SECONDS = 20


def run_task(task: Task) -> None:
    if task.job.memory > (limit := memory_limit()):
        warn(
            f"This job's tasks were planned with {in_bytes(task.job.memory)} each, and a process "
            f"on {socket.gethostname()} may use {in_bytes(limit)}. If it is killed, allow it more, "
            "or plan again with a lower --memory."
        )
    with explained(task.job.out):
        if task.stage == "prepare":
            source, number = task.job.preparations[task.number]
            task.sources[source].prepare(number, task.job.workspace(source))
            task.job.record(task.stage, task.number)
        elif task.stage == "encode":
            spill.encode(task)
        else:
            tars.write(task)


def run_elsewhere(
    out: str, name: str, stage: str, number: int, sources: Mapping[int, Source]
) -> None:
    """A job lists all its sources and tasks, so a worker reads it rather than being sent it."""
    job = Job.load(Path(out))
    if job is None or job.name != name:
        raise ShardifyError(
            f"A worker on {socket.gethostname()} does not find the job in {out}. All workers must "
            "see the inputs, the output and --tmp under the same paths."
        )
    run_task(Task(job, stage, number, sources))


def run_tasks(tasks: Sequence[Task], executor: Executor | None, threads: int, quiet: bool) -> None:
    """Run them all, or stop at the first failure and raise it. None of ours is left running."""
    if not tasks:
        return
    stop = threading.Event()
    with contextlib.ExitStack() as stack:
        if executor is None:
            executor = stack.enter_context(ThreadPoolExecutor(threads, "shardify"))
        title = tasks[0].stage.capitalize()
        bar = stack.enter_context(
            tqdm(desc=title, total=len(tasks), unit="task", disable=quiet or None)
        )
        futures: list[Future[None]] = []
        try:
            futures.extend(_submit(executor, task, stop) for task in tasks)
            for future in as_completed(futures):
                future.result()
                bar.update()
        except (BrokenExecutor, CancelledError) as error:
            raise ShardifyError(
                f"A worker or its scheduler died ({error!r}). Run the same command again to "
                "carry on."
            ) from error
        finally:
            stop.set()
            wait([future for future in futures if not future.cancel()])


def _submit(executor: Executor, task: Task, stop: threading.Event) -> "Future[None]":
    if isinstance(executor, ThreadPoolExecutor):
        return executor.submit(run_task, replace(task, stop=stop))
    job = task.job
    return executor.submit(run_elsewhere, job.out, job.name, task.stage, task.number, task.sources)


@contextlib.contextmanager
def dask_executor(address: str) -> Iterator[Executor]:
    """Dask reruns the tasks of a worker that dies, which is safe since tasks are repeatable."""
    distributed = require("distributed", "dask", "--scheduler")
    try:
        client = distributed.Client(address, timeout=_CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise InputError(f"No Dask scheduler answers at {address} ({error}). Check it.") from error
    with client:
        try:
            yield client.get_executor(pure=False)
        except distributed.KilledWorker as error:
            raise ShardifyError(
                f"A task killed several workers of {address}. Give them more memory than --memory "
                "allows a task, and run the same command again to carry on."
            ) from error
