"""The routing core: events in, instructions out."""

import heapq
import itertools
import math
import random
from collections.abc import Callable, Iterable
from operator import attrgetter
from typing import Any

from flowrt.batch import Batch
from flowrt.document import Outcome
from flowrt.errors import FlowrtError, RunError
from flowrt.routing import events as ev
from flowrt.routing.crew import ALIVE_INTERVAL, Crew, extend_deadline
from flowrt.routing.lane import Lane, PodStats, Task, Worker
from flowrt.routing.plan import Pool
from flowrt.routing.request import Hop, Parcel, Piece, Request
from flowrt.routing.traffic import Traffic

__all__ = ["ALIVE_INTERVAL", "Core"]

FIRST_BACKOFF, MAX_BACKOFF = 0.25, 30.0
# A document that is asked to wait longer than this fails instead.
MAX_RETRY_AFTER = 600.0
# From this many deaths in a row, a pod gets documents from all over its queue. So it is given
# up for dying on any input, and never for a run of bad documents.
SAMPLE_AFTER_DEATHS = 6
# Documents that were on more lost hosts than this may be what brings them down.
MAX_LOST_HOSTS = 3
# A host's workers are reported one by one, and meanwhile a document may be sent to each of them.
ONE_LOSS_SECONDS = 1.0

