"""A flow once it is checked: every name resolved, every default filled in."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from flowrt.errors import UsageError, suggest
from flowrt.executor import Executor, SearchTraits
from flowrt.loading import Recipe
from flowrt.spec.schema import FlowOptions, InputSpec, PodOptions, ReaderOptions, SqlOptions
from flowrt.store.indexer import Indexer

GATEWAY = "gateway"
RAY_VARIABLE = "FLOWRT_RAY"


@dataclass(frozen=True)
class ExecutorSpec:
    cls: type[Executor]
    recipe: Recipe
    # The class and the arguments that decide its results. Workspaces store it.
    identity: Mapping[str, Any]
    # A hash of the identity and, for a user's executor, of its source.
    fingerprint: str

    @property
    def stateful(self) -> bool:
        return self.cls.overrides("index")

    @property
    def states_its_traits(self) -> bool:
        """A subclass may do anything to a query, so its base's promises do not hold for it."""
        return "search_traits" in vars(self.cls)


@dataclass(frozen=True)
class PodSpec:
    """A pod with no executor only joins what it needs."""

    name: str
    needs: tuple[str, ...]
    executor: ExecutorSpec | None
    options: PodOptions
    place: str
    # Set on a pod whose `uses_after` takes the place of the top-k cut.
    reduced_later: bool = False
    # Those of the inputs that name it in their `pods`.
    collections: frozenset[str] = frozenset()

    def takes(self, collection: str) -> bool:
        return not self.collections or collection in self.collections

    def is_a(self, kind: type[Executor]) -> bool:
        return self.executor is not None and issubclass(self.executor.cls, kind)

    @property
    def stateful(self) -> bool:
        return self.executor is not None and self.executor.stateful

    @property
    def holds(self) -> str | None:
        """What an indexer keeps in the workspace: `chunks` or `documents`."""
        cls = self.executor and self.executor.cls
        return cls.holds if cls and issubclass(cls, Indexer) else None

    @property
    def search_traits(self) -> SearchTraits:
        if not self.executor:
            return SearchTraits()
        traits = self.executor.cls.search_traits(self.executor.recipe.arguments)
        return traits if self.executor.states_its_traits else SearchTraits(traits.needs_matches)

    @property
    def broadcasts(self) -> bool:
        """Whether each shard sees each query. Otherwise shards are only replicas."""
        return self.stateful or self.options.polling != "ANY"


@dataclass(frozen=True)
class ReaderSpec:
    pattern: str
    executor: ExecutorSpec
    options: ReaderOptions


@dataclass(frozen=True)
class FlowSpec:
    """`pods` is in topological order, and the last one feeds the reply."""

    path: Path
    options: FlowOptions
    pods: tuple[PodSpec, ...]
    inputs: Mapping[str, InputSpec]
    env: Mapping[str, str]
    variables: Mapping[str, str]
    readers: tuple[ReaderSpec, ...] = ()
    sql: SqlOptions = field(default_factory=SqlOptions)
    # The address of the Ray cluster that it runs on, if any.
    ray: str | None = None
    # The names of the variables that its files refer to, whether or not they are set.
    used_variables: frozenset[str] = frozenset()

    @property
    def routed(self) -> frozenset[str]:
        """The collections that have pods of their own."""
        return frozenset().union(*(pod.collections for pod in self.pods))

    def read_only(self) -> "FlowSpec":
        """The same flow, with writes blocked in every pod."""
        blocked = {"read_only": True}
        pods = (replace(pod, options=pod.options.model_copy(update=blocked)) for pod in self.pods)
        return replace(self, pods=tuple(pods))

    def until(self, name: str) -> "FlowSpec":
        """The flow up to one pod, without the branches that do not lead there."""
        names = [pod.name for pod in self.pods]
        if name not in names:
            raise UsageError(f"the flow has no pod `{name}`. {suggest(name, names)}")
        wanted = {name}
        for pod in reversed(self.pods):
            if pod.name in wanted:
                wanted.update(pod.needs)
        return replace(self, pods=tuple(pod for pod in self.pods if pod.name in wanted))

    @property
    def media_types(self) -> tuple[str, ...]:
        """The MIME types, or their starts, that a pod reads for itself."""
        classes = (pod.executor.cls for pod in self.pods if pod.executor)
        return tuple(kind for cls in classes for kind in cls.media_types)
