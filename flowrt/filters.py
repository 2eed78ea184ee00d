"""Filters on tags: their grammar, and what they mean for one document. See docs/search.md."""

import datetime as dt
import operator
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal, NamedTuple, TypeVar

from flowrt.errors import UsageError, suggest

MAX_NESTING = 32
MAX_CONDITIONS = 1024
MAX_VALUES = 65_536
MAX_CHARACTERS = 1 << 22

Scalar = bool | int | float | str
Item = TypeVar("Item")

_ORDERINGS: dict[str, Callable[[Any, Any], bool]] = {
    "$gt": operator.gt,
    "$gte": operator.ge,
    "$lt": operator.lt,
    "$lte": operator.le,
}
_ON_TAGS = ("$eq", "$ne", *_ORDERINGS, "$in", "$nin", "$exists", "$not")
_ON_FILTERS = ("$and", "$or", "$not")

_DATE = re.compile(r"\d{4}-\d\d(-\d\d([T ]\d\d.{0,30})?)?", re.ASCII)
_EPOCH = dt.datetime(1970, 1, 1, tzinfo=dt.UTC)
_MICROSECOND = dt.timedelta(microseconds=1)
_DAY = 86_400_000_000


class Condition(NamedTuple):
    """True if any value at `path` passes. `operator` is `$in`, `$exists` or an ordering."""

    path: str
    operator: str
    operands: tuple[Scalar, ...] = ()


class Group(NamedTuple):
    needs: Literal["all", "any", "none"]
    parts: tuple["Group | Condition", ...]


Node = Group | Condition


def check_filter(filter: object, name: str = "filter") -> None:
    """Raises UsageError, which says where the filter is wrong."""
    parse(filter, name)


def matches(filter: Mapping[str, Any] | None, tags: Mapping[str, Any]) -> bool:
    return filter is None or passes(parse(filter), tags)


def passes(node: Node, tags: Mapping[str, Any]) -> bool:
    return _passes(node, flatten(tags))


def passes_wholly(node: Node, tags: Mapping[str, Any]) -> bool:
    """Whether it also passes with each single value of a list in place of that list."""
    values = flatten(tags)
    if not _passes(node, values):
        return False
    # Of the other tags, `$exists` needs only one below each path.
    paths = set(tags_in(node))
    below = {path: name for path in paths for name in values if name.startswith(f"{path}.")}
    named = {name: values[name] for name in values.keys() & {*paths, *below.values()}}
    lists = [path for path in paths if len(named.get(path, ())) > 1]
    named |= {path: list({(type(v), v): v for v in named[path]}.values()) for path in lists}
    return all(_passes(node, named | {path: [each]}) for path in lists for each in named[path])


def tags_in(node: Node) -> list[str]:
    """The path of each condition, in order."""
    if isinstance(node, Condition):
        return [node.path]
    return [path for part in node.parts for path in tags_in(part)]


def parse(filter: object, name: str = "filter") -> Node:
    return _Parser(name).filter(filter, "", 1)


def flatten(tags: Mapping[Any, Any]) -> dict[str, list[Scalar]]:
    """The values at each dotted path. Lists are opened up; null, NaN and bytes are no values."""
    found: dict[str, list[Scalar]] = {}
    pending = [(str(name), value) for name, value in tags.items()]
    for path, value in pending:
        if isinstance(value, (str, int, float)):
            if value == value:
                found.setdefault(path, []).append(value)
        elif isinstance(value, Mapping):
            pending += [(f"{path}.{name}", each) for name, each in value.items()]
        elif isinstance(value, list | tuple):
            pending += [(path, each) for each in value]
        elif isinstance(value, dt.date):
            pending.append((path, value.isoformat()))
        elif hasattr(value, "tolist"):
            pending.append((path, value.tolist()))
    return found


def period(value: object) -> tuple[int, int] | None:
    """The first and last microsecond of an ISO 8601 month, day or time. No offset means UTC."""
    if not isinstance(value, str) or not (found := _DATE.fullmatch(value)):
        return None
    try:
        moment = dt.datetime.fromisoformat(value if found[1] else f"{value}-01")
        days = 1 if found[1] else 31 - (moment + dt.timedelta(31)).day + 1
    except (ValueError, OverflowError):
        return None
    start = (moment.replace(tzinfo=moment.tzinfo or dt.UTC) - _EPOCH) // _MICROSECOND
    return start, start if found[2] else start + days * _DAY - 1


def sort_key(value: Scalar) -> tuple[int, Scalar]:
    """One order for all values: numbers, then dates, other text, and booleans."""
    if isinstance(value, str):
        return (1, span[0]) if (span := period(value)) else (2, value)
    return (3 if isinstance(value, bool) else 0), value


def sort_value(tags: Mapping[str, Any], sort: str) -> Scalar | None:
    """The value that places a document: of several, the one that comes first."""
    values = flatten(tags).get(sort.removeprefix("-"), [])
    return (max if sort.startswith("-") else min)(values, key=sort_key, default=None)


def in_order(pairs: Iterable[tuple[Scalar | None, Item]], sort: str) -> list[Item]:
    """Items by their values. Equal ones keep their order, and those with none come last."""
    valued, rest = [], []
    for value, item in pairs:
        if value is None:
            rest.append(item)
        else:
            valued.append((sort_key(value), item))
    valued.sort(key=operator.itemgetter(0), reverse=sort.startswith("-"))
    return [item for _, item in valued] + rest


