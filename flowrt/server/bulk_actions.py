"""The grammar of a `_bulk` body: action lines, each but `delete` followed by a line of JSON."""

import json
import secrets
from itertools import chain, count, repeat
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
_TAKES_A_LINE = {"index": True, "create": True, "update": True, "delete": False}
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


class Actions(NamedTuple):
    """A body as columns. A content is what followed the action line, and empty for a delete."""

    verbs: list[str]
    collections: list[str]
    ids: list[str]
    contents: list[dict[str, Any]]
    # By row, for the actions that fail untried.
    problems: dict[int, Problem]


def refused_by_name(given: dict[str, Any]) -> str | None:
    for name, why in _REFUSED.items():
        if (value := given.get(name)) is not False and value not in (None, "false", "_none"):
            return f"`{name}` is not supported: {why}"
    return None


def parse(body: bytes, default_collection: str) -> Actions:
    """A mistake that leaves the rest in doubt refuses the whole body, so none of it is applied."""
    if not body.endswith(b"\n"):
        raise Refusal(400, "the body must hold lines of JSON and end with a newline", "body")
    lines = body.split(b"\n", 4 * MAX_ACTIONS)
    if lines.pop():
        raise _too_many()
    numbers, verbs, metas, sources = _paired(lines)
    if not verbs:
        raise Refusal(400, "the body holds no action", "body")
    if len(verbs) > MAX_ACTIONS:
        raise _too_many()
    collections = list(map(dict.get, metas, repeat("_index"), repeat(default_collection)))
    for row in _other_than_names(collections, MAX_NAME):
        raise _bad(numbers[row], f"`_index` must be a name of at most {MAX_NAME} characters")
    ids: list[Any] = list(map(dict.get, metas, repeat("_id")))
    # Ids that are made here count up, which keeps their places in the ledger together.
    prefix = secrets.token_urlsafe(11)
    for row in _other_than_names(ids, MAX_ID_BYTES // 4):
        if ids[row] is None and verbs[row] in ("index", "create"):
            ids[row] = f"{prefix}{row:05x}"
        else:
            ids[row] = _id(ids[row], verbs[row], lines[numbers[row] - 1], numbers[row])
    contents, problems = _contents(sources), {}
    for row in _to_check(verbs, sources, contents):
        if problem := _problem(verbs[row], contents[row], numbers[row] + 1):
            problems[row] = problem
    if not _PLAIN.issuperset(chain.from_iterable(metas)):
        for row, meta in enumerate(metas):
            if problem := _unsupported(meta, (*_PLAIN, *_IGNORED), numbers[row]):
                problems[row] = problem
    return Actions(verbs, collections, ids, contents, problems)


def _paired(lines: list[bytes]) -> tuple[list[int], list[str], list[dict[str, Any]], list[bytes]]:
    """Of each action: its line's number, its verb, its metadata, and the line that it takes."""
    numbers, verbs, metas, sources = [], [], [], []
    numbered = enumerate(lines, 1)
    for number, line in numbered:
        try:
            [(verb, meta)] = orjson.loads(line).items()
            if type(meta) is not dict:
                raise ValueError
            sources.append(next(numbered)[1] if _TAKES_A_LINE[verb] else b"{}")
        except (ValueError, AttributeError):
            if not line.strip():
                continue
            raise _bad(number, 'expected an action, such as {"index": {"_id": "1"}}') from None
        except KeyError:
            hint = suggest(verb[:80], _TAKES_A_LINE)
            raise _bad(number, f"`{verb[:80]}` is no action. {hint}") from None
        except StopIteration:
            raise _bad(number, f"`{verb}` needs a document on the next line") from None
        numbers.append(number)
        verbs.append(verb)
        metas.append(meta)
    return numbers, verbs, metas, sources


def _other_than_names(values: list[Any], most: int) -> list[int]:
    """The rows that hold no string of 1 to `most` characters."""
    if set(map(type, values)) == {str} and all(values) and max(map(len, values)) <= most:
        return []
    return [
        n for n, each in enumerate(values) if type(each) is not str or not 0 < len(each) <= most
    ]


def _id(given: object, verb: str, line: bytes, number: int) -> str:
    if type(given) is float:
        # As it was written: 1.10 is not 1.1, and a float holds only part of a long integer.
        given = json.loads(line, parse_float=str, parse_int=str)[verb]["_id"]
    if type(given) in (str, int) and 0 < len(str(given).encode()) <= MAX_ID_BYTES:
        return str(given)
    raise _bad(number, f"`{verb}` needs an `_id` of 1 to {MAX_ID_BYTES} bytes")


def _contents(sources: list[bytes]) -> list[Any]:
    """Each line's value, or why it has none."""
    contents: list[Any] = []
    values = map(orjson.loads, sources)
    while len(contents) < len(sources):
        # After an error, the values before it are in the list, and the map goes on past it.
        try:
            contents += values
        except orjson.JSONDecodeError as error:
            contents.append(BadRecord(str(error)))
    return contents


def _to_check(verbs: list[str], sources: list[bytes], contents: list[Any]) -> list[int]:
    """All rows but those of an object on a line too short to nest deeply."""
    most = 2 * MAX_NESTING
    return [
        row
        for row, verb, source, content in zip(count(), verbs, sources, contents)
        if type(content) is not dict or verb == "update" or len(source) > most
    ]


def _problem(verb: str, content: Any, number: int) -> Problem | None:
    try:
        if type(content) is not dict:
            is_error = isinstance(content, BadRecord)
            raise BadRecord(str(content) if is_error else "a document must be a JSON object")
        check_nesting(content.values())
    except BadRecord as error:
        if verb == "update":
            raise _bad(number, str(error)) from None
        return Problem(400, "mapper_parsing_exception", f"line {number}: {error}")
    return _update(content, number) if verb == "update" else None


def _update(content: dict[str, Any], number: int) -> Problem | None:
    if problem := _unsupported(content, _UPDATE_KEYS, number):
        return problem
    if type(content.get("doc")) is not dict or type(content.get("upsert", {})) is not dict:
        raise _bad(number, "an update needs a `doc`; it and `upsert` must be JSON objects")
    for name in ("doc_as_upsert", "detect_noop"):
        if type(content.get(name, True)) is not bool:
            raise _bad(number, f"`{name}` must be true or false")
    return None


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
