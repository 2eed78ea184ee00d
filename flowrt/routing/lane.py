"""The head of one shard of a pod: a queue, its workers, and how large their tasks should be."""

from __future__ import annotations

from bisect import insort
from collections.abc import Callable
from dataclasses import dataclass, field
from operator import attrgetter

from flowrt.routing.plan import Pool
from flowrt.routing.request import Parcel

# A task should take about this long and return about this much, so that replicas share a
# request and a stage that inflates its input answers in parts.
TASK_SECONDS = 0.25
TASK_BYTES = 8 << 20
MAX_TASK_ROWS = 5000
# A message costs as much as a quick call, so waiting requests share one up to this time and size.
GATHER_SECONDS = 0.005
GATHER_BYTES = 1 << 20

_RANK = attrgetter("rank")


@dataclass
class PodStats:
    """Counts of documents. `queued` and `running` are gauges; the rest only grow."""

    workers: int
    ready: int = 0
    queued: int = 0
    running: int = 0
    done: int = 0
    failed: int = 0
    dropped: int = 0
    retried: int = 0
    restarts: int = 0
    busy_seconds: float = 0.0
    # The longest that one of its workers took to become ready.
    starting_seconds: float = 0.0


@dataclass(eq=False, slots=True)
class Task:
    parcels: list[Parcel]
    rows: int
    sent_at: float


@dataclass(eq=False)
class Worker:
    id: int
    lane: Lane
    replica: int
    spawned_at: float
    deadline: float
    ready: bool = False
    # It waits for room on a cluster, and until then its pod does not count it.
    is_spare: bool = False
    failed_starts: int = 0
    tasks: dict[int, Task] = field(default_factory=dict)

    @property
    def rows(self) -> int:
        return sum(task.rows for task in self.tasks.values())


@dataclass(eq=False)
class Lane:
    pool: Pool
    shard: int
    stats: PodStats
    workers: list[Worker] = field(default_factory=list)
    queue: list[Parcel] = field(default_factory=list)
    queued_rows: int = 0
    # Rows per task. It starts at one, since nothing is known about the executor's cost.
    grain: int = 1
    # Rows that are worth one message.
    gather: int = 1
    deaths_in_a_row: int = 0

    def push(self, parcel: Parcel) -> None:
        queue = self.queue
        if queue and parcel.rank < queue[-1].rank:
            insort(queue, parcel, key=_RANK)
        else:
            queue.append(parcel)
        self._count(len(parcel.piece.rows))

    def pop(self) -> Parcel:
        parcel = self.queue.pop(0)
        self._count(-len(parcel.piece.rows))
        return parcel

    def remove(self, unwanted: Callable[[Parcel], object]) -> list[Parcel]:
        if removed := [parcel for parcel in self.queue if unwanted(parcel)]:
            self.queue = [parcel for parcel in self.queue if not unwanted(parcel)]
            self._count(-sum(len(parcel.piece.rows) for parcel in removed))
        return removed

    def _count(self, rows: int) -> None:
        self.queued_rows += rows
        self.stats.queued += rows

    def free_worker(self, alone: bool) -> Worker | None:
        """The least loaded worker with credit left. A suspect needs one to itself."""
        best, load = None, 1 if alone else self.pool.concurrency
        for worker in self.workers:
            if worker.ready and len(worker.tasks) < load:
                if not worker.tasks:
                    return worker
                if any(task.parcels[0].suspect for task in worker.tasks.values()):
                    continue
                best, load = worker, len(worker.tasks)
        return best

    def wants_more(self, rows: int, nbytes: int) -> bool:
        """Whether a task of this size takes the next waiting request along."""
        if rows < self.pool.batch_size:
            return nbytes < TASK_BYTES
        # The other replicas are left their share.
        is_fair = rows * (self.pool.replicas - 1) < self.queued_rows
        return rows < self.gather and nbytes < GATHER_BYTES and is_fair

    def measure(self, rows: int, seconds: float, nbytes: int) -> None:
        fit = min(TASK_SECONDS / (seconds + 1e-9), TASK_BYTES / (nbytes + 1)) * rows
        self.grain = max(1, min(int(fit), self.grain * 16, MAX_TASK_ROWS))
        self.gather = int(rows * GATHER_SECONDS / (seconds + 1e-9))