def _passes(node: Node, values: dict[str, list[Scalar]]) -> bool:
    if isinstance(node, Group):
        results = (_passes(part, values) for part in node.parts)
        return all(results) if node.needs == "all" else any(results) == (node.needs == "any")
    if node.operator == "$exists":
        return any(path == node.path or path.startswith(f"{node.path}.") for path in values)
    return any(
        _compare(value, node.operator, operand)
        for value in values.get(node.path, ())
        for operand in node.operands
    )


def _compare(value: Any, name: str, operand: Any) -> bool:
    low = high = operand
    if span := period(operand):
        if not (own := period(value)):
            return False
        value, (low, high) = own[0], span
    elif any(isinstance(value, kind) != isinstance(operand, kind) for kind in (str, bool)):
        return False
    if name == "$in":
        return bool(low <= value <= high)
    return _ORDERINGS[name](value, high if name in ("$gt", "$lte") else low)


def _negated(node: Node) -> Node:
    return Group("none", (node,))


class _Parser:
    def __init__(self, name: str) -> None:
        self.name = name
        self.used = {"conditions": 0, "values": 0, "characters": 0}

    def wrong(self, problem: str) -> UsageError:
        printable = problem[:300].encode(errors="backslashreplace").decode()
        return UsageError(f"`{self.name}`: {printable}")

    def spend(self, what: str, amount: int, limit: int) -> None:
        self.used[what] += amount
        if self.used[what] > limit:
            raise self.wrong(f"it has more than {limit} {what}")

    def filter(self, filter: object, path: str, depth: int) -> Node:
        """An object of tags and operators. Inside a tag's object, `path` names that tag."""
        if depth > MAX_NESTING:
            raise self.wrong(f"it is nested more than {MAX_NESTING} deep")
        if not isinstance(filter, Mapping):
            raise self.wrong(f'expected an object such as {{"year": 2020}}, not {_kind(filter)}')
        if path and not filter:
            raise self.wrong(f"the condition on `{path}` is empty")
        self.spend("conditions", len(filter) or 1, MAX_CONDITIONS)
        parts = tuple(self.entry(key, value, path, depth) for key, value in filter.items())
        return parts[0] if len(parts) == 1 else Group("all", parts)

    def entry(self, key: object, value: object, path: str, depth: int) -> Node:
        if not isinstance(key, str) or not key:
            raise self.wrong("a tag's name must be text, and not empty")
        self.text(key)
        if key == "$not":
            return _negated(self.filter(value, path, depth + 1))
        if key in ("$and", "$or"):
            if not isinstance(value, list | tuple) or not value:
                raise self.wrong(f"`{key}` takes a list of one or more filters")
            parts = tuple(self.filter(each, path, depth + 1) for each in value)
            return Group("all" if key == "$and" else "any", parts)
        if key.startswith("$"):
            return self.comparison(key, value, path)
        is_amount = type(value) in (int, float) or isinstance(value, dt.date) or period(value)
        if path and is_amount and f"${key}" in ("$eq", "$ne", *_ORDERINGS):
            raise self.wrong(f"write `${key}` to compare, or `{path}.{key}` for a nested tag")
        path = f"{path}.{key}" if path else key
        if isinstance(value, Mapping):
            return self.filter(value, path, depth + 1)
        return self.one_of(path, [value])

    def comparison(self, name: str, value: object, path: str) -> Node:
        if name not in _ON_TAGS:
            hint = suggest(name[:50], _ON_TAGS if path else _ON_FILTERS)
            raise self.wrong(f"unknown operator `{name[:50]}`. {hint}")
        if not path:
            raise self.wrong(f'`{name}` belongs inside a tag, as in {{"year": {{"{name}": ...}}}}')
        if name in _ORDERINGS:
            if value is None or isinstance(value, bool):
                raise self.wrong(f"`{name}` on `{path}` takes a number, a date or text")
            return Condition(path, name, (self.scalar(value, path),))
        if name == "$exists":
            if not isinstance(value, bool):
                raise self.wrong(f"`$exists` on `{path}` takes true or false")
            return Condition(path, name) if value else _negated(Condition(path, name))
        values = value if name in ("$in", "$nin") else [value]
        if not isinstance(values, list | tuple | set):
            raise self.wrong(f"`{name}` on `{path}` takes a list, not {_kind(value)}")
        node = self.one_of(path, list(values))
        return _negated(node) if name in ("$ne", "$nin") else node

    def one_of(self, path: str, values: list[object]) -> Node:
        self.spend("values", len(values), MAX_VALUES)
        operands = tuple(self.scalar(value, path) for value in values if value is not None)
        node = Condition(path, "$in", operands)
        if len(operands) == len(values):
            return node
        return Group("any", (node, _negated(Condition(path, "$exists"))))

    def scalar(self, value: object, path: str) -> Scalar:
        if isinstance(value, dt.date):
            return value.isoformat()
        if isinstance(value, str):
            return self.text(value)
        if not isinstance(value, int | float):
            hint = " To accept any of several, use `$in`." * isinstance(value, list | tuple)
            raise self.wrong(f"`{path}` cannot be compared with {_kind(value)}.{hint}")
        if value != value or (isinstance(value, int) and not -(1 << 63) <= value < 1 << 64):
            raise self.wrong(f"the number for `{path}` is NaN, or an integer beyond 64 bits")
        return value

    def text(self, text: str) -> str:
        self.spend("characters", len(text), MAX_CHARACTERS)
        try:
            text.encode()
        except UnicodeEncodeError:
            raise self.wrong("it holds text that is not valid Unicode") from None
        return text


def _kind(value: object) -> str:
    names = {dict: "an object", list: "a list", str: "text", type(None): "null"}
    return names.get(type(value), f"a value of type {type(value).__name__}")
