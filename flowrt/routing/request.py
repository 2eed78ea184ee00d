"""A request, and the parcels in which its documents travel."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from flowrt.batch import Batch
from flowrt.document import Document, Outcome
from flowrt.errors import FlowrtError
from flowrt.routing.plan import Plan


class Hop(NamedTuple):
    """One entry of a route trace."""

    name: str
    waited: float = 0.0
    seconds: float = 0.0


@dataclass(eq=False, slots=True)
class Piece:
    """Some rows of a request as a stage left them. `pool` is charged for their bytes."""

    rows: Sequence[int]
    batch: Batch
    pool: str | None = None
    route: tuple[Hop, ...] = ()

    def split(self, groups: Sequence[Sequence[int]]) -> list[Piece]:
        return [
            Piece([self.rows[index] for index in group], batch, self.pool, self.route)
            for group, batch in zip(groups, self.batch.split(groups))
        ]


@dataclass(eq=False, slots=True)
class Request:
    plan: Plan
    batch: Batch
    on_finish: Callable[[Request], None]
    trace: bool = False
    # Rows that failed in an earlier run. If they kill a worker again, the pod is not to blame.
    failed_before: Container[int] = ()
    # Its documents share no call to `process` with another request's.
    apart: bool = False

    number: int = 0
    # Rows that left early. Every other row went through all stages, unless `error` is set.
    outcomes: dict[int, Outcome] = field(default_factory=dict)
    error: FlowrtError | None = None
    routes: list[tuple[Hop, ...]] = field(default_factory=list)

    # Per stage, the parcels that it has yet to answer. A barrier counts as one until it opens.
    open: list[int] = field(default_factory=list)
    closed_barriers: list[int] = field(default_factory=list)
    outputs: dict[int, list[Piece]] = field(default_factory=dict)

    def results(self) -> list[Document]:
        """The documents that came through, in the order in which they were sent."""
        return self._survivors(self.outputs.get(len(self.plan.stages) - 1, ()))

    def gathered(self, stage: int) -> Batch:
        """A stage's output for every surviving row, in order."""
        pieces = self.outputs.get(stage, [])
        if len(pieces) == 1 and not self.outcomes:
            return pieces[0].batch
        return Batch.of(self._survivors(pieces))

    def _survivors(self, pieces: Iterable[Piece]) -> list[Document]:
        by_row: dict[int, Document] = {}
        for piece in pieces:
            if len(piece.rows) == self.batch.size and not self.outcomes:
                return piece.batch.documents()
            by_row.update(zip(piece.rows, piece.batch.documents()))
        return [by_row[row] for row in sorted(by_row) if row not in self.outcomes]


@dataclass(eq=False, slots=True)
class Parcel:
    """A piece that waits for a stage, or that one of the stage's workers holds."""

    request: Request
    stage: int
    piece: Piece
    queued_at: float
    # A suspect was part of a call that raised or crashed. It runs with nothing beside it.
    suspect: bool = False
    lone_crashes: int = 0
    lost_hosts: int = 0
    last_lost_host: float = float("-inf")
    retries: int = 0
    call: str = field(init=False)
    # The oldest request first, and its last stage first: that frees memory soonest.
    rank: tuple[int, int, int] = field(init=False)

    def __post_init__(self) -> None:
        self.call = self.request.plan.stages[self.stage].call
        self.rank = self.request.number, -self.stage, self.piece.rows[0]

    def split(self, groups: Sequence[Sequence[int]]) -> list[Parcel]:
        return [replace(self, piece=piece) for piece in self.piece.split(groups)]
