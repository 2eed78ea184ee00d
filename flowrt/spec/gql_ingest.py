"""The blocks of gql-ingest's config.yaml, turned into flowrt's keys. See docs/waves.md."""

import logging
from typing import Any

from pydantic import Field

from flowrt.errors import suggest
from flowrt.spec.schema import MAX_CONCURRENCY, MAX_INPUTS_AT_ONCE, Keys
from flowrt.spec.source import Place

log = logging.getLogger("flowrt")

BLOCKS = ("parallelProcessing", "entityConfig", "entityDependencies", "retry")


class Retry(Keys):
    maxAttempts: int | None = Field(None, ge=1)
    baseDelay: float | None = None
    maxDelay: float | None = None
    exponentialBackoff: bool | None = None
    retryableStatusCodes: list[int] | None = None


class Parallel(Keys):
    concurrency: int = Field(1, ge=1, le=MAX_CONCURRENCY)
    entityConcurrency: int = Field(1, ge=1, le=MAX_INPUTS_AT_ONCE)
    preserveRowOrder: bool = True
    preserveEntityOrder: bool = False


class Entity(Parallel):
    retry: dict[str, Any] = Field({})


def translate_flow(value: dict[str, Any], root: Place) -> None:
    """Rewrite a flow file's values in place. Where both are given, flowrt's key wins."""
    blocks = {name: value.pop(name) for name in BLOCKS if name in value}
    if not blocks or not isinstance(options := value.get("with") or {}, dict):
        return
    inputs = value["inputs"] if isinstance(value.get("inputs"), dict) else {}
    for name, each in inputs.items():
        inputs[name] = dict(each) if isinstance(each, dict) else {"source": each}
    given = _retries(blocks.get("retry"), root["retry"])
    if blocks.keys() & {"parallelProcessing", "entityConfig"}:
        place = root["parallelProcessing"]
        shared = place.validate(Parallel, blocks.get("parallelProcessing"))
        _warn_if_held_back(shared, place)
        given |= {
            "inputs_at_once": 1 if shared.preserveEntityOrder else shared.entityConcurrency,
            "input_concurrency": shared.concurrency,
            "preserve_order": shared.preserveRowOrder,
        }
        for name, keys, place in _by_input("entityConfig", blocks, inputs, root):
            own = place.validate(Entity, keys)
            changes = own.model_dump(exclude_unset=True, exclude={"retry"})
            if "concurrency" in changes:
                _warn_if_held_back(shared.model_copy(update=changes), place)
                inputs[name].setdefault("concurrency", own.concurrency)
            if "preserveRowOrder" in changes:
                inputs[name].setdefault("preserve_order", own.preserveRowOrder)
            _retry_own_pods(own.retry, inputs[name].get("pods"), value.get("pods"), place["retry"])
    for name, needs, place in _by_input("entityDependencies", blocks, inputs, root):
        if "needs" in inputs[name]:
            place.report(f"`{name}` has `needs` too; keep one")
        inputs[name]["needs"] = needs
        place.moved_to(root["inputs"][name]["needs"])
    value["with"] = given | options


def _by_input(
    block: str, blocks: dict[str, Any], inputs: dict[str, Any], root: Place
) -> list[tuple[str, Any, Place]]:
    entries, place = blocks.get(block) or {}, root[block]
    if not isinstance(entries, dict):
        place.report(f"`{block}` must be a mapping by the names of `inputs`")
        return []
    for name in [each for each in entries if each not in inputs]:
        place[name].report(f"`{name}` is no input. {suggest(name, inputs)}")
    return [(name, each, place[name]) for name, each in entries.items() if name in inputs]


def _retries(keys: object, place: Place) -> dict[str, Any]:
    retry = place.validate(Retry, keys)
    if ignored := sorted(retry.model_fields_set - {"maxAttempts"}):
        names = ", ".join(f"`{name}`" for name in ignored)
        log.warning("note: %s: these keys have no effect in flowrt: %s", place, names)
    return {"retries": retry.maxAttempts - 1} if retry.maxAttempts else {}


def _retry_own_pods(keys: object, names: object, pods: object, place: Place) -> None:
    if not (retries := _retries(keys, place)):
        return
    if not names:
        log.warning("note: %s: `retry` has no effect on an input without `pods`", place)
    wanted = names if isinstance(names, list) else [names]
    listed = [(None, pod) for pod in pods] if isinstance(pods, list) else []
    for name, pod in pods.items() if isinstance(pods, dict) else listed:
        if names and isinstance(pod, dict) and pod.get("name", name) in wanted:
            pod.setdefault("retries", retries["retries"])


def _warn_if_held_back(settings: Parallel, place: Place) -> None:
    if settings.preserveRowOrder and settings.concurrency > 1:
        message = "note: %s: rows go one at a time, unless you set `preserveRowOrder: false`"
        log.warning(message, place["concurrency"])
