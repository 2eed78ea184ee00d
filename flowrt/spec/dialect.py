"""Jina's spellings, turned into flowrt's before a flow is checked. See docs/from-jina.md."""

import logging
import re
from typing import Any, NamedTuple

from flowrt.spec.source import Place

log = logging.getLogger("flowrt")


class Refused(NamedTuple):
    instead: str


IGNORED = None
_DRIVERS = Refused(
    "there are no drivers. Remove it: an executor's `process`, `index` and `search` methods "
    "and its `level` decide what is called"
)
_CONTAINER = Refused("executors do not run in containers. Write `uses: file.py:Class`")
_LOGGING = dict.fromkeys(("show_exc_info", "quiet", "quiet_error", "logserver", "log_config"))
_TRANSPORT = dict.fromkeys(("compress", "compress_hwm", "timeout_ctrl", "on_error_strategy"))

# Where a key stands -> the key -> flowrt's name for it, IGNORED or Refused.
KEYS: dict[str, dict[str, str | Refused | None]] = {
    "flow": {"executors": "pods", "deployments": "pods", "metas": IGNORED},
    "with": {
        "port": "port_expose",
        "port_grpc": "port_expose",
        **dict.fromkeys(("rest_api", "restful", "protocol", "cors", "workspace", "name")),
        **_LOGGING,
        **_TRANSPORT,
    },
    "pod": {
        "parallel": "shards",
        "yaml_path": "uses",
        "uses_with": "with",
        "uses_reducing": "uses_after",
        "reducing_uses": "uses_after",
        "reducing_yaml_path": "uses_after",
        **dict.fromkeys(("separated_workspace", "workspace", "method", "port_expose")),
        **dict.fromkeys(("uses_metas", "volumes", "no_reduce")),
        **_LOGGING,
        **_TRANSPORT,
        "host": Refused("pods run on this machine. Remove it"),
        "image": _CONTAINER,
        "uses_internal": _CONTAINER,
        "uses_requests": _DRIVERS,
    },
    "executor": {
        "requests": _DRIVERS,
        "components": Refused(
            "executors do not nest. `!ChunkIndexer` holds both vectors and chunks; otherwise "
            "give each component a pod"
        ),
    },
    "metas": dict.fromkeys(("workspace", "batch_size", "on_gpu", "description")),
}

# Joins and tails always merge by key and keep the best, so these all mean the same.
JOINS = (
    *("_pass", "_forward", "_logforward", "_merge", "_merge_root", "_merge_all", "_merge_chunks"),
    *("_merge_matches", "_merge_matches_topk", "_merge_topk_chunks"),
)

# A pattern for the value of `uses`, and what to write instead.
REFUSED_USES = {
    r"(docker|jinahub|jinaai)(\+docker)?://.*|jinaai/hub.*|[\w.-]+/[\w.-]+(?<!\.py):.+": _CONTAINER,
    "_index|NumpyIndexer|CompoundIndexer|FaissIndexer|AnnoyIndexer": Refused("use `ChunkIndexer`"),
    "BinaryPbIndexer|BasePbIndexer|DocPbIndexer": Refused("use `DocumentIndexer`"),
    "SimpleAggregateRanker|MinRanker|MaxRanker": Refused("use `Ranker`, with `aggregate`"),
    "_eval_pr|_merge_eval": Refused("remove the pod, and score the index with `flowrt eval`"),
    "_concat|_clear": Refused("write an executor that does this in `process`"),
}


def translate_flow(value: dict[str, Any], root: Place) -> None:
    """Rewrite a flow file's values in place."""
    ignored = _translate("flow", value, root)
    if isinstance(value.get("gateway"), dict) and isinstance(value.get("with") or {}, dict):
        for name in value["gateway"]:
            root["gateway"][name].moved_to(root["with"][name])
        value["with"] = (value.get("with") or {}) | value.pop("gateway")
    ignored += _translate("with", value.get("with"), root["with"])
    pods = value.get("pods")
    if isinstance(pods, dict):
        pods.pop("gateway", None)
        steps: list[tuple[Any, Any]] = list(pods.items())
    else:
        steps = list(enumerate(pods)) if isinstance(pods, list) else []
    for step, pod in steps:
        if isinstance(pod, dict):
            if pod.get("method") == "inspect":
                root["pods"][step]["method"].report(
                    "there is no `inspect`. Use a branch and a join"
                )
            if isinstance(pod.get("polling"), dict):
                # By endpoint. A stateful pod already writes to one shard and searches all.
                ignored.append("polling")
                del pod["polling"]
            ignored += _translate("pod", pod, root["pods"][step])
    _note(ignored, root)


def translate_executor(value: object, place: Place) -> None:
    if isinstance(value, dict):
        ignored = _translate("executor", value, place)
        _note(ignored + _translate("metas", value.get("metas"), place["metas"]), place)


def refusal(uses: str) -> str | None:
    """Why an executor that flowrt does not know cannot work, if it is one of Jina's."""
    for pattern, refused in REFUSED_USES.items():
        if re.fullmatch(pattern, uses):
            return f"`{uses}` is Jina's: {refused.instead}"
    return None


def _translate(where: str, value: object, place: Place) -> list[str]:
    """Returns the keys that it ignored."""
    ignored = []
    if isinstance(value, dict):
        for name in [each for each in value if each in KEYS[where]]:
            meaning, moved = KEYS[where][name], value.pop(name)
            if meaning is IGNORED:
                ignored.append(name)
            elif isinstance(meaning, Refused):
                place[name].report(f"`{name}` is Jina's: {meaning.instead}")
            elif meaning in value and value[meaning] != moved:
                place[name].report(f"`{name}` and `{meaning}` mean the same; keep one")
            else:
                value[meaning] = moved
                place[name].moved_to(place[meaning])
    return ignored


def _note(ignored: list[str], place: Place) -> None:
    if ignored:
        names = ", ".join(f"`{name}`" for name in dict.fromkeys(ignored))
        log.warning("note: %s: these keys have no effect in flowrt: %s", place.source.name, names)
