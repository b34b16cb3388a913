"""A thread with an event loop, which keeps many requests in flight and repeats those that fail."""

import asyncio
import os
import random
import selectors
import sys
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from queue import SimpleQueue
from typing import Any

from shardify._native.forks import NETWORK
from shardify._store.remote.client import Client, Fault

WHOLE = -1
"""In place of a file's size: it is not known, and all of the file is wanted."""

_FIRST_PAUSE = 0.1
_LONGEST_PAUSE = 30.0
_OPENING_RETRIES = 2
"""A server that has never answered is more likely mistyped than down for a moment."""
_PROGRESS_BYTES = 64 << 10
"""Each so many bytes start the timeout anew, so a slow line passes and a trickle does not."""
_JOIN_SECONDS = 5.0

_RUNNING: set["Link"] = set()
"""Keeps a forked child from finalising its copies, whose sockets are still the parent's."""


class Closed(Exception):
    """The link was closed."""


@dataclass(eq=False, slots=True)
class RangeRequest:
    """Some bytes of a file. Only the link's thread changes it, until it `is_done`."""

    path: str
    file_size: int
    start: int
    stop: int
    chunks: list[memoryview] = field(default_factory=list)
    is_taken: bool = False
    is_done: bool = False
    wait: "_Wait | None" = None


@dataclass(eq=False)
class _Wait:
    """A thread waiting for pieces. It hears of None when they have all come, or of a failure."""

    left: int = 0
    inbox: SimpleQueue[tuple[RangeRequest, Fault] | Closed | None] = field(
        default_factory=SimpleQueue
    )


# Unlike epoll and kqueue, poll keeps no state in the kernel for a forked child to share.
_BaseSelector: Any = getattr(selectors, "PollSelector", selectors.DefaultSelector)


class _Selector(_BaseSelector):
    """Lets the process fork only while the event loop is waiting, and so holds no lock."""

    def select(self, timeout: float | None = None) -> Any:
        NETWORK.leave()
        try:
            return super().select(timeout)
        finally:
            NETWORK.enter()


