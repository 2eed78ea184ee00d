"""The flows behind the routes, and the bounded wait for their credit."""

import asyncio
import contextlib
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from types import TracebackType
from typing import TypeVar

from starlette.types import Receive

from flowrt.errors import FlowrtError
from flowrt.flow import Flow
from flowrt.server.wire import RETRY_SOON, Refusal

T = TypeVar("T")

# Most requests are answered sooner, and never pay for a task that watches their client.
_WATCH_AFTER = 0.1


class Served:
    """A running flow with its credits. Requests past them wait in turn, `queue` at most."""

    def __init__(self, flow: Flow, queue: int) -> None:
        self.flow, self.window = flow, flow.window()
        self._queue = queue
        self._waiting: deque[tuple[int, asyncio.Future[None]]] = deque()

    @property
    def waiting(self) -> int:
        return len(self._waiting)

    async def take_credit(self, size: int) -> None:
        if not self._waiting and self.window.admits(size):
            self.window.take(size)
            return
        if len(self._waiting) >= self._queue:
            raise Refusal(503, "the server is overloaded; try again shortly", headers=RETRY_SOON)
        turn = asyncio.get_running_loop().create_future()
        self._waiting.append((size, turn))
        try:
            await turn
        except asyncio.CancelledError:
            if turn.cancelled():
                with contextlib.suppress(ValueError):
                    self._waiting.remove((size, turn))
                self._admit()
            else:
                self.return_credit(size)
            raise

    def return_credit(self, size: int) -> None:
        self.window.release(size)
        self._admit()

    def _admit(self) -> None:
        while self._waiting and self.window.admits(self._waiting[0][0]):
            size, turn = self._waiting.popleft()
            if not turn.cancelled():
                self.window.take(size)
                turn.set_result(None)


@dataclass
class Service:
    """A request reads `queries` once, so another flow can take its place at any time."""

    queries: Served | None
    writes: Served | None
    # Seconds that a search may take, or a write wait for credit.
    timeout: float
    write_error: FlowrtError | None = None

    @property
    def flows(self) -> dict[str, Served]:
        named = {"query": self.queries, "index": self.writes}
        return {name: served for name, served in named.items() if served}

    @property
    def is_ready(self) -> bool:
        return all(served.flow.is_ready for served in self.flows.values())

    @property
    def error(self) -> FlowrtError | None:
        """Why the server cannot go on."""
        halted = (served.flow.gateway.core.error for served in self.flows.values())
        return next(filter(None, halted), self.write_error)


class Patience:
    """Cancels its `async with` block at a deadline, or as soon as the client has gone."""

    def __init__(self, receive: Receive, seconds: float) -> None:
        self._receive, self._seconds = receive, seconds
        self._watcher: asyncio.Task[None] | None = None
        self._gone = False

    async def __aenter__(self) -> None:
        self._limit = await asyncio.timeout(None).__aenter__()
        self._loop = asyncio.get_running_loop()
        self._deadline = self._loop.time() + self._seconds
        self._timer = self._loop.call_later(min(_WATCH_AFTER, self._seconds), self._watch)

    def _watch(self) -> None:
        self._limit.reschedule(self._deadline)
        self._watcher = self._loop.create_task(self._notice_disconnect())

    async def _notice_disconnect(self) -> None:
        while (await self._receive())["type"] != "http.disconnect":
            pass
        self._gone = True
        if not self._limit.expired():
            self._limit.reschedule(self._loop.time())

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType
    ) -> None:
        self._timer.cancel()
        if self._watcher:
            self._watcher.cancel()
        try:
            await self._limit.__aexit__(kind, error, trace)
        except TimeoutError:
            if self._gone:
                raise Refusal(499, "the client has gone") from None
            message = f"no answer within {self._seconds:g} s (the server's --timeout)"
            raise Refusal(504, message, headers=RETRY_SOON) from None


def resolver(future: asyncio.Future[T]) -> Callable[[T], None]:
    """A callback for another thread, which gives the future its result if it is still wanted."""

    def resolve(value: T) -> None:
        if not future.done():
            future.set_result(value)

    def from_thread(value: T) -> None:
        # The loop closes before the flows do.
        with contextlib.suppress(RuntimeError):
            future.get_loop().call_soon_threadsafe(resolve, value)

    return from_thread
