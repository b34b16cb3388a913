"""A thread with an event loop, which keeps many requests in flight and retries those that fail.

Any thread may call `start` to queue requests ahead of their use, and `wait` when it needs them.
Up to `max_requests` worker tasks take requests from the queue. All private methods but `_call` run
on the loop's own thread, so the queue and the requests need no lock.
"""

import asyncio
import os
import selectors
import sys
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from queue import SimpleQueue
from typing import Any

from shardify._core.errors import note
from shardify._core.retries import RANGE_TRIES, RequestError
from shardify._core.units import counted
from shardify._native.forks import NETWORK
from shardify._store.remote.client import Client, Reply

WHOLE = -1
"""A `file_size` that means: size unknown, fetch the whole file. It is used for the manifest."""

_NOTED_PAUSE = 5.0
_PROGRESS_BYTES = 64 << 10
"""The timeout restarts after this many bytes, so only a nearly stalled download times out."""
_JOIN_SECONDS = 5.0

_RUNNING: set["RequestLoop"] = set()
"""Keeps loops alive, so a forked child never garbage-collects them or the parent's sockets."""


class LoopClosedError(Exception):
    """The `RequestLoop` was closed before or while it was used."""


@dataclass(eq=False, slots=True)
class RangeRequest:
    """The bytes `start:stop` of a file, which arrive in `chunks`.

    Until it `is_done`, only the loop's thread changes it. `is_taken` means that a worker has it.
    """

    path: str
    file_size: int
    start: int
    stop: int
    chunks: list[memoryview] = field(default_factory=list)
    is_taken: bool = False
    is_done: bool = False
    waiter: "_Waiter | None" = None