class Link:
    def __init__(self, client: Client) -> None:
        self.pid = os.getpid()
        self.ignores_ranges = False
        self._limits = client.place.limits
        self._client = client
        self._queue: deque[RangeRequest] = deque()
        self._workers: set[asyncio.Task[None]] = set()
        self._waits: set[_Wait] = set()
        self._jitter = random.Random()
        self._is_closed = False
        self._closing = asyncio.Event()
        self._loop = asyncio.SelectorEventLoop(_Selector())
        self._thread = threading.Thread(target=self._run, name="shardify-remote", daemon=True)
        _RUNNING.add(self)
        self._thread.start()

    def start(self, pieces: list[RangeRequest]) -> None:
        self._call(lambda: self._enqueue(self._queue.extend, pieces))

    def wait(self, pieces: list[RangeRequest]) -> tuple[RangeRequest, Fault] | None:
        """Until all have come, started or not. Or else, one that has failed for good, and why."""
        if all(piece.is_done for piece in pieces):
            return None
        wait = _Wait()
        self._waits.add(wait)
        try:
            self._call(lambda: self._hurry(pieces, wait))
            outcome = wait.inbox.get()
        finally:
            self._waits.discard(wait)
        if isinstance(outcome, Closed):
            raise outcome
        return outcome

    def close(self) -> None:
        # No lock, and waiters are woken from here: the garbage collector may close a loader on any
        # thread, this link's own included.
        self._is_closed = True
        for wait in list(self._waits):
            wait.inbox.put(Closed())
        with suppress(RuntimeError):
            self._loop.call_soon_threadsafe(self._closing.set)
        if threading.current_thread() is not self._thread and not sys.is_finalizing():
            self._thread.join(_JOIN_SECONDS)

    def _call(self, work: Callable[[], None]) -> None:
        if self._is_closed:
            raise Closed
        try:
            self._loop.call_soon_threadsafe(work)
        except RuntimeError:
            raise Closed from None

    def _run(self) -> None:
        try:
            with NETWORK, asyncio.Runner(loop_factory=lambda: self._loop) as runner:
                runner.run(self._serve())
        finally:
            _RUNNING.discard(self)

    async def _serve(self) -> None:
        await self._closing.wait()
        self._queue.clear()
        for worker in self._workers:
            worker.cancel()
        await asyncio.gather(*self._workers, return_exceptions=True)
        await self._client.close()

    def _hurry(self, pieces: list[RangeRequest], wait: _Wait) -> None:
        """What is waited for, such as a window's index entries, goes before what is read ahead."""
        due = [piece for piece in pieces if not piece.is_done]
        for piece in due:
            piece.wait = wait
        wait.left = len(due)
        if not due:
            wait.inbox.put(None)
        self._enqueue(self._queue.extendleft, due[::-1])

    def _enqueue(
        self, add: Callable[[list[RangeRequest]], None], pieces: list[RangeRequest]
    ) -> None:
        if self._is_closed:
            return
        add(pieces := [piece for piece in pieces if not piece.is_taken])
        self._workers = {worker for worker in self._workers if not worker.done()}
        for _ in range(min(len(pieces), self._client.most_requests - len(self._workers))):
            self._workers.add(self._loop.create_task(self._work()))

    async def _work(self) -> None:
        while self._queue:
            first = self._queue.popleft()
            if first.is_taken:
                continue
            group = [first]
            if self.ignores_ranges:
                # Each request would go through the file from its start, so one serves them all.
                mates = {p for p in self._queue if p.path == first.path and not p.is_taken}
                group = sorted({first, *mates}, key=lambda piece: piece.start)
            for piece in group:
                piece.is_taken = True
            fault = await self._persist(group)
            for piece in group:
                self._finish(piece, fault)

    def _finish(self, piece: RangeRequest, fault: Fault | None) -> None:
        wait, piece.wait = piece.wait, None
        # One that failed before it was needed starts anew when it is: the outage may be over.
        piece.is_taken = piece.is_done = fault is None
        if wait is not None and fault is not None:
            wait.inbox.put((piece, fault))
        elif wait is not None:
            wait.left -= 1
            if not wait.left:
                wait.inbox.put(None)

    async def _persist(self, group: list[RangeRequest]) -> Fault | None:
        tries, limits = 0, self._limits
        while True:
            tries += 1
            try:
                await self._request(group)
            except TimeoutError:
                fault = Fault("broken", f"the server stalls for {limits.request_timeout:g} s")
            except (Exception, asyncio.CancelledError) as error:
                # A cancellation that is not ours must not end a worker with its pieces unreported.
                fault = Fault.of(error)
            else:
                return None
            if fault.kind not in ("busy", "broken") or self._is_closed:
                return fault
            is_opening = group[0].file_size == WHOLE and fault.kind == "broken"
            if tries > limits.request_retries or (is_opening and tries > _OPENING_RETRIES):
                return Fault(fault.kind, fault.cause + f" (tried {tries} times)" * (tries > 1))
            pause = min(_FIRST_PAUSE * 2 ** min(tries - 1, 20), _LONGEST_PAUSE)
            await asyncio.sleep(pause * self._jitter.uniform(0.5, 1))

    async def _request(self, group: list[RangeRequest]) -> None:
        """One try at pieces of one file, which are in order and may overlap."""
        path, size, timeout = group[0].path, group[0].file_size, self._limits.request_timeout
        span = None if size == WHOLE else (group[0].start, max(piece.stop for piece in group))
        for piece in group:
            piece.chunks = []
        async with asyncio.timeout(timeout) as deadline, self._client.get(path, span) as reply:
            if span and reply.file_size not in (None, size):
                raise Fault("size", f"has {reply.file_size:,} bytes, not {size:,}")
            if reply.start > group[0].start:
                raise Fault("broken", "the server sends other bytes than those asked for")
            if span and reply.is_whole and span != (0, size):
                self.ignores_ranges = True
            at = renewed = reply.start
            due = deque(group)
            while due and (chunk := memoryview(await reply.read())):
                end = at + len(chunk)
                for piece in due:
                    if piece.start >= end:
                        break
                    part = chunk[max(piece.start - at, 0) : max(piece.stop - at, 0)]
                    # A view of a few bytes would keep all of the chunk alive.
                    piece.chunks.append(
                        chunk if len(part) == len(chunk) else memoryview(bytes(part))
                    )
                while due and due[0].stop <= end:
                    due.popleft()
                at = end
                if due and at - renewed >= _PROGRESS_BYTES:
                    deadline.reschedule(self._loop.time() + timeout)
                    renewed = at
            if due and (span or reply.file_size not in (None, at)):
                raise Fault("broken", "the body ends early")
