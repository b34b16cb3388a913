"""Running the tasks of a pass: on threads, on Dask, or on any `concurrent.futures.Executor`."""

import contextlib
import socket
import threading
from collections.abc import Iterator, Mapping, Sequence
from concurrent import futures
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from tqdm import tqdm

from shardify._core import urls
from shardify._core.cgroups import memory_limit
from shardify._core.errors import InputError, ShardifyError, require, warn
from shardify._core.servers import Server
from shardify._core.units import in_bytes
from shardify._sources.base import Source
from shardify._write.job import Job, Task
from shardify._write.output_folder import explain_os_errors
from shardify._write.passes.encode import encode
from shardify._write.passes.write import write

_CONNECT_SECONDS = 20


def run_tasks(tasks: Sequence[Task], executor: Executor | None, threads: int, quiet: bool) -> None:
    """Run the tasks on `executor`, or else on threads, and raise the first failure.

    After a failure, it cancels the waiting tasks and waits for the running ones to end.
    """
    if not tasks:
        return
    stop, title = threading.Event(), tasks[0].pass_name.capitalize()
    with contextlib.ExitStack() as stack:
        if executor is None:
            executor = stack.enter_context(ThreadPoolExecutor(threads, "shardify"))
        # With `disable=None`, the bar shows only on a terminal.
        bar = tqdm(desc=title, total=len(tasks), unit="task", disable=quiet or None)
        stack.enter_context(bar)
        submitted: list[Future[None]] = []
        try:
            submitted.extend(_submit(executor, task, stop) for task in tasks)
            for future in futures.as_completed(submitted):
                future.result()
                bar.update()
        except (futures.BrokenExecutor, futures.CancelledError) as error:
            raise ShardifyError(
                f"A worker or its scheduler died ({error!r}). Run the same command again to "
                "carry on."
            ) from error
        finally:
            stop.set()
            futures.wait([future for future in submitted if not future.cancel()])


def _submit(executor: Executor, task: Task, stop: threading.Event) -> "Future[None]":
    if isinstance(executor, ThreadPoolExecutor):
        return executor.submit(_run, replace(task, stop=stop))
    # A job is large, since it lists every source and task. Another process reads it from disk.
    # The keys for inputs at a URL are never saved, so they go with the task.
    job = task.job
    return executor.submit(
        _load_and_run, job.out, job.name, task.pass_name, task.number, task.sources, urls.servers()
    )


def _load_and_run(
    out: str,
    job_name: str,
    pass_name: str,
    number: int,
    sources: Mapping[int, Source],
    servers: list[Server],
) -> None:
    job = Job.load(Path(out))
    if job is None or job.name != job_name:
        raise ShardifyError(
            f"A worker on {socket.gethostname()} does not find the job in {out}. All workers must "
            "see the inputs, the output and --tmp under the same paths."
        )
    with urls.remote_access(None, servers):
        _run(Task(job, pass_name, number, sources))


def _run(task: Task) -> None:
    job = task.job
    if job.memory > (limit := memory_limit()):
        warn(
            f"This job's tasks were planned with {in_bytes(job.memory)} each, and a process "
            f"on {socket.gethostname()} may use {in_bytes(limit)}. If it is killed, allow it more, "
            "or plan again with a lower --memory."
        )
    with explain_os_errors(job.out):
        if task.pass_name == "prepare":
            source, number = job.preparations[task.number]
            task.sources[source].prepare(number, job.workspace(source))
            job.save_result("prepare", task.number)
        elif task.pass_name == "encode":
            encode(task)
        else:
            write(task)


@contextlib.contextmanager
def dask_executor(address: str) -> Iterator[Executor]:
    """Connect to a Dask scheduler. Dask reruns the tasks of a worker that dies, which is safe."""
    distributed = require("distributed", "dask", "--scheduler")
    try:
        client = distributed.Client(address, timeout=_CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise InputError(
            f"No Dask scheduler answers at {address} ({error}). Check the address."
        ) from error
    with client:
        try:
            yield client.get_executor(pure=False)
        except distributed.KilledWorker as error:
            raise ShardifyError(
                f"A task killed several workers of {address}. Give them more memory than --memory "
                "allows a task, and run the same command again to carry on."
            ) from error
