"""From a flow's pods to the pools and plans that the routing core runs."""

import itertools
import math
import os
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any, Literal

from flowrt.errors import UsageError
from flowrt.executor import MAX_AUTO_REPLICAS, Encoder, SearchTraits
from flowrt.routing.plan import Plan, Pool, Stage
from flowrt.spec.model import GATEWAY, FlowSpec, PodSpec
from flowrt.spec.schema import DEFAULT_CONCURRENCY
from flowrt.store.indexer import Indexer

WRITE_BATCH_WAIT = 0.2
CACHE_FOLDER = ".flowrt-cache"
# A request stays in flight until its slowest document is done, so the window holds this many
# times what the waiting pods work on.
_WINDOW_SLACK = 32

Operation = Literal["map", "index", "delete", "search"]


def is_indexer(pod: PodSpec) -> bool:
    """Whether the pod keeps versions in the workspace, as opposed to writing outside it."""
    return pod.executor is not None and issubclass(pod.executor.cls, Indexer)


def is_encoder(pod: PodSpec) -> bool:
    return pod.executor is not None and issubclass(pod.executor.cls, Encoder)


def pool_of(
    pod: PodSpec, cores: int, stored_shards: Mapping[str, int], auto: int | None = None
) -> Pool:
    """`auto` is what a cluster makes of `replicas: auto`."""
    assert pod.executor
    cls, options = pod.executor.cls, pod.options
    shards = options.shards or stored_shards.get(pod.name, 1)
    sizing = cls.sizing(pod.executor.recipe.arguments, cores, options.read_only)
    replicas = auto or sizing.replicas if options.replicas == "auto" else options.replicas
    if not pod.broadcasts:
        shards, replicas = 1, shards * replicas
    writes = pod.stateful and not options.read_only
    if writes and is_indexer(pod):
        replicas = 1
    timeout = cls.default_timeout if options.timeout is None else options.timeout
    return _for_waiting(
        pod,
        Pool(
            pod.name,
            shards,
            replicas,
            batch_size=options.batch_size or sizing.batch_size,
            batch_wait=WRITE_BATCH_WAIT * writes
            if options.batch_wait is None
            else options.batch_wait,
            batched=cls.level == "documents" and (pod.stateful or cls.overrides("process_batch")),
            timeout=timeout if timeout > 0 else None,
            timeout_ready=options.timeout_ready / 1000 if options.timeout_ready > 0 else None,
            retries=options.retries,
        ),
    )


def concurrency_of(pod: PodSpec) -> int:
    """The calls that one worker has under way."""
    if not (pod.executor and pod.executor.cls.is_async()):
        return 1
    fallback = 1 if pod.stateful else DEFAULT_CONCURRENCY
    return pod.options.concurrency or pod.executor.cls.default_concurrency or fallback


def _for_waiting(pod: PodSpec, pool: Pool) -> Pool:
    """An `async` pod's task is one call, so that a slow one holds up no other."""
    if not (pod.executor and pod.executor.cls.is_async()):
        return pool
    calls = concurrency_of(pod)
    takes_batches = pod.stateful or pod.executor.cls.overrides("process_batch")
    size = pool.batch_size if takes_batches else 1
    # Spare tasks wait in the worker, which then never waits for the gateway.
    return replace(pool, concurrency=calls + math.ceil(calls / 4), batched=True, batch_size=size)


def settings_of(spec: FlowSpec, pod: PodSpec, pool: Pool) -> dict[str, Any]:
    """The fields of a worker's Context that say how its executor is called."""
    assert pod.executor
    cls, options = pod.executor.cls, pod.options
    return {
        "replicas": pool.replicas,
        "concurrency": concurrency_of(pod),
        "timeout": pool.timeout,
        "retries": pool.retries,
        "batch_tokens": options.batch_tokens or cls.default_batch_tokens,
        "batch_bytes": int(options.batch_bytes or 0) or cls.default_batch_bytes,
        "cache": list(options.cache),
        "cache_folder": os.path.abspath(
            os.environ.get("FLOWRT_CACHE") or spec.path.parent / CACHE_FOLDER
        ),
    }


def prefetch_of(spec: FlowSpec, pools: Mapping[str, Pool]) -> int:
    """The flow's `prefetch`. Unless the user set it, wide enough to keep every pod busy."""
    options = spec.options
    if "prefetch" in options.model_fields_set:
        return options.prefetch
    wanted = [options.prefetch]
    for pod in spec.pods:
        if pod.executor and pod.executor.cls.is_async():
            pool = pools[pod.name]
            tasks = pool.concurrency * pool.shards * pool.replicas
            rows = tasks * max(2 * pool.batch_size, _WINDOW_SLACK)
            wanted.append(math.ceil(rows / options.request_size))
        elif pod.executor and not pod.stateful and pools[pod.name].replicas > MAX_AUTO_REPLICAS:
            rows = 2 * pools[pod.name].replicas * pools[pod.name].batch_size
            wanted.append(math.ceil(rows / options.request_size))
    return max(wanted)


