"""The fixed shape that requests move through: pools of workers, and stages that call them."""

from dataclasses import dataclass, field

LaneId = tuple[str, int]


@dataclass(frozen=True)
class Pool:
    """The workers of one pod. Each shard has a queue of its own, served by `replicas` workers."""

    name: str
    shards: int = 1
    replicas: int = 1
    concurrency: int = 1
    batch_size: int = 100
    batch_wait: float = 0.0
    # The executor takes whole batches of documents, so its tasks are filled to `batch_size`.
    batched: bool = False
    timeout: float | None = 60.0
    timeout_ready: float | None = 600.0
    retries: int = 3


@dataclass(frozen=True)
class Stage:
    """One step of a plan. `needs`, `after` and `base` are indexes of earlier stages.

    A stage with a pool calls it: on one `shard`, or with None on the shard that owns each key.
    A stage without one joins its `needs`, by merging their changes into the output of `base`.
    """

    name: str
    needs: tuple[int, ...] = ()
    pool: str | None = None
    call: str = "process"
    shard: int | None = 0
    # Further stages that must be through with the whole request first.
    after: tuple[int, ...] = ()
    base: int = 0
    cut: bool = False
    # False for a look-up, and for all but one copy of a broadcast: a pod counts a document once.
    counted: bool = True
    # A look-up beside another branch, which a trace leaves out.
    aside: bool = False


@dataclass
class Plan:
    """Stages in topological order. The first is the gateway; the last gives the result, if any."""

    stages: tuple[Stage, ...]
    returns: bool
    pools: set[str] = field(init=False)
    # Per stage: who takes its output as it comes, and every stage that lies downstream.
    followers: list[list[int]] = field(init=False)
    descendants: list[set[int]] = field(init=False)
    # Stages that take a request whole, each with all that it waits for.
    barriers: dict[int, set[int]] = field(init=False)
    # Stages whose output is held for a barrier or for the caller.
    kept: set[int] = field(init=False)

    def __post_init__(self) -> None:
        self.pools = {stage.pool for stage in self.stages if stage.pool}
        self.followers = [[] for _ in self.stages]
        self.descendants = [set() for _ in self.stages]
        self.barriers = {}
        self.kept = {len(self.stages) - 1} if self.returns else set()
        ancestors: list[set[int]] = []
        for index, stage in enumerate(self.stages):
            direct = {*stage.needs, *stage.after}
            ancestors.append(direct.union(*(ancestors[other] for other in direct)))
            for other in ancestors[index]:
                self.descendants[other].add(index)
            if index and (stage.pool is None or stage.after):
                self.barriers[index] = ancestors[index]
                self.kept.update(stage.needs, () if stage.pool else (stage.base,))
            elif index:
                self.followers[stage.needs[0]].append(index)
