"""When the next call to a service may start. Time is passed in, so this has no clock."""

import math
from typing import NamedTuple

# Calls arrive with some jitter, so a budget is not used to the last call.
_HEADROOM = 0.97
# A timer that fires up to this late costs no rate.
_LATENESS = 0.02
# For a refusal that names no wait. It doubles while nothing gets through.
_PAUSE, _MOST_PAUSE = 0.25, 2.0
_MOST_VAIN_CUTS = 3
# Refusals at random look like a rate that is far too high, so only so many cuts halve it.
_MOST_HALVINGS = 2
# Seconds after a refusal at which the learned rate is reached again: at first, and at most.
_HORIZON, _MOST_HORIZON = 2.0, 60.0
# At a slow rate it is later still, so that a probe costs no larger share of the calls.
_CALLS_PER_PROBE = 300
# Accepted calls between two tries at one more call at once: at first, and at most.
_PATIENCE, _MOST_PATIENCE = 8, 200


class Ticket(NamedTuple):
    number: int
    sent_at: float
    # Calls that were under way when this one started.
    beside: int


class Schedule:
    """Hands out stretches of time, one after another."""

    def __init__(self) -> None:
        self.free_at = -math.inf

    def book(self, now: float, seconds: float) -> float:
        """The wait until the stretch begins."""
        start = self.free_at if now - self.free_at < _LATENESS else now
        self.free_at = start + seconds
        return max(0.0, start - now)


class Pace:
    """Spaces calls evenly within the stated budgets, and learns other limits from refusals.

    A first refusal, or one while more calls run than were known to fit, limits the calls at
    once. Any other shows a limit on the rate. A service is out of credit at each refusal, so
    what it accepted between two of them gives that rate. Both limits are probed again later.
    """

    def __init__(
        self, most: int, calls_per_second: float = math.inf, tokens_per_second: float = math.inf
    ) -> None:
        self.most = self.limit = most
        self.active = 0
        self.accepted = 0
        self._call_budget, self._token_budget = calls_per_second, tokens_per_second
        self._schedule, self._paused_until = Schedule(), -math.inf
        # When the latest round of refusals began, and how many calls had been started by then.
        self._refused_at, self._round, self._started = -math.inf, 0, 0
        self._fits = 0
        self._patience, self._streak = _PATIENCE, 0
        self._learned_rate, self._horizon = math.inf, _HORIZON
        self._vain_cuts, self._halvings, self._pause = 0, 0, _PAUSE
        self._latency = 0.0

    def wait(self, now: float) -> float:
        """Seconds until a call may start; infinite while one must end first."""
        if self.active >= self.limit:
            return math.inf
        return max(self._schedule.free_at - now, self._paused_until - now, 0.0)

    def cost(self, tokens: float) -> float:
        """The seconds of the stated budgets that a call uses up."""
        return max(1 / self._call_budget, tokens / self._token_budget) / _HEADROOM

    def start(self, now: float, tokens: float = 0.0) -> Ticket:
        self._schedule.book(now, max(self.cost(tokens), 1 / self._rate(now)))
        self._started += 1
        self.active += 1
        return Ticket(self._started, now, self.active - 1)

    def end(self, ticket: Ticket, now: float, accepted: bool) -> None:
        self.active -= 1
        if not accepted:
            return
        self.accepted += 1
        self._latency += (now - ticket.sent_at - self._latency) / min(self.accepted, 20)
        if self.limit < self.most and ticket.beside + 1 >= self.limit:
            self._streak += 1
            if self._streak >= self._patience:
                # A probe that held lets the next come sooner.
                if self.limit > self._fits:
                    self._patience = max(1, self._patience // 4)
                self._fits, self._streak = self.limit, 0
                self.limit += 1

    def refuse(self, ticket: Ticket, now: float, retry_after: float) -> None:
        """End a call that the service refused because of its load or a limit."""
        self.active -= 1
        self._paused_until = max(self._paused_until, now + retry_after)
        if ticket.number <= self._round:
            # The same round: those that are still under way are those that fitted.
            if self._learned_rate == math.inf:
                self.limit = self._fits = max(1, min(self._fits, self.active))
            return
        first = not self._round
        if first or (self._learned_rate == math.inf and ticket.beside >= self._fits):
            self.limit = self._fits = max(1, ticket.beside)
            if not first:
                self._patience = min(self._patience * 8, _MOST_PATIENCE)
        else:
            taken = ticket.number - self._round - 1
            self._learn_rate(now, taken)
            self._pause = _PAUSE if taken else min(2 * self._pause, _MOST_PAUSE)
            self._paused_until = max(self._paused_until, now + (retry_after or self._pause))
        self._refused_at, self._round, self._streak = now, self._started, 0
        if self._vain_cuts > _MOST_VAIN_CUTS:
            # Going slower does not help, so the refusals have some other cause.
            self._learned_rate, self._horizon = math.inf, _HORIZON
            self._round = self._vain_cuts = 0

    def _learn_rate(self, now: float, taken: int) -> None:
        if not taken:
            return
        elapsed, current = now - self._refused_at, self._rate(now)
        measured = taken / elapsed
        if self._learned_rate < math.inf:
            # Pauses and idle time make the measure too low, the more so if the rate held for long.
            has_held = elapsed > self._horizon
            share = 0.93 if has_held else 0.8
            if taken == 1 and measured < 0.5 * current and self._halvings < _MOST_HALVINGS:
                # Every other call is refused, so the rate is far too high.
                share, self._halvings = 0.5, self._halvings + 1
            self._vain_cuts += 1
            measured = min(max(measured, share * current), current)
            if has_held:
                most = max(_MOST_HORIZON, _CALLS_PER_PROBE / measured)
                self._horizon, self._vain_cuts = min(4 * self._horizon, most), 0
        self._learned_rate, self.limit = measured, self.most

    def _rate(self, now: float) -> float:
        """Starts just under the learned rate, stays near it, and then leaves it ever faster."""
        if (rate := self._learned_rate) < math.inf:
            elapsed = (now - self._refused_at) / self._horizon
            return rate * (1 + 0.02 * (elapsed - 1) ** 3)
        # A service that has refused once gets no bursts, which would hide its real limit.
        return 1.5 * self.limit / self._latency if self._round and self._latency else math.inf
