"""How a flow's named inputs relate: the waves that they run in, and the pods that are theirs."""

import graphlib
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import xxhash

from flowrt.errors import suggest
from flowrt.spec.model import PodSpec
from flowrt.spec.schema import DEFAULT_CONCURRENCY, MAX_CONCURRENCY, FlowOptions, InputSpec
from flowrt.spec.source import Place

Inputs = Mapping[str, InputSpec]


class Pace(NamedTuple):
    """An input's settings, with the flow's filled in. `rows` is how many may be in flight."""

    rows: int | None
    skips: bool


def pace_of(spec: InputSpec, flow: FlowOptions) -> Pace:
    in_order = flow.preserve_order if spec.preserve_order is None else spec.preserve_order
    rows = 1 if in_order else spec.concurrency or flow.input_concurrency
    return Pace(rows, (spec.after_failure or flow.after_failure) == "skip")


def waves_of(inputs: Inputs) -> list[list[str]]:
    """Each input is in the wave after the last of those that it needs."""
    graph = {name: [n for n in spec.needs if n in inputs] for name, spec in inputs.items()}
    sorter, waves = graphlib.TopologicalSorter(graph), []
    sorter.prepare()
    while ready := set(sorter.get_ready()):
        waves.append([name for name in inputs if name in ready])
        sorter.done(*ready)
    return waves


def check_needs(inputs: Inputs, place: Place) -> None:
    for name, spec in inputs.items():
        for other in [each for each in spec.needs if each not in inputs]:
            hint = suggest(other, inputs.keys() - {name})
            place[name]["needs"].report(f"`{name}` needs `{other}`, which is no input. {hint}")
    try:
        waves_of(inputs)
    except graphlib.CycleError as error:
        cycle = error.args[1][::-1]
        place[cycle[0]]["needs"].report(f"inputs need each other: {' -> '.join(cycle)}. Remove one")


def check_pods(inputs: Inputs, pods: Mapping[str, list[PodSpec]], place: Place) -> None:
    """`pods` holds each pod between its `uses_before` and `uses_after`."""
    first: dict[str, str] = {}
    for name, spec in inputs.items():
        here = place[name]["pods"]
        for pod in spec.pods:
            if pod not in pods:
                here.report(f"`{name}` names `{pod}`, which is no pod. {suggest(pod, pods)}")
            elif any(each.holds for each in pods[pod]):
                here.report(
                    f"`{pod}` is an indexer, which keeps every input. Leave it out of `pods`"
                )
        other = first.setdefault(spec.collection, name)
        if set(inputs[other].pods) != set(spec.pods):
            here.report(
                f"`{name}` and `{other}` have different pods, but share the collection "
                f"`{spec.collection}`. Give each a `collection` of its own"
            )


def assigned(name: str, chain: list[PodSpec], inputs: Inputs, flow: FlowOptions) -> list[PodSpec]:
    """A pod's chain, kept to the inputs that name it, and wide enough for their `concurrency`."""
    owners = {each.collection for each in inputs.values() if name in each.pods}
    users = [each for each in inputs.values() if name in each.pods or not owners]
    widths = sorted((pace_of(each, flow).rows or 0 for each in users), reverse=True)
    rows = min(sum(widths[: flow.inputs_at_once]), MAX_CONCURRENCY)
    return [_widened(_kept_to(pod, sorted(owners)), rows) for pod in chain]


def _kept_to(pod: PodSpec, collections: list[str]) -> PodSpec:
    if not (pod.executor and collections):
        return pod
    # So that a document which now passes other pods is not taken for unchanged.
    fingerprint = xxhash.xxh3_128_hexdigest(repr([pod.executor.fingerprint, collections]).encode())
    executor = replace(pod.executor, fingerprint=fingerprint)
    return replace(pod, executor=executor, collections=frozenset(collections))


def _widened(pod: PodSpec, rows: int) -> PodSpec:
    if not (pod.executor and pod.executor.cls.is_async()) or pod.options.concurrency:
        return pod
    usual = pod.executor.cls.default_concurrency
    # A stateful executor that states no concurrency may not bear any.
    if (pod.stateful and not usual) or rows <= (usual or DEFAULT_CONCURRENCY):
        return pod
    return replace(pod, options=pod.options.model_copy(update={"concurrency": rows}))