_DEADLINE, _BATCH_WAIT = attrgetter("deadline"), attrgetter("pool.batch_wait")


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
        self._crew = Crew(self.lanes, self._out)
        self.workers = self._crew.workers
        self.error: FlowrtError | None = None
        # What one pod's output may hold before that pod pauses.
        self.share = byte_budget // max(2, len(self.pools))
        self._last_output = last_output
        self.backing_off: list[tuple[float, int, Lane, Parcel]] = []
        self._ids = itertools.count(1)
        self._now = 0.0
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
        self._now = self.traffic.now = now
        self._handlers[type(event)](event)
        if self.traffic.waiting and not self.error:
            self._dispatch()
        # Taken only now, so that what an exception leaves behind goes out with the next event.
        out = self._out.copy()
        self._out.clear()
        return out

    @property
    def needs_ticks(self) -> bool:
        """False while nothing has a deadline, so that an idle flow uses no CPU."""
        if self.traffic.requests or self.backing_off:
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
            self._crew.start(sorted(request.plan.pools), self._now)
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

    # Heads

    def _dispatch(self) -> None:
        # Lanes that wait for fuller batches go last, once it is known what else is running.
        waiting = self.traffic.waiting
        for lane in sorted(waiting, key=_BATCH_WAIT) if len(waiting) > 1 else [*waiting]:
            sampling = lane.deaths_in_a_row >= SAMPLE_AFTER_DEATHS
            while lane.queue:
                worker = lane.free_worker(sampling or lane.queue[0].suspect)
                if not worker or self._holds_back(lane):
                    break
                self._send(worker, self._sample(lane) if sampling else self._fill(lane))
            if not lane.queue:
                del waiting[lane]

    def _holds_back(self, lane: Lane) -> bool:
        pool, head = lane.pool, lane.queue[0]
        if self.traffic.held[pool.name] > self.share and not self.traffic.is_urgent(head):
            return True
        if not pool.batch_wait or head.suspect or lane.queued_rows >= pool.batch_size:
            return False
        return self._now - head.queued_at < pool.batch_wait and any(
            self.stats[name].running for name, other in self.pools.items() if not other.batch_wait
        )

    def _fill(self, lane: Lane) -> list[Parcel]:
        """Take the next task off a queue: several small parcels, or part of a large one."""
        parcels: list[Parcel] = []
        room = grain = lane.pool.batch_size if lane.pool.batched else lane.grain
        nbytes = 0
        while lane.queue and room:
            head = lane.queue[0]
            size = len(head.piece.rows)
            if parcels and not (
                lane.wants_more(grain - room, nbytes) and _can_share_task(parcels[0], head)
            ):
                break
            if size <= room:
                parcels.append(lane.pop())
                room -= size
                nbytes += head.piece.batch.nbytes
            elif parcels and not lane.pool.batched:
                break
            else:
                # Halving keeps the cost of cutting up a large parcel near linear.
                cut = room + (size - room) // grain // 2 * grain
                for part in self.traffic.divide(lane.pop(), [range(cut), range(cut, size)]):
                    lane.push(part)
        return parcels

    def _sample(self, lane: Lane) -> list[Parcel]:
        """Take one document off a queue, at random."""
        choice = random.Random(next(self._ids))
        [parcel] = choice.choices(lane.queue, [len(each.piece.rows) for each in lane.queue])
        lane.remove(lambda each: each is parcel)
        if len(others := list(range(len(parcel.piece.rows)))) > 1:
            row = others.pop(choice.randrange(len(others)))
            parcel, rest = self.traffic.divide(parcel, [[row], others])
            lane.push(rest)
        parcel.suspect = True
        return [parcel]

    def _send(self, worker: Worker, parcels: list[Parcel]) -> None:
        number = next(self._ids)
        rows, batches = 0, []
        for parcel in parcels:
            rows += len(parcel.piece.rows)
            batches.append(parcel.piece.batch)
        worker.tasks[number] = Task(parcels, rows, self._now)
        worker.lane.stats.running += rows
        if len(worker.tasks) == 1:
            extend_deadline(worker, self._now)
        self._out.append(ev.Send(worker.id, number, parcels[0].call, batches))

    # Tails

    def _claim(self, worker_id: int, number: int) -> tuple[Lane, Task] | None:
        """Return a task's credit. A repeated reply, or one from a replaced worker, finds none."""
        worker = self.workers.get(worker_id)
        if worker is None or number not in worker.tasks:
            return None
        task = worker.tasks.pop(number)
        worker.lane.stats.running -= task.rows
        worker.lane.deaths_in_a_row = 0
        extend_deadline(worker, self._now)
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
                    self._retry(lane, alone, outcome, alone=True)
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
            route += _hops(lane, stage.name, sent_at - parcel.queued_at, self._now - sent_at)
        output = Piece(rows, batch or piece.batch, lane.pool.name, route)
        self.traffic.emit(request, parcel.stage, output)

    # Failures

    def _on_raised(self, event: ev.Raised) -> None:
        if not (claimed := self._claim(event.worker, event.task)):
            return
        lane, task = claimed
        for parcel in task.parcels:
            if event.outcome.kind == "transient":
                self._retry(lane, parcel, event.outcome, alone=task.rows == 1)
            elif task.rows == 1:
                self._fail(lane, parcel, event.outcome)
            else:
                self._isolate(lane, parcel, pieces=2)
        for parcel in task.parcels:
            self._advance(parcel.request)

    def _retry(self, lane: Lane, parcel: Parcel, outcome: Outcome, alone: bool) -> None:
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
            for part in self.traffic.suspects(parcel, pieces=2):
                self._back_off(lane, part, max(0.0, outcome.retry_after))

    def _back_off(self, lane: Lane, parcel: Parcel, delay: float) -> None:
        heapq.heappush(self.backing_off, (self._now + delay, next(self._ids), lane, parcel))

    def _fail(self, lane: Lane, parcel: Parcel, outcome: Outcome) -> None:
        if not parcel.request.error:
            named = outcome._replace(pod=lane.pool.name)
            self.traffic.end_rows(parcel.request, parcel.piece.rows, named)
        self.traffic.track(parcel, -1)

    def _isolate(self, lane: Lane, parcel: Parcel, pieces: int) -> None:
        for part in self.traffic.suspects(parcel, pieces):
            self.traffic.requeue(lane, part)

    # Workers

    def _on_start(self, event: ev.Start) -> None:
        if not self.error:
            self._crew.start(event.pools, self._now)

    def _on_ready(self, event: ev.Ready) -> None:
        if (worker := self.workers.get(event.worker)) and not worker.ready:
            worker.ready, stats = True, worker.lane.stats
            stats.ready += 1
            stats.workers += worker.is_spare
            worker.is_spare = False
            stats.starting_seconds = max(stats.starting_seconds, self._now - worker.spawned_at)
            extend_deadline(worker, self._now)

    def _on_unplaced(self, event: ev.Unplaced) -> None:
        worker = self.workers.get(event.worker)
        if worker and not worker.ready and any(each.ready for each in worker.lane.workers):
            worker.lane.stats.workers -= not worker.is_spare
            worker.is_spare, worker.spawned_at = True, self._now
            worker.deadline = self._now + (worker.lane.pool.timeout_ready or math.inf)

    def _on_alive(self, event: ev.Alive) -> None:
        if (worker := self.workers.get(event.worker)) and worker.ready:
            extend_deadline(worker, self._now, event.wait)

    def _on_tick(self, event: ev.Tick) -> None:
        while self.backing_off and self.backing_off[0][0] <= self._now:
            _, _, lane, parcel = heapq.heappop(self.backing_off)
            self.traffic.requeue(lane, parcel)
        for worker in [each for each in self.workers.values() if each.deadline <= self._now]:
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
        lane, rows = worker.lane, worker.rows
        self._crew.dismiss(worker)
        if not self.error:
            log = self._last_output(worker.id)
            story = f"{reason}\nIts last output:\n{log}" if log else reason
            if error := self._crew.succeed(worker, story, timed_out, blameless, self._now):
                self._halt(error)
        parcels = [parcel for task in worker.tasks.values() for parcel in task.parcels]
        for parcel in parcels:
            if blameless and self._now >= parcel.last_lost_host + ONE_LOSS_SECONDS:
                parcel.lost_hosts, parcel.last_lost_host = parcel.lost_hosts + 1, self._now
            if blameless and parcel.lost_hosts <= MAX_LOST_HOSTS:
                self.traffic.requeue(lane, parcel)
                continue
            parcel.lone_crashes += rows == 1
            # One crash may be somebody's `kill`, so a document gets a second chance.
            if rows == 1 and (timed_out or parcel.lone_crashes > 1):
                self._fail(lane, parcel, Outcome("failed", f"the worker {reason}"))
            else:
                # Each round of splitting costs a whole timeout, so that takes only one round.
                self._isolate(lane, parcel, pieces=rows if timed_out else 16)
        for parcel in parcels:
            self._advance(parcel.request)


def _can_share_task(first: Parcel, other: Parcel) -> bool:
    is_apart = (first.request.apart or other.request.apart) and first.request is not other.request
    if is_apart and first.call == "process":
        return False
    return not (first.suspect or other.suspect) and first.call == other.call


def _hops(lane: Lane, name: str, waited: float, seconds: float) -> tuple[Hop, ...]:
    if lane.pool.shards == 1:
        return (Hop(name, waited, seconds),)
    return Hop(f"{name}-head"), Hop(f"{name}-{lane.shard}", waited, seconds)
