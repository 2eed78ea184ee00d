"""Pull from a source only as fast as replies return."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from queue import SimpleQueue
from time import monotonic
from typing import TypeVar

from flowrt.batch import Batch
from flowrt.routing.lane import TASK_BYTES
from flowrt.routing.plan import Plan
from flowrt.routing.request import Request
from flowrt.routing.window import Window
from flowrt.runtime.gateway import Gateway

T = TypeVar("T")

# Until a reply shows how much a flow inflates its input, assume the worst that is common.
_ASSUMED_GROWTH = 100.0
# How long a caller that never has to wait may keep the gateway's thread from running.
_TURN_SECONDS = 0.0015


def in_requests(
    items: Iterable[T], count: int, max_bytes: Callable[[], float], weigh: Callable[[T], int]
) -> Iterator[tuple[list[T], int]]:
    """Group items by count and size. If the source raises, what it had given still goes out."""
    group: list[T] = []
    size, limit = 0, max_bytes()
    try:
        for item in items:
            size += weigh(item)
            group.append(item)
            if len(group) >= count or size >= limit:
                yield group, size
                group, size, limit = [], 0, max_bytes()
    except Exception:
        if group:
            yield group, size
        raise
    if group:
        yield group, size


class OrderedStream:
    """Finished requests in the order of submission. Results hold credit until they are taken."""

    def __init__(self, gateway: Gateway, plan: Plan, window: Window, trace: bool) -> None:
        self._gateway, self._plan, self._window, self._trace = gateway, plan, window, trace
        self._growth = _ASSUMED_GROWTH
        self._pending: deque[tuple[Request, int]] = deque()
        self._replies: SimpleQueue[Request] = SimpleQueue()
        self._finished: set[Request] = set()
        self._turn_ends = monotonic() + _TURN_SECONDS

    def request_bytes(self) -> float:
        """The input that makes a request fill a quarter of the budget once it has grown.

        It stays within one task, since cutting a request up holds several copies of it.
        """
        return min(self._window.max_bytes / 4 / self._growth, TASK_BYTES / 2)

    def run(self, batches: Iterable[Batch]) -> Iterator[Request]:
        try:
            try:
                yield from self._send(batches)
            except Exception:
                if not self._gateway.core.error:
                    yield from self._rest()
                raise
            yield from self._rest()
        finally:
            for request, _ in self._pending:
                self._gateway.cancel(request)

    def _send(self, batches: Iterable[Batch]) -> Iterator[Request]:
        for batch in batches:
            while not self._window.admits(charge := int(batch.nbytes * self._growth)):
                yield self._take()
            self._window.take(charge)
            request = Request(self._plan, batch, self._replies.put, self._trace)
            self._pending.append((request, charge))
            if monotonic() < self._turn_ends:
                self._gateway.submit(request)
            else:
                self._gateway.submit_and_yield(request)
                self._turn_ends = monotonic() + _TURN_SECONDS
            while self._pending and (not self._window.admits() or self._first_is_finished()):
                yield self._take()

    def _rest(self) -> Iterator[Request]:
        while self._pending:
            yield self._take()

    def _first_is_finished(self) -> bool:
        while not self._replies.empty():
            self._finished.add(self._replies.get())
        return self._pending[0][0] in self._finished

    def _take(self) -> Request:
        request, charge = self._pending[0]
        # The gateway finishes every request: by reply, by deadline or with its own error.
        while request not in self._finished:
            waits = self._replies.empty()
            self._finished.add(self._replies.get())
            if waits:
                self._turn_ends = monotonic() + _TURN_SECONDS
        self._finished.remove(request)
        self._pending.popleft()
        self._window.release(charge)
        if request.error:
            raise request.error
        nbytes = 0
        for piece in request.outputs.get(len(self._plan.stages) - 1, ()):
            nbytes += piece.batch.nbytes
        growth = nbytes / (request.batch.nbytes + 1)
        # Quick to rise and slow to fall.
        self._growth = max(1.0, growth, self._growth / 2)
        return request
