"""Where each request's documents are: queued, held by a worker, or kept for a join."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from flowrt.document import Outcome, owners
from flowrt.errors import describe
from flowrt.merge import merge
from flowrt.routing.lane import Lane, PodStats
from flowrt.routing.plan import LaneId
from flowrt.routing.request import Hop, Parcel, Piece, Request


class Traffic:
    """Moves pieces from stage to stage, and counts the bytes that each pod's output holds."""

    def __init__(self, lanes: Mapping[LaneId, Lane], stats: Mapping[str, PodStats]) -> None:
        self.lanes = lanes
        self.stats = stats
        self.now = 0.0
        # In order of admission, so the first is the oldest.
        self.requests: dict[Request, None] = {}
        self.held: dict[str | None, int] = dict.fromkeys([None, *stats], 0)
        self.waiting: dict[Lane, None] = {}
        self._admitted = 0

    def admit(self, request: Request) -> None:
        self._admitted += 1
        request.number = self._admitted
        request.open = [0] * len(request.plan.stages)
        request.closed_barriers = list(request.plan.barriers)
        for stage in request.closed_barriers:
            request.open[stage] = 1
        self.requests[request] = None
        if request.batch.size:
            route = (Hop("gateway"),) if request.trace else ()
            self.emit(request, 0, Piece(range(request.batch.size), request.batch, None, route))

    def emit(self, request: Request, stage: int, piece: Piece) -> None:
        """Hand a stage's output on."""
        plan = request.plan
        if stage in plan.kept:
            request.outputs.setdefault(stage, []).append(piece)
            self.held[piece.pool] += piece.batch.nbytes
        for follower in plan.followers[stage]:
            self._enqueue(request, follower, piece)
        if request.trace and not plan.descendants[stage]:
            request.routes.append(piece.route)

    def _enqueue(self, request: Request, index: int, piece: Piece) -> None:
        stage = request.plan.stages[index]
        assert stage.pool
        if stage.shard is not None:
            self.put(self.lanes[stage.pool, stage.shard], Parcel(request, index, piece, self.now))
            return
        shards = self.lanes[stage.pool, 0].pool.shards
        groups: dict[int, list[int]] = defaultdict(list)
        column = piece.batch.column
        for row, shard in enumerate(owners(column("collection"), column("id"), shards)):
            groups[shard].append(row)
        pieces = piece.split(list(groups.values())) if len(groups) > 1 else [piece]
        for shard, part in zip(groups, pieces):
            self.put(self.lanes[stage.pool, shard], Parcel(request, index, part, self.now))

    def put(self, lane: Lane, parcel: Parcel) -> None:
        self.track(parcel, 1)
        self.requeue(lane, parcel)

    def requeue(self, lane: Lane, parcel: Parcel) -> None:
        if parcel.request.error:
            self.track(parcel, -1)
        else:
            lane.push(parcel)
            self.waiting[lane] = None

    def sweep(self) -> None:
        """Free what abandoned requests have queued, since their credit is being used again."""
        for lane in self.waiting:
            for parcel in lane.remove(lambda parcel: parcel.request.error):
                self.track(parcel, -1)

    def track(self, parcel: Parcel, sign: int) -> None:
        """Count a parcel in (1) or out (-1)."""
        parcel.request.open[parcel.stage] += sign
        self.held[parcel.piece.pool] += sign * parcel.piece.batch.nbytes

    def divide(self, parcel: Parcel, groups: Sequence[Sequence[int]]) -> list[Parcel]:
        """Replace a parcel by some of its rows, in groups."""
        parts = parcel.split(groups)
        for part in parts:
            self.track(part, 1)
        self.track(parcel, -1)
        return parts

    def suspects(self, parcel: Parcel, pieces: int) -> list[Parcel]:
        """Replace a parcel that was part of a failed call by pieces that each run alone."""
        size = len(parcel.piece.rows)
        step = math.ceil(size / pieces)
        parcel.suspect = True
        return self.divide(parcel, [range(at, min(at + step, size)) for at in range(0, size, step)])

    def end_rows(self, request: Request, rows: Iterable[int], outcome: Outcome) -> None:
        dropped = outcome.kind == "dropped"
        for row in rows:
            # A failure on one branch outweighs a drop on another.
            if row not in request.outcomes or request.outcomes[row].kind == "dropped":
                request.outcomes[row] = outcome
            if stats := self.stats.get(outcome.pod):
                stats.dropped += dropped
                stats.failed += not dropped

    def advance(self, request: Request) -> bool:
        """Open the barriers that have nothing left to wait for. True once the request is over."""
        for index in request.closed_barriers and request.closed_barriers.copy():
            if not any(map(request.open.__getitem__, request.plan.barriers[index])):
                request.closed_barriers.remove(index)
                request.open[index] = 0
                self._open_barrier(request, index)
        return not any(request.open)

    def _open_barrier(self, request: Request, index: int) -> None:
        stage = request.plan.stages[index]
        rows: Sequence[int] = range(request.batch.size)
        if request.outcomes:
            rows = [row for row in rows if row not in request.outcomes]
        if not rows:
            return
        pool = request.outputs[stage.needs[0]][0].pool
        route = _slowest_route(request, stage.needs) if request.trace else ()
        if stage.pool:
            batch = request.gathered(stage.needs[0])
            self._enqueue(request, index, Piece(rows, batch, pool, route))
            return
        try:
            parts = [request.gathered(need) for need in stage.needs]
            batch = merge(request.gathered(stage.base), parts, stage.cut)
        except Exception as error:
            self.end_rows(request, rows, Outcome("failed", describe(error), stage.name))
            return
        route += (Hop(stage.name),) if request.trace else ()
        self.emit(request, index, Piece(rows, batch, pool, route))

    def retire(self, request: Request) -> None:
        del self.requests[request]
        for pieces in request.outputs.values():
            for piece in pieces:
                self.held[piece.pool] -= piece.batch.nbytes

    def is_urgent(self, parcel: Parcel) -> bool:
        """Whether the oldest request can move only if this parcel does."""
        request = parcel.request
        if request is not next(iter(self.requests)):
            return False
        later = request.plan.descendants[parcel.stage].difference(request.closed_barriers)
        return not any(request.open[stage] for stage in later)


def _slowest_route(request: Request, needs: Sequence[int]) -> tuple[Hop, ...]:
    shown = [need for need in needs if not request.plan.stages[need].aside] or needs
    return max((piece.route for need in shown for piece in request.outputs[need]), key=_duration)


def _duration(route: tuple[Hop, ...]) -> float:
    return sum(hop.waited + hop.seconds for hop in route)