@dataclass(eq=False)
class _Waiter:
    """A thread in `wait`. `outcome` receives a failure, or None once all its requests are done."""

    left: int = 0
    outcome: SimpleQueue[tuple[RangeRequest, RequestError] | LoopClosedError | None] = field(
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


class RequestLoop:
    def __init__(self, client: Client) -> None:
        self.pid = os.getpid()
        self.ignores_range: set[str] = set()  # The files of which the server sends only the whole.
        self._has_honoured_range = False
        self._quiet_until = 0.0  # No request is sent before this time, as the server has asked.
        self._limits = client.location.limits
        self._client = client
        self._queue: deque[RangeRequest] = deque()
        self._workers: set[asyncio.Task[None]] = set()
        self._waiters: set[_Waiter] = set()
        self._is_closed = False
        self._closing = asyncio.Event()
        self._loop = asyncio.SelectorEventLoop(_Selector())
        self._thread = threading.Thread(target=self._run, name="shardify-remote", daemon=True)
        _RUNNING.add(self)
        self._thread.start()

    def start(self, requests: list[RangeRequest]) -> None:
        """Queue the requests, and return at once."""
        self._call(lambda: self._enqueue(self._queue.extend, requests))

    def wait(self, requests: list[RangeRequest]) -> tuple[RangeRequest, RequestError] | None:
        """Wait for the requests, started or not. If one fails for good, return it and why."""
        if all(request.is_done for request in requests):
            return None
        waiter = _Waiter()
        self._waiters.add(waiter)
        try:
            self._call(lambda: self._prioritise(requests, waiter))
            outcome = waiter.outcome.get()
        finally:
            self._waiters.discard(waiter)
        if isinstance(outcome, LoopClosedError):
            raise outcome
        return outcome

    def close(self) -> None:
        # The garbage collector may close a loader on any thread, even on this loop's own. So take
        # no lock, and wake the waiters from here.
        self._is_closed = True
        for waiter in list(self._waiters):
            waiter.outcome.put(LoopClosedError())
        with suppress(RuntimeError):
            self._loop.call_soon_threadsafe(self._closing.set)
        if threading.current_thread() is not self._thread and not sys.is_finalizing():
            self._thread.join(_JOIN_SECONDS)

    def _call(self, work: Callable[[], None]) -> None:
        """Have the loop's thread run `work`."""
        if self._is_closed:
            raise LoopClosedError
        try:
            self._loop.call_soon_threadsafe(work)
        except RuntimeError:
            raise LoopClosedError from None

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

    def _prioritise(self, requests: list[RangeRequest], waiter: _Waiter) -> None:
        """Move requests that a thread waits for to the front, ahead of those merely started."""
        due = [request for request in requests if not request.is_done]
        for request in due:
            request.waiter = waiter
        waiter.left = len(due)
        if not due:
            waiter.outcome.put(None)
        self._enqueue(self._queue.extendleft, due[::-1])

    def _enqueue(
        self, add: Callable[[list[RangeRequest]], None], requests: list[RangeRequest]
    ) -> None:
        if self._is_closed:
            return
        add(requests := [request for request in requests if not request.is_taken])
        self._workers = {worker for worker in self._workers if not worker.done()}
        for _ in range(min(len(requests), self._client.max_requests - len(self._workers))):
            self._workers.add(self._loop.create_task(self._work()))

    async def _work(self) -> None:
        while self._queue:
            first = self._queue.popleft()
            if first.is_taken:
                continue
            group = [first]
            if self._expects_whole(first.path):
                # The server sends the whole file anyway, so one reply serves all its requests.
                same_file = {r for r in self._queue if r.path == first.path and not r.is_taken}
                group = sorted({first, *same_file}, key=lambda request: request.start)
            for request in group:
                request.is_taken = True
            failure = await self._fetch_with_retries(group)
            for request in group:
                self._finish(request, failure)

    def _expects_whole(self, path: str) -> bool:
        ignored = self.ignores_range
        return path in ignored or (bool(ignored) and not self._has_honoured_range)

    def _finish(self, request: RangeRequest, failure: RequestError | None) -> None:
        waiter, request.waiter = request.waiter, None
        # A failed request is reset. If nobody waits for it yet, it is tried again when somebody
        # does, since the outage may be over by then.
        request.is_taken = request.is_done = failure is None
        if waiter is not None and failure is not None:
            waiter.outcome.put((request, failure))
        elif waiter is not None:
            waiter.left -= 1
            if not waiter.left:
                waiter.outcome.put(None)

    async def _fetch_with_retries(self, group: list[RangeRequest]) -> RequestError | None:
        """Try with exponential backoff. Return the last failure, or None after a success."""
        tries, limits = 0, self._limits
        while True:
            tries += 1
            while (left := self._quiet_until - self._loop.time()) > 0:
                await asyncio.sleep(left)
            try:
                await self._fetch_once(group)
            except TimeoutError:
                failure = RequestError(
                    "broken", f"the server stalls for {limits.request_timeout:g} s"
                )
            except (Exception, asyncio.CancelledError) as error:
                # A library may raise CancelledError too. It must not leave a waiter unanswered.
                failure = RequestError.of(error)
            else:
                return None
            is_opening = group[0].file_size == WHOLE
            pause = failure.pause(tries, limits.request_retries, is_first_contact=is_opening)
            if pause is None or self._is_closed:
                suffix = f" (tried {tries} times)" if tries > 1 and failure.is_temporary else ""
                return RequestError(failure.kind, failure.cause + suffix)
            self._keep_quiet(failure.asked_pause)
            await asyncio.sleep(pause)

    def _keep_quiet(self, seconds: float) -> None:
        """Hold all requests back, since each would count against the server's limit."""
        now = self._loop.time()
        if seconds >= _NOTED_PAUSE and self._quiet_until < now:
            note(f"The server of {self._client.location.shown()} asks to wait {seconds:.0f} s.")
        self._quiet_until = max(self._quiet_until, now + seconds)

    async def _fetch_once(self, group: list[RangeRequest]) -> None:
        """Serve sorted requests of one file, which may overlap. One reply usually does."""
        path, size, timeout = group[0].path, group[0].file_size, self._limits.request_timeout
        for request in group:
            request.chunks = []
        start, whole_replies = group[0].start, 0
        while True:
            span = None if size == WHOLE else (start, max(request.stop for request in group))
            async with asyncio.timeout(timeout) as timer, self._client.get(path, span) as reply:
                if span and reply.file_size not in (None, size):
                    found = counted(reply.file_size or 0, "byte")
                    raise RequestError("size", f"has {found}, not {size:,}")
                if reply.start > start:
                    raise RequestError("broken", "the server sends other bytes than were asked for")
                if span and not reply.is_whole:
                    self._range_is_honoured(group)
                elif span and span != (0, size):
                    whole_replies += 1
                    if whole_replies < RANGE_TRIES and not self._expects_whole(path):
                        continue
                    self.ignores_range.add(path)
                end = await self._receive(reply, group, start, timer)
            if end >= max(request.stop for request in group):
                return
            if span is None and reply.file_size in (None, end):
                return
            if span is None or reply.is_whole or end <= start:
                raise RequestError("broken", "the body ends early")
            start = end  # A server may send only the first part of a range.

    def _range_is_honoured(self, group: list[RangeRequest]) -> None:
        """Keep only the group's first request, so that the bytes between them are not read."""
        self._has_honoured_range = True
        self.ignores_range.discard(group[0].path)
        if others := group[1:]:
            del group[1:]
            for request in others:
                request.is_taken = False
            self._enqueue(self._queue.extendleft, others[::-1])

    async def _receive(
        self, reply: Reply, group: list[RangeRequest], start: int, timer: asyncio.Timeout
    ) -> int:
        """Give each request its part of the body from `start` on. Return where the reading ends."""
        at = last_progress = reply.start
        due = deque(group)
        while due and (chunk := memoryview(await reply.read())):
            end = at + len(chunk)
            for request in due:
                if request.start >= end:
                    break
                part = chunk[max(request.start, start, at) - at : max(request.stop - at, 0)]
                # Copy a part, since a view of it would keep the whole chunk in memory.
                request.chunks.append(chunk if len(part) == len(chunk) else memoryview(bytes(part)))
            while due and due[0].stop <= end:
                due.popleft()
            at = end
            if due and at - last_progress >= _PROGRESS_BYTES:
                timer.reschedule(self._loop.time() + self._limits.request_timeout)
                last_progress = at
        return at
