"""Which of a record's fields are its id, its text and its tags."""

import itertools
import string
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import orjson
import xxhash

from flowrt import codec
from flowrt.errors import UsageError
from flowrt.sources import cells, objects, opening
from flowrt.sources.formats import MAX_NESTING
from flowrt.sources.objects import BadRecord
from flowrt.sources.tables import fold
from flowrt.spec.schema import InputSpec

_ID_FIELDS, _TEXT_FIELDS = ("id", "_id"), ("title", "text")
_NESTING = frozenset({dict, list})


class Record(NamedTuple):
    """With an `error`, only `line` is set. `has_id` is false if the id was made from the fields."""

    line: int
    error: str = ""
    id: str = ""
    has_id: bool = True
    text: str = ""
    tags: Mapping[str, Any] = {}
    # For a sink, the tags that differ from their cells: by name, the value and what was written.
    cells: Mapping[str, list[Any]] = {}


class Layout:
    """Which fields are a record's id and text. A file with no such fields raises UsageError."""

    def __init__(self, spec: InputSpec, needs_text: bool, keeps_columns: bool = False) -> None:
        """With `keeps_columns`, a field that `id` or `text` does not give exactly stays a tag."""
        self.spec, self._needs_text, self._keeps_columns = spec, needs_text, keeps_columns
        self._template = [
            (literal, name or "")
            for literal, name, *_ in string.Formatter().parse(spec.template or "")
        ]
        self._named = [name for _, name in self._template if name] or spec.text_fields
        self._text_fields = _TEXT_FIELDS if self._named is None else self._named
        self._id_fields = [spec.id_field] if spec.id_field else _ID_FIELDS
        self.types = {fold(name): kind for name, kind in spec.types.items()}
        self.wanted = {fold(name) for name in (*self._id_fields, *self._text_fields)}
        self.untyped = {"text", fold(spec.id_field or "id")}
        self._roles = lru_cache(256)(self._find_roles)

    def _find_roles(self, names: tuple[str, ...]) -> tuple[str | None, dict[str, str], set[str]]:
        """The id's field, the text's fields by the names asked for, and those that are no tags."""
        known = {fold(name): name for name in reversed(names)}

        def find(asked: Iterable[str]) -> dict[str, str]:
            return {n: n if n in names else known[fold(n)] for n in asked if fold(n) in known}

        id_field = next(iter(find(self._id_fields).values()), None)
        return id_field, find(self._text_fields), {id_field or "text", *find(["text"]).values()}

    def converter(self, name: str, values: Sequence[str], mark: str | None) -> cells.Convert:
        return cells.converter(name, self.types.get(fold(name)), values, mark)

    def check(self, names: Collection[str], is_table: bool = False) -> None:
        known = set(map(fold, names))
        listed = ", ".join(f"`{name[:40]}`" for name in itertools.islice(names, 50))
        found = f"its {'columns' if is_table else 'fields'} are {listed}."
        no_header = " If it has no header, name its columns with --columns." * is_table
        asked = [self.spec.id_field, *(self._named or ()), *(self.spec.types if is_table else ())]
        for name in filter(None, asked):
            if fold(name) not in known:
                raise UsageError(f"it has no `{name}`; {found}{no_header}")
        if self._needs_text and self._named is None and known.isdisjoint(_TEXT_FIELDS):
            raise UsageError(
                f"it has no `title` or `text`; {found} Choose with --text-field.{no_header}"
            )

    def record(self, line: int, fields: Any, types: Mapping[str, cells.Convert]) -> Record:
        try:
            if isinstance(fields, BadRecord):
                raise fields
            if not isinstance(fields, dict):
                raise BadRecord("a record must be a JSON object")
            return self._record(line, fields, types)
        except BadRecord as error:
            return Record(line, str(error))
        except UnicodeEncodeError:
            return Record(line, objects.UNDECODABLE)

    def _record(
        self, line: int, fields: dict[str, Any], types: Mapping[str, cells.Convert]
    ) -> Record:
        check_nesting(fields.values())
        id_field, text_fields, not_tags = self._roles(tuple(fields))
        if self._needs_text and self._text_fields and not text_fields:
            wanted = " or ".join(f"`{name}`" for name in self._text_fields)
            raise BadRecord(f"it has no {wanted}, only {list(fields)[:50]}")
        if self._template:
            text = "".join(
                literal + _text(fields[text_fields[name]]) if name in text_fields else literal
                for literal, name in self._template
            )
        else:
            text = ""
            for name in text_fields.values():
                part = _text(fields[name])
                text = f"{text}\n{part}" if text and part else text or part
        tags = fields.copy()
        for name in not_tags:
            tags.pop(name, None)
        for name, convert in types.items():
            if (value := tags.get(name)) is None:
                continue
            if convert is str or not isinstance(value, str) or value.strip():
                tags[name] = convert(value)
            else:
                del tags[name]
        written = {}
        if self._keeps_columns:
            written = self._altered_cells(fields, tags)
            for name in sorted(not_tags & fields.keys() - {"id"}):
                if not text or (name, fields[name]) != ("text", text):
                    tags[name] = fields[name]
        given = _id(fields[id_field]) if id_field else ""
        return Record(line, "", given or _made_id(fields), bool(given), text, tags, written)

    def _altered_cells(self, fields: dict[str, Any], tags: dict[str, Any]) -> dict[str, list[Any]]:
        """A cell of a declared type is meant to change, unless it is empty."""
        not_tags = self._roles(tuple(fields))[2]
        return {
            name: [tags.get(name), cell]
            for name, cell in fields.items()
            if isinstance(cell, str) and name not in not_tags and tags.get(name) != cell
            if name not in tags or fold(name) not in self.types
        }


def _made_id(fields: dict[str, Any]) -> str:
    """It follows the values as written, so no option and no order of the columns changes it."""
    texts = zip(map(fold, fields), map(_text, fields.values()))
    written = [(name, text.replace(",", ".")) for name, text in texts if text]
    return xxhash.xxh3_64_hexdigest(codec.dumps(sorted(written)))


def check_nesting(values: Collection[Any]) -> None:
    levels = 0
    while not _NESTING.isdisjoint(map(type, values)):
        if (levels := levels + 1) >= MAX_NESTING:
            raise BadRecord(objects.TOO_DEEP)
        nested = (each for each in values if type(each) in _NESTING)
        values = [v for each in nested for v in (each.values() if type(each) is dict else each)]


def _text(value: Any) -> str:
    if isinstance(value, str):
        return opening.unix_lines(value).strip()
    if isinstance(value, list):
        return "\n".join(filter(None, map(_text, value)))
    if isinstance(value, dict):
        return _text(list(value.values()))
    if isinstance(value, bytes):
        return _text(value.decode(errors="backslashreplace"))
    return "" if value is None else str(value)


def _id(value: Any) -> str:
    if isinstance(value, str):
        return _text(value)
    if isinstance(value, dict) and len(value) == 1:
        # MongoDB exports {"$oid": "..."}.
        value = next(iter(value.values()))
    if isinstance(value, dict | list):
        return orjson.dumps(value, default=str).decode()
    if isinstance(value, bytes):
        return value.hex()
    return _text(int(value) if isinstance(value, float) and value.is_integer() else value)
