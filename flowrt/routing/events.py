"""What the routing core is told, and what it asks for in return."""

from collections.abc import Sequence
from dataclasses import dataclass

from flowrt.batch import Batch
from flowrt.document import Outcome
from flowrt.errors import FlowrtError
from flowrt.routing.request import Request


@dataclass(slots=True)
class Part:
    """The answer to one parcel: its first `done` rows were handled.

    `batch` holds those of them that have no outcome, or is None if the call changes nothing.
    """

    done: int
    batch: Batch | None
    outcomes: dict[int, Outcome]


@dataclass(slots=True)
class Start:
    pools: Sequence[str]


@dataclass(slots=True)
class Submit:
    request: Request


@dataclass(slots=True)
class Cancel:
    request: Request


@dataclass(slots=True)
class Ready:
    worker: int


@dataclass(slots=True)
class Unplaced:
    """A cluster has no room yet for a worker that its pod can do without. Repeated each second."""

    worker: int


@dataclass(slots=True)
class Alive:
    worker: int
    wait: float = 0.0


@dataclass(slots=True)
class Done:
    """Parcels beyond the last part were not started, and go back to the queue."""

    worker: int
    task: int
    parts: Sequence[Part]
    seconds: float = 0.0


@dataclass(slots=True)
class Raised:
    """A call on several documents raised, and nobody knows which one is to blame."""

    worker: int
    task: int
    outcome: Outcome


@dataclass(slots=True)
class Lost:
    """A worker exited or broke a limit. It is `blameless` if its host or connection was lost."""

    worker: int
    reason: str
    blameless: bool = False


@dataclass(slots=True)
class Halt:
    error: FlowrtError


@dataclass(slots=True)
class Tick:
    pass


Event = Start | Submit | Cancel | Ready | Unplaced | Alive | Done | Raised | Lost | Halt | Tick


@dataclass(slots=True)
class Spawn:
    worker: int
    pool: str
    shard: int
    replica: int


@dataclass(slots=True)
class Send:
    worker: int
    task: int
    call: str
    batches: Sequence[Batch]


@dataclass(slots=True)
class Kill:
    worker: int


@dataclass(slots=True)
class Finish:
    request: Request


Instruction = Spawn | Send | Kill | Finish
