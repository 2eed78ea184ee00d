"""The routing core: events in, instructions out."""

import math
from collections.abc import Callable, Iterable
from operator import attrgetter
from typing import Any

from flowrt.batch import Batch
from flowrt.errors import FlowrtError, RunError
from flowrt.routing import events as ev
from flowrt.routing.crew import Crew, extend_deadline
from flowrt.routing.failures import Failures
from flowrt.routing.heads import Heads
from flowrt.routing.lane import Lane, PodStats, Task, Worker
from flowrt.routing.plan import Pool
from flowrt.routing.request import Hop, Parcel, Piece, Request
from flowrt.routing.traffic import Traffic

_DEADLINE = attrgetter("deadline")


class Core:
    """`last_output` gives the end of what a worker printed, to explain its death."""

    def __init__(
        self,
        pools: Iterable[Pool],
        byte_budget: int,
        last_output: Callable[[int], str] = lambda worker: "",
    ) -> None:
        self.pools = {pool.name: pool for pool in pools}
        self.stats = {
            name: PodStats(pool.shards * pool.replicas) for name, pool in self.pools.items()
        }
        self.lanes = {
            (name, shard): Lane(pool, shard, self.stats[name])
            for name, pool in self.pools.items()
            for shard in range(pool.shards)
        }
        self.traffic = Traffic(self.lanes, self.stats)
        self._out: list[ev.Instruction] = []
        self.heads = Heads(self.traffic, self.pools.values(), byte_budget, self._out)
        self.failures = Failures(self.traffic)
        self._crew = Crew(self.lanes, self._out)
        self.workers = self._crew.workers
        self.error: FlowrtError | None = None
        self._last_output = last_output
        self._handlers: dict[type, Callable[[Any], None]] = {
            ev.Start: self._on_start,
            ev.Submit: self._on_submit,
            ev.Cancel: self._on_cancel,
            ev.Ready: self._on_ready,
            ev.Unplaced: self._on_unplaced,
            ev.Alive: self._on_alive,
            ev.Done: self._on_done,
            ev.Raised: self._on_raised,
            ev.Lost: self._on_lost,
            ev.Halt: lambda event: self._halt(event.error),
            ev.Tick: self._on_tick,
        }

    def handle(self, event: ev.Event, now: float) -> list[ev.Instruction]:
        self.traffic.now = now
        self._handlers[type(event)](event)
        if self.traffic.waiting and not self.error:
            self.heads.dispatch()
        # Taken only now, so that what an exception leaves behind goes out with the next event.
        out = self._out.copy()
        self._out.clear()
        return out

    @property
    def needs_ticks(self) -> bool:
        """False while nothing has a deadline, so that an idle flow uses no CPU."""
        if self.traffic.requests or self.failures.backing_off:
            return True
        return min(map(_DEADLINE, self.workers.values()), default=math.inf) < math.inf

    # Requests

    def _on_submit(self, event: ev.Submit) -> None:
        request = event.request
        if self.error:
            request.error = self.error
            self._out.append(ev.Finish(request))
            return
        if not request.plan.pools <= self._crew.started:
            self._crew.start(sorted(request.plan.pools), self.traffic.now)
        self.traffic.admit(request)
        self._advance(request)

    def _advance(self, request: Request) -> None:
        if request in self.traffic.requests and self.traffic.advance(request):
            self.traffic.retire(request)
            self._out.append(ev.Finish(request))

    def _abandon(self, request: Request, error: FlowrtError) -> None:
        """Finish a request now. Parcels that workers hold are thrown away as they return."""
        if request in self.traffic.requests:
            request.error = error
            self.traffic.retire(request)
            self._out.append(ev.Finish(request))

    def _on_cancel(self, event: ev.Cancel) -> None:
        self._abandon(event.request, RunError("cancelled"))
        self.traffic.sweep()

    def _halt(self, error: FlowrtError) -> None:
        self.error = self.error or error
        for request in list(self.traffic.requests):
            self._abandon(request, self.error)
        self.traffic.sweep()

    # Tails

    def _claim(self, worker_id: int, number: int) -> tuple[Lane, Task] | None:
        """Return a task's credit. A repeated reply, or one from a replaced worker, finds none."""
        worker = self.workers.get(worker_id)
        if worker is None or number not in worker.tasks:
            return None
        task = worker.tasks.pop(number)
        worker.lane.stats.running -= task.rows
        worker.lane.deaths_in_a_row = 0
        extend_deadline(worker, self.traffic.now)
        return worker.lane, task

    def _on_done(self, event: ev.Done) -> None:
        if not (claimed := self._claim(event.worker, event.task)):
            return
        lane, task = claimed
        rows = nbytes = 0
        for parcel, part in zip(task.parcels, event.parts):
            rows += part.done
            # A reply may leave out the columns that its call did not change.
            batch = part.batch and part.batch.applied_to(parcel.piece.batch)
            nbytes += batch.nbytes if batch else 0
            if not parcel.request.error:
                self._forward(lane, parcel, part, batch, task.sent_at)
            self.traffic.track(parcel, -1)
        for parcel in task.parcels[len(event.parts) :]:
            self.traffic.requeue(lane, parcel)
        lane.stats.busy_seconds += event.seconds
        lane.measure(rows, event.seconds, nbytes)
        for parcel in task.parcels:
            self._advance(parcel.request)

    def _forward(
        self, lane: Lane, parcel: Parcel, part: ev.Part, batch: Batch | None, sent_at: float
    ) -> None:
        request, piece = parcel.request, parcel.piece
        size, rows = len(piece.rows), piece.rows
        if part.done < size:
            self.traffic.put(lane, parcel.split([range(part.done, size)])[0])
        if part.outcomes or part.done < size:
            for index, outcome in part.outcomes.items():
                if outcome.kind == "transient":
                    alone = parcel.split([[index]])[0]
                    self.traffic.track(alone, 1)
                    self.failures.retry(lane, alone, outcome, alone=True)
                else:
                    self.traffic.end_rows(
                        request, [rows[index]], outcome._replace(pod=lane.pool.name)
                    )
            passed = [index for index in range(part.done) if index not in part.outcomes]
            if not passed:
                return
            rows, batch = [rows[index] for index in passed], batch or piece.batch.take(passed)
        stage = request.plan.stages[parcel.stage]
        if stage.counted:
            lane.stats.done += len(rows)
        route = piece.route
        if request.trace:
            route += _hops(lane, stage.name, sent_at - parcel.queued_at, self.traffic.now - sent_at)
        output = Piece(rows, batch or piece.batch, lane.pool.name, route)
        self.traffic.emit(request, parcel.stage, output)

    def _on_raised(self, event: ev.Raised) -> None:
        if claimed := self._claim(event.worker, event.task):
            lane, task = claimed
            self.failures.after_error(lane, task, event.outcome)
            for parcel in task.parcels:
                self._advance(parcel.request)

    # Workers

    def _on_start(self, event: ev.Start) -> None:
        if not self.error:
            self._crew.start(event.pools, self.traffic.now)

    def _on_ready(self, event: ev.Ready) -> None:
        if (worker := self.workers.get(event.worker)) and not worker.ready:
            worker.ready, stats = True, worker.lane.stats
            stats.ready += 1
            stats.workers += worker.is_spare
            worker.is_spare = False
            stats.starting_seconds = max(
                stats.starting_seconds, self.traffic.now - worker.spawned_at
            )
            extend_deadline(worker, self.traffic.now)

    def _on_unplaced(self, event: ev.Unplaced) -> None:
        worker = self.workers.get(event.worker)
        if worker and not worker.ready and any(each.ready for each in worker.lane.workers):
            worker.lane.stats.workers -= not worker.is_spare
            worker.is_spare, worker.spawned_at = True, self.traffic.now
            worker.deadline = self.traffic.now + (worker.lane.pool.timeout_ready or math.inf)

    def _on_alive(self, event: ev.Alive) -> None:
        if (worker := self.workers.get(event.worker)) and worker.ready:
            extend_deadline(worker, self.traffic.now, event.wait)

    def _on_tick(self, event: ev.Tick) -> None:
        self.failures.requeue_due()
        for worker in [each for each in self.workers.values() if each.deadline <= self.traffic.now]:
            pool = worker.lane.pool
            if worker.ready:
                reason = f"timed out after {pool.timeout:g} s (the pod's `timeout`)"
            else:
                reason = f"was not ready after {pool.timeout_ready:g} s (the pod's `timeout_ready`)"
            self._replace(worker, reason, timed_out=True, blameless=False)

    def _on_lost(self, event: ev.Lost) -> None:
        if worker := self.workers.get(event.worker):
            self._replace(worker, event.reason, timed_out=False, blameless=event.blameless)

    def _replace(self, worker: Worker, reason: str, timed_out: bool, blameless: bool) -> None:
        self._crew.dismiss(worker)
        if not self.error:
            log = self._last_output(worker.id)
            story = f"{reason}\nIts last output:\n{log}" if log else reason
            if error := self._crew.succeed(worker, story, timed_out, blameless, self.traffic.now):
                self._halt(error)
        parcels = [parcel for task in worker.tasks.values() for parcel in task.parcels]
        self.failures.after_death(worker.lane, parcels, reason, timed_out, blameless)
        for parcel in parcels:
            self._advance(parcel.request)


def _hops(lane: Lane, name: str, waited: float, seconds: float) -> tuple[Hop, ...]:
    if lane.pool.shards == 1:
        return (Hop(name, waited, seconds),)
    return Hop(f"{name}-head"), Hop(f"{name}-{lane.shard}", waited, seconds)
