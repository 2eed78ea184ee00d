"""How the pods of a flow connect, and in what order they stand."""

import graphlib
from collections.abc import Mapping, Sequence

from flowrt.errors import suggest
from flowrt.executor import Encoder
from flowrt.spec.model import GATEWAY, PodSpec
from flowrt.spec.schema import PodOptions
from flowrt.spec.source import Place

Entries = Mapping[str, tuple[PodOptions, Place]]
Needs = dict[str, tuple[str, ...]]


def wire(entries: Entries) -> Needs:
    needs: Needs = {}
    previous, all_known = GATEWAY, True
    for name, (options, place) in entries.items():
        wanted = dict.fromkeys(options.needs or [previous])
        for other in [each for each in wanted if each not in entries and each != GATEWAY]:
            hint = suggest(other, {*entries, GATEWAY} - {name})
            hint = f"Write a list: `[{other}]`." if "," in other else hint
            place["needs"].report(f"`{name}` needs `{other}`, which is no pod. {hint}")
            del wanted[other]
            all_known = False
        needs[name], previous = tuple(wanted), name
    consumed = {other for wanted in needs.values() for other in wanted}
    for name, (_, place) in entries.items():
        if all_known and name not in consumed and name != previous:
            join = f"{{name: join, needs: [{name}, {previous}]}}"
            place.report(f"nothing consumes `{name}`. End the flow with a join: `{join}`")
    return needs


def in_order(entries: Entries, needs: Needs) -> list[str]:
    """Each pod behind those that it needs, and as they are written if that will do."""
    try:
        order = list(graphlib.TopologicalSorter(needs).static_order())
    except graphlib.CycleError as error:
        cycle = error.args[1]
        said = f"pods need each other: {' -> '.join(cycle)}. Let one of them need `gateway`"
        entries[cycle[0]][1]["needs"].report(said)
        return []
    written = list(entries)
    is_sorted = all(set(needs[name]) <= {GATEWAY, *written[:n]} for n, name in enumerate(written))
    return written if is_sorted else [name for name in order if name != GATEWAY]


def check_order(pods: Sequence[PodSpec], entries: Entries) -> None:
    """Report an order in which a flow would run, and yet never search by meaning, or never rank."""
    ahead: dict[str, set[str]] = {GATEWAY: set()}
    for pod in pods:
        ahead[pod.name] = set(pod.needs).union(*(ahead[name] for name in pod.needs))
    encoders = {pod.name for pod in pods if pod.is_a(Encoder)}
    stores = [pod.name for pod in pods if pod.holds == "chunks"]
    unfed = [store for store in stores if not ahead[store] & encoders]
    for pod in pods:
        place = entries[pod.name.partition(".")[0]][1]
        behind = [each for each in pods if pod.name in ahead[each.name] and each.executor]
        later_stores = [each.name for each in behind if each.name in stores]
        # A user's own pod may have a use for the vectors.
        is_read = later_stores or any(each.search_traits.needs_every_vector for each in behind)
        if pod.name in encoders and unfed and not is_read:
            place.report(f"`{pod.name}` gives `{unfed[0]}` no vectors. Put it ahead of that pod")
        has_store = any(each.stateful for each in pods if each.name in ahead[pod.name])
        if later_stores and not (pod.search_traits.needs_whole_matches or has_store):
            place.report(f"`{pod.name}` has nothing to rank. Put it behind `{later_stores[0]}`")
