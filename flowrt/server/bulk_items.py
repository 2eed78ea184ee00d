"""The results of `_bulk` actions as OpenSearch's items."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import orjson

from flowrt.runtime.writes import UPDATED, Result
from flowrt.server import bulk_writes, scopes
from flowrt.server.bulk_actions import ILLEGAL, Actions, Problem

_REFUSALS = {
    bulk_writes.EXISTS: (409, "version_conflict_engine_exception"),
    bulk_writes.MISSING: (404, "document_missing_exception"),
    bulk_writes.NOT_KEPT: (400, ILLEGAL),
    scopes.OUTSIDE: (403, "security_exception"),
    scopes.TAKEN: (403, "security_exception"),
    scopes.OVERLOADED: (429, "rejected_execution_exception"),
}
_SHARDS = {"total": 1, "successful": 1, "failed": 0}
_DONE = {
    "indexed": (200, "updated"),
    "unchanged": (200, "updated"),
    "dropped": (200, "noop"),
    "deleted": (200, "deleted"),
    "absent": (404, "not_found"),
}


def reply(actions: Actions, results: Sequence[Result]) -> dict[str, Any]:
    """`results` are those of the actions that had no problem."""
    verbs, collections, ids, contents, problems = actions
    ends: list[Result | Problem] = list(results)
    if problems:
        rest = iter(results)
        ends = [problems.get(row) or next(rest) for row in range(len(ids))]
    if "update" in verbs:
        for row, (verb, end) in enumerate(zip(verbs, ends)):
            if verb == "update" and end.status == "unchanged":
                ends[row] = end if contents[row].get("detect_noop", True) else UPDATED
    errors = False

    # Most items differ only in their id, so the rest is encoded once.
    @cache
    def opening(verb: str, collection: str, end: Result | Problem) -> bytes:
        nonlocal errors
        item = {"_index": collection, **_outcome(verb, end), "_id": None}
        errors = errors or "error" in item
        return orjson.dumps({verb: item}).removesuffix(b"null}}")

    # Three parts an item: its opening, its id, and its end.
    parts = [b"}},"] * (3 * len(ids))
    parts[0::3] = map(opening, verbs, collections, ends)
    # Indenting puts each id on a line of its own. A call for each id would take 4 KiB each time.
    parts[1::3] = orjson.dumps(ids, option=orjson.OPT_INDENT_2)[4:-2].split(b",\n  ")
    parts[0], parts[-1] = b"[" + parts[0], b"}}]"
    return {"errors": errors, "items": orjson.Fragment(b"".join(parts))}


def _outcome(verb: str, end: Result | Problem) -> dict[str, Any]:
    if isinstance(end, Result) and end.status in _DONE:
        status, word = _DONE[end.status]
        if end.status == "indexed" and not end.existed:
            status, word = 201, "created"
        elif verb == "update" and end.status == "unchanged":
            word = "noop"
        return {"result": word, "_shards": _SHARDS, "status": status}
    status, type, reason = end if isinstance(end, Problem) else _problem(end)
    return {"status": status, "error": {"type": type, "reason": reason}}


def _problem(end: Result) -> Problem:
    if refusal := _REFUSALS.get(end):
        return Problem(*refusal, end.error)
    return Problem(400, "flow_exception", f"{end.pod}: {end.error}")