def needs_behind(spec: FlowSpec, pod: PodSpec, away: Collection[str]) -> SearchTraits:
    """What the pods behind one need in a search. The pods in `away` are on other hosts."""
    rest = spec.pods[[each.name for each in spec.pods].index(pod.name) + 1 :]
    traits = [each.search_traits for each in rest]
    most = max((each.needs_matches for each in traits), default=0)
    if not (pod.executor and pod.executor.states_its_traits):
        # It may itself read what its base class would leave out.
        return SearchTraits(most)
    is_line = all(b.needs == (a.name,) for a, b in itertools.pairwise((pod, *rest)))
    neighbour = _neighbour(spec, pod, away)
    return SearchTraits(
        most,
        needs_earlier_pages=not is_line or any(each.needs_earlier_pages for each in traits),
        # The caller gets the last pod's vectors.
        needs_every_vector=not (is_line and rest) or any(t.needs_every_vector for t in traits),
        needs_whole_matches=not neighbour or neighbour.search_traits.needs_whole_matches,
    )


def store_read_by(spec: FlowSpec, pod: PodSpec, away: Collection[str]) -> str:
    """The name of the document store whose part in a search this pod takes over, if any."""
    store = _neighbour(spec, pod, away)
    if pod.stateful or not store or store.holds != "documents" or store.needs != (pod.name,):
        return ""
    is_agreed = pod.search_traits.fills_matches and store.search_traits.fills_matches
    return store.name if is_agreed else ""


def _neighbour(spec: FlowSpec, pod: PodSpec, away: Collection[str]) -> PodSpec | None:
    """A pod's only follower, if both are on this host, where each can read the other's files."""
    match [each for each in spec.pods if pod.name in each.needs]:
        case [only] if pod.name not in away and only.name not in away:
            return only
    return None


