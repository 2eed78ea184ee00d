"""Which pods go to the cluster, what they ask of it, and how many workers it has room for."""

import math
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from flowrt.cluster import nodes
from flowrt.errors import UsageError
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
        self.address = spec.ray or nodes.address_for(workspace, stored)
        nodes.connect(self.address)
        self._home, self._stored = str(workspace.resolve()), stored
        self._nodes = nodes.alive()
        self._pods = [pod for pod in spec.pods if pod.executor and seat_of(pod, 0, stored)]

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
        """What `auto` means: what each node would run by itself, within the pod's share."""
        if not leaves_the_gateway(pod):
            return None
        assert pod.executor
        bundle, total = _bundle(pod), 0
        arguments, read_only = pod.executor.recipe.arguments, pod.options.read_only
        for node in self._fitting(pod):
            room = node.room_for(bundle)
            # A pod's `gpus` already says how many of its workers share a card.
            if "GPU" not in bundle:
                room = min(
                    room, pod.executor.cls.sizing(arguments, node.cores, read_only, 0).replicas
                )
            total += room
        shares = [int(self._share(pod, name) / amount + 1e-9) for name, amount in bundle.items()]
        return max(1, min(total, MAX_WORKERS, *shares))

    def _share(self, pod: PodSpec, resource: str) -> float:
        """Pods with a count of their own come first, and those with `auto` divide the rest."""
        fitting = self._fitting(pod)
        left, sharing = sum(node.resources[resource] for node in fitting), 0
        for other in self._pods:
            amount, options = _bundle(other).get(resource, 0), other.options
            if amount and any(node in fitting for node in self._fitting(other)):
                if options.replicas == "auto" and not other.stateful:
                    sharing += 1
                else:
                    replicas = 1 if options.replicas == "auto" else options.replicas
                    left -= amount * replicas * (options.shards or 1)
        return left / max(1, sharing)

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
    reads_shards = not pod.search_traits.needs_whole_matches
    typed = pod.executor.recipe.typed
    names_path = any(takes_path(parameters(cls)[name].annotation) for name in typed)
    return not (options.cache or cls.media_types or names_path or reads_shards)


def with_its_device(pod: PodSpec) -> PodSpec:
    """On a cluster, `device: auto` follows `resources.gpus`, and not the gateway's hardware."""
    assert pod.executor
    recipe, has_card = pod.executor.recipe, pod.options.resources.gpus > 0
    parameter = parameters(pod.executor.cls).get("device")
    if not (parameter and parameter.default == "auto" and leaves_the_gateway(pod)):
        return pod
    device = recipe.arguments.get("device", "auto")
    if device == "cuda" and not has_card:
        raise UsageError(
            f"{pod.place}: `{pod.name}` has `device: cuda`, but Ray gives it no card. "
            "Add `resources: {gpus: 1}`, or a share of one."
        )
    if device == "auto":
        arguments = {**recipe.arguments, "device": "cuda" if has_card else "cpu"}
        recipe = replace(recipe, arguments=arguments)
    return replace(pod, executor=replace(pod.executor, recipe=recipe))


def _labels(pod: PodSpec) -> Mapping[str, str]:
    placement = pod.options.placement
    return placement.labels_of(0) if isinstance(placement, Placement) else {}


def _bundle(pod: PodSpec) -> dict[str, float]:
    asked = pod.options.resources
    bundle = {"CPU": asked.cpus, "GPU": asked.gpus, "memory": asked.memory}
    return {name: float(amount) for name, amount in bundle.items() if amount} or _TOKEN
