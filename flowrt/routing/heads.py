"""The heads: which waiting documents go to which worker, and how many at a time."""

import itertools
import random
from collections.abc import Collection
from operator import attrgetter

from flowrt.routing import events as ev
from flowrt.routing.crew import extend_deadline
from flowrt.routing.lane import Lane, Task, Worker
from flowrt.routing.plan import Pool
from flowrt.routing.request import Parcel
from flowrt.routing.traffic import Traffic

# From this many deaths in a row, a pod gets documents from all over its queue. So it is given
# up for dying on any input, and never for a run of bad documents.
SAMPLE_AFTER_DEATHS = 6

_BATCH_WAIT = attrgetter("pool.batch_wait")


class Heads:
    def __init__(
        self, traffic: Traffic, pools: Collection[Pool], byte_budget: int, out: list[ev.Instruction]
    ) -> None:
        self._traffic, self._out = traffic, out
        # What one pod's output may hold before that pod pauses.
        self.share = byte_budget // max(2, len(pools))
        self._prompt_pools = [pool.name for pool in pools if not pool.batch_wait]
        self._ids = itertools.count(1)

    def dispatch(self) -> None:
        # Lanes that wait for fuller batches go last, once it is known what else is running.
        waiting = self._traffic.waiting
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
        if self._traffic.held[pool.name] > self.share and not self._traffic.is_urgent(head):
            return True
        if not pool.batch_wait or head.suspect or lane.queued_rows >= pool.batch_size:
            return False
        return self._traffic.now - head.queued_at < pool.batch_wait and any(
            self._traffic.stats[name].running for name in self._prompt_pools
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
                for part in self._traffic.divide(lane.pop(), [range(cut), range(cut, size)]):
                    lane.push(part)
        return parcels

    def _sample(self, lane: Lane) -> list[Parcel]:
        """Take one document off a queue, at random."""
        choice = random.Random(next(self._ids))
        [parcel] = choice.choices(lane.queue, [len(each.piece.rows) for each in lane.queue])
        lane.remove(lambda each: each is parcel)
        if len(others := list(range(len(parcel.piece.rows)))) > 1:
            row = others.pop(choice.randrange(len(others)))
            parcel, rest = self._traffic.divide(parcel, [[row], others])
            lane.push(rest)
        parcel.suspect = True
        return [parcel]

    def _send(self, worker: Worker, parcels: list[Parcel]) -> None:
        number = next(self._ids)
        rows, batches = 0, []
        for parcel in parcels:
            rows += len(parcel.piece.rows)
            batches.append(parcel.piece.batch)
        worker.tasks[number] = Task(parcels, rows, self._traffic.now)
        worker.lane.stats.running += rows
        if len(worker.tasks) == 1:
            extend_deadline(worker, self._traffic.now)
        self._out.append(ev.Send(worker.id, number, parcels[0].call, batches))


def _can_share_task(first: Parcel, other: Parcel) -> bool:
    is_apart = (first.request.apart or other.request.apart) and first.request is not other.request
    if is_apart and first.call == "process":
        return False
    return not (first.suspect or other.suspect) and first.call == other.call