class Planner:
    """Builds the plan of one operation.

    With `look_up`, stores are first asked for what they know: in a write, the vectors that
    need no encoding; in a search, the statistics that span shards. Documents of `collection`
    pass by the pods that belong to other inputs. The pods in `away` have workers on other hosts.
    """

    def __init__(
        self,
        spec: FlowSpec,
        pools: Mapping[str, Pool],
        operation: Operation,
        look_up: bool,
        collection: str = "",
        away: Collection[str] = (),
    ) -> None:
        self.collection, self.away = collection, away
        self.spec, self.pools, self.operation, self.look_up = spec, pools, operation, look_up
        self.stages = [Stage(GATEWAY)]
        self.outside_writers: list[int] = []

    def plan(self) -> Plan:
        sinks = [pod.name for pod in self.spec.pods if pod.stateful]
        classes = [pod.executor.cls for pod in self.spec.pods if pod.executor]
        if self.operation == "search" and sinks and not any(c.overrides("search") for c in classes):
            raise UsageError(
                f"{self.spec.path} cannot answer a query: `{sinks[0]}` only writes. "
                "Query the service that it writes to, or add an indexer."
            )
        output = {GATEWAY: 0}
        for pod in self.spec.pods:
            needs = tuple(dict.fromkeys(output[name] for name in pod.needs))
            output[pod.name] = self._add_pod(pod, self._join(pod.name, needs))
        if self.operation in ("map", "search"):
            return Plan(tuple(self.stages), returns=True)
        return Plan(self._for_writing(), returns=False)

    def _add(self, stage: Stage) -> int:
        self.stages.append(stage)
        return len(self.stages) - 1

    def _add_pod(self, pod: PodSpec, source: int) -> int:
        if pod.executor is None or not (self.operation == "search" or pod.takes(self.collection)):
            return source
        if self.operation == "search":
            return self._add_to_search(pod, source)
        if not pod.stateful:
            return self._add_stateless(pod, source)
        # An indexer hears of no delete: the ledger retires its versions.
        skipped = self.operation == "delete" and is_indexer(pod)
        if self.operation == "map" or pod.options.read_only or skipped:
            return source
        shard = 0 if self.pools[pod.name].shards == 1 else None
        stage = self._add(Stage(pod.name, (source,), pod.name, self.operation, shard))
        if not is_indexer(pod):
            self.outside_writers.append(stage)
        return stage

    def _add_to_search(self, pod: PodSpec, source: int) -> int:
        assert pod.executor
        cls = pod.executor.cls
        if pod.stateful and not cls.overrides("search"):
            return source
        if any(store_read_by(self.spec, each, self.away) == pod.name for each in self.spec.pods):
            return source
        if self.look_up and _offers(pod, "prepare_search") and self.pools[pod.name].shards > 1:
            source = self._add_preparation(pod, source)
        has_matches = needs_behind(self.spec, pod, self.away).needs_whole_matches
        return self._broadcast(pod, source, "search", cut=has_matches and not pod.reduced_later)

    def _add_preparation(self, pod: PodSpec, source: int) -> int:
        """It needs no vector, so it runs beside an encoder that adds nothing else."""
        stage = self.stages[source]
        ahead = next((each for each in self.spec.pods if each.name == stage.pool), None)
        if not (ahead and ahead.search_traits.only_adds_vectors):
            return self._broadcast(pod, source, "prepare_search", counted=False)
        [fork] = stage.needs
        prepared = self._broadcast(pod, fork, "prepare_search", counted=False)
        self.stages[prepared] = replace(self.stages[prepared], aside=True)
        return self._add(Stage(f"{pod.name}-prepared", (source, prepared), base=fork))

    def _add_stateless(self, pod: PodSpec, source: int) -> int:
        if self.operation == "delete":
            return source
        if self.operation == "index" and self.look_up and is_encoder(pod):
            # Only a store right behind the encoder holds vectors just as it made them.
            for store in self.spec.pods:
                if store.needs == (pod.name,) and _offers(store, "reuse_vectors"):
                    source = self._broadcast(store, source, "reuse_vectors", counted=False)
        return self._broadcast(pod, source, "process")

    def _broadcast(
        self, pod: PodSpec, source: int, call: str, cut: bool = False, counted: bool = True
    ) -> int:
        parts = tuple(
            self._add(Stage(pod.name, (source,), pod.name, call, n, counted=counted and not n))
            for n in range(self.pools[pod.name].shards)
        )
        if len(parts) == 1:
            return parts[0]
        return self._add(Stage(f"{pod.name}-tail", parts, base=source, cut=cut))

    def _join(self, name: str, needs: tuple[int, ...]) -> int:
        """Branches that forked last are joined first, or what they inherited would pass for
        their own change."""
        while len(needs) > 1:
            paths = {need: self._dominators(need) for need in needs}
            fork = max(max(paths[a] & paths[b]) for a, b in itertools.combinations(needs, 2))
            near = tuple(need for need in needs if fork in paths[need])
            joined = self._add(Stage(name, near, base=fork))
            needs = tuple(joined if n == near[-1] else n for n in needs if n not in near[:-1])
        return needs[0]

    def _dominators(self, index: int) -> set[int]:
        """The stages that every path from the gateway to this one passes through."""
        found = {index}
        while index:
            stage = self.stages[index]
            index = stage.needs[0] if stage.pool else stage.base
            found.add(index)
        return found

    def _for_writing(self) -> tuple[Stage, ...]:
        """Drop joins that nobody reads, and hold outside writes until the rest has passed."""
        stages = self.stages
        descendants = Plan(tuple(stages), returns=False).descendants
        behind_writers = set[int]().union(*(descendants[each] for each in self.outside_writers))
        gates = tuple(
            index
            for index, stage in enumerate(stages)
            if stage.call == "process" and stage.pool and index not in behind_writers
        )
        for index in self.outside_writers:
            upstream = all(index in descendants[gate] for gate in gates)
            stages[index] = replace(stages[index], after=() if upstream else gates)
        useful = [
            index
            for index in range(len(stages))
            if not index or any(stages[each].pool for each in (index, *descendants[index]))
        ]
        useful.sort(key=lambda index: index in behind_writers or index in self.outside_writers)
        new = {old: position for position, old in enumerate(useful)}
        return tuple(
            replace(
                stages[old],
                needs=tuple(new[each] for each in stages[old].needs),
                after=tuple(new[each] for each in stages[old].after),
                base=new[stages[old].base],
            )
            for old in useful
        )


def _offers(pod: PodSpec, call: str) -> bool:
    return pod.stateful and pod.executor is not None and pod.executor.cls.overrides(call)


def call_every_shard(pools: list[Pool], call: str) -> Plan:
    stages = [
        Stage(pool.name, (0,), pool.name, call, shard, counted=False)
        for pool in pools
        for shard in range(pool.shards)
    ]
    return Plan((Stage(GATEWAY), *stages), returns=False)
