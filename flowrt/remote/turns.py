"""Calls wait in line until their pace lets them start."""

import asyncio
import math
from collections import deque
from time import monotonic

from flowrt.remote.pace import Pace, Ticket


class Turns:
    def __init__(self, pace: Pace, first_delay: float = 0.0) -> None:
        self._pace, self._first_delay = pace, first_delay
        self._opens_at: float | None = None
        self._line: deque[tuple[asyncio.Future[Ticket], float]] = deque()
        self._timer: asyncio.TimerHandle | None = None

    async def take(self, tokens: float) -> Ticket:
        """Whoever ends the ticket must then call `admit`."""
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
            self._opens_at = self._opens_at or now + self._first_delay
            if wait := max(self._pace.wait(now), self._opens_at - now):
                if wait < math.inf:
                    self._timer = asyncio.get_running_loop().call_later(max(wait, 1e-3), self._ring)
                return
            turn, tokens = self._line.popleft()
            if not turn.cancelled():
                turn.set_result(self._pace.start(now, tokens))

    def _ring(self) -> None:
        self._timer = None
        self.admit()
