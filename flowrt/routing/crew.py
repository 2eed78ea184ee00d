"""The workers that the core counts on: their starts, their deadlines, and when to give up."""

import itertools
import math
from collections.abc import Iterable, Mapping

from flowrt.errors import RunError
from flowrt.routing import events as ev
from flowrt.routing.lane import Lane, Worker
from flowrt.routing.plan import LaneId

# A worker reports progress between calls at most this often, so deadlines allow for it.
ALIVE_INTERVAL = 0.1
MAX_FAILED_STARTS = 3
# Deaths with no success between them that end the run: before a pod's first success, and after.
MAX_DEATHS_AT_FIRST, MAX_DEATHS = 20, 200
# Any other call serves a query.
_DOCUMENT_CALLS = ("process", "reuse_vectors", "index", "delete")


class Crew:
    def __init__(self, lanes: Mapping[LaneId, Lane], out: list[ev.Instruction]) -> None:
        self.workers: dict[int, Worker] = {}
        self.started: set[str] = set()
        self._lanes, self._out = lanes, out
        self._ids = itertools.count(1)

    def start(self, pools: Iterable[str], now: float) -> None:
        for name in pools:
            if name not in self.started:
                self.started.add(name)
                pool = self._lanes[name, 0].pool
                for shard, replica in itertools.product(range(pool.shards), range(pool.replicas)):
                    self._spawn(self._lanes[name, shard], replica, now)

    def _spawn(self, lane: Lane, replica: int, now: float) -> Worker:
        deadline = now + (lane.pool.timeout_ready or math.inf)
        worker = Worker(next(self._ids), lane, replica, now, deadline)
        self.workers[worker.id] = worker
        lane.workers.append(worker)
        self._out.append(ev.Spawn(worker.id, lane.pool.name, lane.shard, replica))
        return worker

    def dismiss(self, worker: Worker) -> None:
        lane = worker.lane
        del self.workers[worker.id]
        lane.workers.remove(worker)
        lane.stats.workers += worker.is_spare
        lane.stats.ready -= worker.ready
        lane.stats.running -= worker.rows
        self._out.append(ev.Kill(worker.id))

    def succeed(
        self, worker: Worker, story: str, timed_out: bool, blameless: bool, now: float
    ) -> RunError | None:
        """Start a dismissed worker's successor, or say why there is no point."""
        lane, name = worker.lane, worker.lane.pool.name
        lane.deaths_in_a_row += not (blameless or _is_excused(worker))
        failed_starts = 0 if worker.ready else worker.failed_starts + 1
        if failed_starts >= (1 if timed_out else MAX_FAILED_STARTS):
            return RunError(f"{name} cannot start: its worker {story}")
        if lane.deaths_in_a_row >= (MAX_DEATHS if lane.stats.done else MAX_DEATHS_AT_FIRST):
            return RunError(f"{name} keeps dying: its worker {story}")
        lane.stats.restarts += 1
        self._spawn(lane, worker.replica, now).failed_starts = failed_starts
        return None


def extend_deadline(worker: Worker, now: float, wait: float = 0.0) -> None:
    pool = worker.lane.pool
    if not (worker.tasks and pool.timeout):
        worker.deadline = math.inf
        return
    deadline = now + wait + ALIVE_INTERVAL + pool.timeout
    # One task's progress must not cut short the wait that another has announced.
    if pool.concurrency == 1 or not deadline < worker.deadline < math.inf:
        worker.deadline = deadline


def _is_excused(worker: Worker) -> bool:
    """Neither a client's queries nor documents that are known to fail may end a run."""
    return any(
        parcel.call not in _DOCUMENT_CALLS
        or any(row in parcel.request.failed_before for row in parcel.piece.rows)
        for task in worker.tasks.values()
        for parcel in task.parcels
    )
