"""What becomes of the documents of a call that raised, or of a worker that died."""

import heapq
import itertools
from collections.abc import Sequence

from flowrt.document import Outcome
from flowrt.routing.lane import Lane, Task
from flowrt.routing.request import Parcel
from flowrt.routing.traffic import Traffic

FIRST_BACKOFF, MAX_BACKOFF = 0.25, 30.0
# A document that is asked to wait longer than this fails instead.
MAX_RETRY_AFTER = 600.0
# Documents that were on more lost hosts than this may be what brings them down.
MAX_LOST_HOSTS = 3
# A host's workers are reported one by one, and meanwhile a document may be sent to each of them.
ONE_LOSS_SECONDS = 1.0


class Failures:
    """A document fails only once it has failed alone. Until then its parcel is split and resent."""

    def __init__(self, traffic: Traffic) -> None:
        self._traffic = traffic
        # A heap, by the time at which each parcel goes back to its lane.
        self.backing_off: list[tuple[float, int, Lane, Parcel]] = []
        self._tie_breaks = itertools.count()

    def after_error(self, lane: Lane, task: Task, outcome: Outcome) -> None:
        for parcel in task.parcels:
            if outcome.kind == "transient":
                self.retry(lane, parcel, outcome, alone=task.rows == 1)
            elif task.rows == 1:
                self._fail(lane, parcel, outcome)
            else:
                self._isolate(lane, parcel, pieces=2)

    def after_death(
        self, lane: Lane, parcels: Sequence[Parcel], reason: str, timed_out: bool, blameless: bool
    ) -> None:
        """`parcels` are all that the worker held."""
        now, rows = self._traffic.now, sum(len(parcel.piece.rows) for parcel in parcels)
        for parcel in parcels:
            if blameless and now >= parcel.last_lost_host + ONE_LOSS_SECONDS:
                parcel.lost_hosts, parcel.last_lost_host = parcel.lost_hosts + 1, now
            if blameless and parcel.lost_hosts <= MAX_LOST_HOSTS:
                self._traffic.requeue(lane, parcel)
                continue
            parcel.lone_crashes += rows == 1
            # One crash may be somebody's `kill`, so a document gets a second chance.
            if rows == 1 and (timed_out or parcel.lone_crashes > 1):
                self._fail(lane, parcel, Outcome("failed", f"the worker {reason}"))
            else:
                # Each round of splitting costs a whole timeout, so that takes only one round.
                self._isolate(lane, parcel, pieces=rows if timed_out else 16)

    def retry(self, lane: Lane, parcel: Parcel, outcome: Outcome, alone: bool) -> None:
        if outcome.retry_after > MAX_RETRY_AFTER:
            reason = f"{outcome.reason} (asked to wait {outcome.retry_after:g} s)"
            self._fail(lane, parcel, Outcome("failed", reason))
        elif parcel.retries < lane.pool.retries:
            delay = min(FIRST_BACKOFF * 2 ** min(parcel.retries, 20), MAX_BACKOFF)
            parcel.retries += 1
            lane.stats.retried += len(parcel.piece.rows)
            self._back_off(lane, parcel, max(delay, outcome.retry_after))
        elif alone:
            reason = f"{outcome.reason} (tried {parcel.retries + 1} times)"
            self._fail(lane, parcel, Outcome("failed", reason))
        else:
            for part in self._traffic.suspects(parcel, pieces=2):
                self._back_off(lane, part, max(0.0, outcome.retry_after))

    def requeue_due(self) -> None:
        while self.backing_off and self.backing_off[0][0] <= self._traffic.now:
            _, _, lane, parcel = heapq.heappop(self.backing_off)
            self._traffic.requeue(lane, parcel)

    def _back_off(self, lane: Lane, parcel: Parcel, delay: float) -> None:
        due = self._traffic.now + delay
        heapq.heappush(self.backing_off, (due, next(self._tie_breaks), lane, parcel))

    def _fail(self, lane: Lane, parcel: Parcel, outcome: Outcome) -> None:
        if not parcel.request.error:
            named = outcome._replace(pod=lane.pool.name)
            self._traffic.end_rows(parcel.request, parcel.piece.rows, named)
        self._traffic.track(parcel, -1)

    def _isolate(self, lane: Lane, parcel: Parcel, pieces: int) -> None:
        for part in self._traffic.suspects(parcel, pieces):
            self._traffic.requeue(lane, part)
