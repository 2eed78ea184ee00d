"""Which pods go to the cluster, what they ask of it, and how many workers it has room for."""

import math
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from flowrt.cluster import nodes
from flowrt.loading import parameters, takes_path
from flowrt.routing.plan import Pool
from flowrt.spec.model import FlowSpec, PodSpec
from flowrt.spec.schema import MAX_WORKERS, Placement
from flowrt.store.pins import Pin, Pins

# Ray places nothing that reserves nothing. With no core reserved, any flow fits any cluster, and
# the workers of a lost node fit the others.
_TOKEN = {"memory": float(1 << 20)}


@dataclass(frozen=True)
class Seat:
    """What each worker of one shard asks of Ray."""

    bundle: Mapping[str, float]
    labels: Mapping[str, str]
    pin: Pin | None = None


class Placing:
    """`stored` are the pins of a workspace that exists, which say where its shards are."""

    def __init__(self, spec: FlowSpec, workspace: Path, stored: Pins | None) -> None:
        self.address = spec.ray or (stored.ray if stored else nodes.LOCAL)
        nodes.connect(self.address)
        self._home, self._stored = str(workspace.resolve()), stored
        self._nodes = nodes.alive()

    def pins_wanted(self, indexers: Sequence[PodSpec], pools: Mapping[str, Pool]) -> Pins | None:
        """A flow that says nothing about an indexer's place leaves it where it is."""
        shards = dict(self._stored.shards) if self._stored else {}
        for pod in indexers:
            if isinstance(placement := pod.options.placement, Placement):
                for number in range(pools[pod.name].shards):
                    pin = Pin(placement.labels_of(number), placement.folder or "")
                    shards[f"{pod.name}-{number}"] = pin
        name = self._stored.name if self._stored else secrets.token_hex(8)
        return Pins(self.address, self._home, name, shards) if shards else None

    def replicas(self, pod: PodSpec) -> int | None:
        """What `auto` means: the sum of what each node would run by itself."""
        if pod.stateful or not leaves_the_gateway(pod):
            return None
        assert pod.executor
        bundle, total = _bundle(pod), 0
        for node in self._fitting(pod):
            arguments, read_only = pod.executor.recipe.arguments, pod.options.read_only
            wanted = pod.executor.cls.sizing(arguments, node.cores, read_only).replicas
            total += min(wanted, node.room_for(bundle))
        return max(1, min(total, MAX_WORKERS))

    def threads(self, pod: PodSpec, heavy: Mapping[str, int]) -> int:
        """`heavy` gives the count of workers of each heavy pod that is on the cluster."""
        if cpus := pod.options.resources.cpus:
            return math.ceil(cpus)
        if pod.name not in heavy:
            return 1
        return max(1, sum(node.cores for node in self._fitting(pod)) // sum(heavy.values()))

    def _fitting(self, pod: PodSpec) -> list[nodes.Node]:
        bundle, labels = _bundle(pod), _labels(pod).items()
        return [n for n in self._nodes if n.room_for(bundle) and labels <= n.labels.items()]


def seat_of(pod: PodSpec, shard: int, pins: Pins | None) -> Seat | None:
    """None for a worker on the gateway's host."""
    if pins and (pin := pins.shards.get(f"{pod.name}-{shard}")):
        return Seat(_bundle(pod), pin.labels, pin)
    return Seat(_bundle(pod), _labels(pod)) if leaves_the_gateway(pod) else None


def leaves_the_gateway(pod: PodSpec) -> bool:
    """Unless it is told to go, a pod stays with its files: media, a model, cache or shards."""
    assert pod.executor
    cls, options = pod.executor.cls, pod.options
    if pod.stateful or options.placement == "gateway":
        return False
    if options.placement or options.resources.model_fields_set:
        return True
    reads_media = bool(getattr(cls, "media_types", None))
    typed = pod.executor.recipe.typed
    names_path = any(takes_path(parameters(cls)[name].annotation) for name in typed)
    return not (options.cache or reads_media or names_path or hasattr(cls, "asks"))


def _labels(pod: PodSpec) -> Mapping[str, str]:
    placement = pod.options.placement
    return placement.labels_of(0) if isinstance(placement, Placement) else {}


def _bundle(pod: PodSpec) -> dict[str, float]:
    asked = pod.options.resources
    bundle = {"CPU": asked.cpus, "GPU": asked.gpus, "memory": asked.memory}
    return {name: float(amount) for name, amount in bundle.items() if amount} or _TOKEN
