"""The grammar of a `_bulk` body: action lines, each but `delete` followed by a line of JSON."""

import secrets
from collections.abc import Iterator
from typing import Any, NamedTuple

import orjson

from flowrt.errors import suggest
from flowrt.query import MAX_NAME
from flowrt.server.wire import Refusal
from flowrt.sources.formats import MAX_NESTING
from flowrt.sources.objects import BadRecord
from flowrt.sources.records import check_nesting

MAX_ACTIONS = 200_000
MAX_ID_BYTES = 512

ILLEGAL = "illegal_argument_exception"
_VERBS = ("index", "create", "update", "delete")
_PLAIN = frozenset(("_index", "_id"))
# A key has one shard and one write at a time, so these have nothing to decide.
_IGNORED = ("routing", "retry_on_conflict")
_NO_VERSIONS = "flowrt shows no version numbers; actions on one id apply in order"
_REFUSED = {
    **dict.fromkeys(("version", "version_type", "if_seq_no", "if_primary_term"), _NO_VERSIONS),
    **dict.fromkeys(("script", "scripted_upsert"), "flowrt runs no scripts; send a `doc`"),
    "pipeline": "every document goes through the flow that is served",
    "require_alias": "flowrt has no aliases",
    "_source": "a reply holds no documents",
}
_UPDATE_KEYS = ("doc", "upsert", "doc_as_upsert", "detect_noop")


class Problem(NamedTuple):
    """Why one action fails, in OpenSearch's terms."""

    status: int
    type: str
    reason: str


# The verb, the collection, the id, and what followed the action line.
Action = tuple[str, str, str, dict[str, Any] | Problem | None]


def refused_by_name(given: dict[str, Any]) -> str | None:
    for name, why in _REFUSED.items():
        if (value := given.get(name)) is not False and value not in (None, "false", "_none"):
            return f"`{name}` is not supported: {why}"
    return None


def parse(body: bytes, default_collection: str) -> list[Action]:
    """A mistake that leaves the rest in doubt refuses the whole body, so none of it is applied."""
    if not body.endswith(b"\n"):
        raise Refusal(400, "the body must hold lines of JSON and end with a newline", "body")
    if body.count(b"\n") > 4 * MAX_ACTIONS:
        raise _too_many()
    actions: list[Action] = []
    lines = enumerate(body[:-1].split(b"\n"), 1)
    for number, line in lines:
        try:
            [(verb, meta)] = orjson.loads(line).items()
            collection, id = meta.get("_index", default_collection), meta.get("_id")
        except (ValueError, AttributeError):
            if not line.strip():
                continue
            raise _bad(number, 'expected an action, such as {"index": {"_id": "1"}}') from None
        if verb not in _VERBS:
            raise _bad(number, f"`{verb[:80]}` is no action. {suggest(verb[:80], _VERBS)}")
        if type(collection) is not str or not 0 < len(collection) <= MAX_NAME:
            raise _bad(number, f"`_index` must be a name of at most {MAX_NAME} characters")
        if type(id) is not str or not 0 < len(id) <= MAX_ID_BYTES // 4:
            id = _id(id, verb, number)
        content = None if verb == "delete" else _content(verb, lines, number)
        if not meta.keys() <= _PLAIN:
            content = _unsupported(meta, (*_PLAIN, *_IGNORED), number) or content
        actions.append((verb, collection, id, content))
    if not actions:
        raise Refusal(400, "the body holds no action", "body")
    if len(actions) > MAX_ACTIONS:
        raise _too_many()
    return actions


def _id(given: object, verb: str, number: int) -> str:
    if given is None and verb in ("index", "create"):
        return secrets.token_urlsafe(15)
    if type(given) in (str, int, float) and 0 < len(str(given).encode()) <= MAX_ID_BYTES:
        return str(given)
    raise _bad(number, f"`{verb}` needs an `_id` of 1 to {MAX_ID_BYTES} bytes")


def _content(
    verb: str, lines: Iterator[tuple[int, bytes]], number: int
) -> dict[str, Any] | Problem:
    if not (following := next(lines, None)):
        raise _bad(number, f"`{verb}` needs a document on the next line")
    number, line = following
    try:
        content = orjson.loads(line)
        if type(content) is not dict:
            raise BadRecord("a document must be a JSON object")
        if len(line) > 2 * MAX_NESTING:
            check_nesting(content.values())
    except (orjson.JSONDecodeError, BadRecord) as error:
        if verb == "update":
            raise _bad(number, str(error)) from None
        return Problem(400, "mapper_parsing_exception", f"line {number}: {error}")
    return _update(content, number) if verb == "update" else content


def _update(content: dict[str, Any], number: int) -> dict[str, Any] | Problem:
    if problem := _unsupported(content, _UPDATE_KEYS, number):
        return problem
    if type(content.get("doc")) is not dict or type(content.get("upsert", {})) is not dict:
        raise _bad(number, "an update needs a `doc`; it and `upsert` must be JSON objects")
    for name in ("doc_as_upsert", "detect_noop"):
        if type(content.get(name, True)) is not bool:
            raise _bad(number, f"`{name}` must be true or false")
    return content


def _unsupported(given: dict[str, Any], known: tuple[str, ...], number: int) -> Problem | None:
    for name in given:
        if name not in known and name not in _REFUSED:
            raise _bad(number, f"unknown key `{name[:80]}`. {suggest(name[:80], known)}")
    reason = refused_by_name(given)
    return Problem(400, ILLEGAL, reason) if reason else None


def _bad(number: int, problem: str) -> Refusal:
    return Refusal(400, f"line {number}: {problem}", "body")


def _too_many() -> Refusal:
    return Refusal(413, f"a request may hold at most {MAX_ACTIONS:,} actions", "body")
