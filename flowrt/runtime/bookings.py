"""A worker's claims on its pod's rate budgets. The gateway keeps them, since all hosts reach it."""

import asyncio
import contextlib
from collections import deque
from collections.abc import Callable, Iterator

from flowrt.transport import frames
from flowrt.transport.sockets import WorkerEnd


class Bookings:
    def __init__(self, end: WorkerEnd) -> None:
        self._end = end
        self._receive: Callable[[], None] | None = None
        # The gateway answers in order.
        self._asked: deque[asyncio.Future[float]] = deque()

    @contextlib.contextmanager
    def answered_by(self, receive: Callable[[], None]) -> Iterator[None]:
        """Bookings are sent only within this. `receive` starts reading the gateway's messages."""
        self._receive = receive
        try:
            yield
        finally:
            self._receive = None

    async def book(self, budget: str, seconds: float) -> float:
        """Claim some seconds of a budget. Returns the wait until they begin."""
        if self._receive is None:
            # While the executor opens or closes, nothing reads the gateway's messages.
            return 0.0
        self._asked.append(wait := asyncio.get_running_loop().create_future())
        self._end.send([frames.BOOK, budget, seconds])
        self._receive()
        return float(await wait)

    def grant(self, seconds: float) -> None:
        if not (wait := self._asked.popleft()).cancelled():
            wait.set_result(seconds)
