"""Calls wait in line until their pace lets them start."""

import asyncio
import math
from collections import deque
from collections.abc import Awaitable, Callable
from time import monotonic

from flowrt.remote.pace import Pace, Ticket


class Turns:
    def __init__(self, pace: Pace, book: Callable[[float], Awaitable[float]] | None) -> None:
        """`book` reserves seconds of a budget that others use too, and gives the wait for them."""
        self._pace, self._book, self._booking = pace, book, asyncio.Lock()
        self._line: deque[tuple[asyncio.Future[Ticket], float]] = deque()
        self._timer: asyncio.TimerHandle | None = None

    async def take(self, tokens: float) -> Ticket:
        """Whoever ends the ticket must then call `admit`."""
        if self._book is None or not (cost := self._pace.cost(tokens)):
            return await self._wait_in_line(tokens)
        # One booking at a time, so that a worker which must pause sits on no more of the budget.
        async with self._booking:
            await asyncio.sleep(await self._book(cost))
            return await self._wait_in_line(tokens)

    async def _wait_in_line(self, tokens: float) -> Ticket:
        turn: asyncio.Future[Ticket] = asyncio.get_running_loop().create_future()
        self._line.append((turn, tokens))
        self.admit()
        try:
            return await turn
        except asyncio.CancelledError:
            if not turn.cancelled():
                self._pace.end(turn.result(), monotonic(), accepted=False)
                self.admit()
            raise

    def admit(self) -> None:
        while self._line and not self._timer:
            now = monotonic()
            if wait := self._pace.wait(now):
                if wait < math.inf:
                    self._timer = asyncio.get_running_loop().call_later(max(wait, 1e-3), self._ring)
                return
            turn, tokens = self._line.popleft()
            if not turn.cancelled():
                turn.set_result(self._pace.start(now, tokens))

    def _ring(self) -> None:
        self._timer = None
        self.admit()
