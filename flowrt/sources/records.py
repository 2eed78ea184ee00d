"""A record file as a stream of ids, texts and tags."""

import itertools
import re
import string
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import IO, Any, NamedTuple, TypeVar

import orjson
import xxhash

from flowrt import codec
from flowrt.errors import UsageError, suggest
from flowrt.sources import cells, objects, opening, tables
from flowrt.sources.formats import MAX_NESTING
from flowrt.sources.objects import BadRecord, Numbered
from flowrt.sources.tables import Row, fold
from flowrt.spec.schema import InputSpec

T = TypeVar("T")

# What a file's first records show decides its header, its fields and its columns' types.
_SAMPLE_ROWS, _SAMPLE_CHARACTERS = 1000, 4 << 20
_ID_FIELDS, _TEXT_FIELDS = ("id", "_id"), ("title", "text")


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
        self._template = [part[:2] for part in string.Formatter().parse(spec.template or "")]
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
        texts = {asked: _text(fields[name]) for asked, name in text_fields.items()}
        if self._template:
            text = "".join(literal + texts.get(name or "", "") for literal, name in self._template)
        else:
            text = "\n".join(filter(None, texts.values()))
        tags = {name: value for name, value in fields.items() if name not in not_tags}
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
    written = ((fold(name), _text(value).replace(",", ".")) for name, value in fields.items())
    return xxhash.xxh3_64_hexdigest(codec.dumps(sorted(each for each in written if each[1])))


def check_nesting(values: Iterable[Any]) -> None:
    for _ in range(MAX_NESTING):
        nested = [each for each in values if isinstance(each, dict | list)]
        if not nested:
            return
        values = itertools.chain(*(n.values() if isinstance(n, dict) else n for n in nested))
    raise BadRecord(objects.TOO_DEEP)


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
    if isinstance(value, dict) and len(value) == 1:
        # MongoDB exports {"$oid": "..."}.
        value = next(iter(value.values()))
    if isinstance(value, dict | list):
        return orjson.dumps(value, default=str).decode()
    if isinstance(value, bytes):
        return value.hex()
    return _text(int(value) if isinstance(value, float) and value.is_integer() else value)


def read_records(
    file: IO[bytes], type: str, layout: Layout, alive: opening.Alive
) -> Iterator[Record]:
    spec = layout.spec
    if type == "xlsx":
        return _workbook(tables.sheets(file, alive), layout)
    if type == "parquet":
        return from_objects(objects.parquet_objects(file, alive), layout)
    stream = opening.text_stream(file, spec.encoding, alive)
    is_list = type in ("jsonl", "ndjson") and re.match(r"\s*\[\s*\{", stream.read(200))
    stream.seek(0)
    if type == "json" or is_list:
        return from_objects(_unwrapped(objects.json_values(stream, alive), layout), layout)
    lines = opening.bounded_lines(stream, alive)
    if type in ("jsonl", "ndjson"):
        return from_objects(objects.json_lines(lines), layout)
    usual = "\t" if type == "tsv" else ","
    delimiter, rows = tables.csv_rows(lines, spec.delimiter, usual, len(spec.columns or ()))
    # Where cells are split by semicolons, a comma may well be the decimal mark.
    return _table(rows, layout, None if delimiter == ";" else ".")


def _sampled(items: Iterator[T]) -> list[T]:
    sample, size = [], 0
    for item in items:
        sample.append(item)
        size += len(repr(item))
        if len(sample) >= _SAMPLE_ROWS or size > _SAMPLE_CHARACTERS:
            break
    return sample


def _unwrapped(values: Numbered, layout: Layout) -> Numbered:
    """An API's reply, such as {"count": 2, "items": [...]}, stands for its one list of records."""
    first = list(itertools.islice(values, 1))
    if first and isinstance(whole := first[0][1], dict):
        lists = [v for v in whole.values() if v and isinstance(v, list) and isinstance(v[0], dict)]
        if len(lists) == 1 and _is_wrapper(whole, lists[0][0], layout):
            second = next(values, None)
            first = [*first, second] if second else list(enumerate(lists[0], 1))
    return itertools.chain(first, values)


def _is_wrapper(whole: dict[str, Any], item: dict[str, Any], layout: Layout) -> bool:
    """An export may have a title or an id of its own, but its items are more like records."""
    outer, inner = (layout.wanted.intersection(map(fold, each)) for each in (whole, item))
    if inner and outer == {"title"}:
        return True
    return not outer or ("text" not in outer and len(inner) > len(outer))


def from_objects(values: Numbered, layout: Layout, check: bool = True) -> Iterator[Record]:
    """Values keep the types that they came with, unless the input declares others."""
    sample: list[tuple[int, Any]] = []
    broken: list[Exception] = []
    rest = _until_broken(values, broken)
    if check or layout.types:
        sample = _sampled(rest)
    whole = [fields for _, fields in sample if isinstance(fields, dict)]
    names = dict.fromkeys(name for fields in whole for name in fields)
    if check and whole:
        layout.check(names)
    types = {}
    for name in [*layout.spec.types, *names]:
        if declared := layout.types.get(fold(name)):
            texts = _texts(fields.get(name) for fields in whole)
            mark = layout.spec.decimal or cells.decimal_mark(texts) or "."
            types[name] = cells.converter(name, declared, texts, mark)
    for line, fields in itertools.chain(sample, rest):
        yield layout.record(line, fields, types)
    if broken:
        raise broken[0]


def _until_broken(values: Iterator[T], errors: list[Exception]) -> Iterator[T]:
    """So that the records ahead of the damage in a file are read, however few they are."""
    try:
        yield from values
    except Exception as error:
        errors.append(error)


def _texts(values: Iterable[Any]) -> list[str]:
    return [text for value in values if isinstance(value, str) and (text := value.strip())]


def _workbook(sheets: Mapping[str, Iterator[Row]], layout: Layout) -> Iterator[Record]:
    if asked := layout.spec.sheet:
        names = [name for name in sheets if fold(name) == fold(asked)]
        if not names:
            raise UsageError(f"it has no sheet `{asked}`. {suggest(asked, sheets)}")
        return _table(sheets[names[0]], layout, ".")
    fitting, misfits = {}, []
    for name, rows in sheets.items():
        try:
            records = _table(rows, layout, ".")
            if first := next(records, None):
                fitting[name] = itertools.chain([first], records)
        except UsageError as error:
            misfits.append(UsageError(f"sheet `{name}`: {error}"))
    if len(fitting) > 1:
        raise UsageError(f"the sheets {list(fitting)} all hold records. Choose with --sheet.")
    if misfits and not fitting:
        raise misfits[0]
    return next(iter(fitting.values()), iter(()))


def _table(rows: Iterator[Row], layout: Layout, usual_mark: str | None) -> Iterator[Record]:
    broken: list[Exception] = []
    rest = _until_broken(rows, broken)
    sample = _sampled(rest)
    if whole := [(line, row) for line, row in sample if isinstance(row, list)]:
        names, header_line = _header(whole, layout)
        layout.check(names, is_table=True)
        body = [row for line, row in whole if line > header_line]
        types = _column_types(names, body, layout, usual_mark)
    else:
        names, header_line, types = [], 0, {}
    fields = _fields_by(names, has_header=bool(header_line))
    for line, row in itertools.chain(sample, rest):
        if isinstance(row, BadRecord):
            yield Record(line, str(row))
        elif line > header_line and (named := fields(row)) is not None:
            yield layout.record(line, named, types)
    if broken:
        raise broken[0]


def _header(rows: Sequence[tuple[int, list[Any]]], layout: Layout) -> tuple[list[str], int]:
    """The columns' names, and the line that gives them: 0 if the table has no header."""
    if columns := layout.spec.columns:
        return tables.column_names(columns), 0
    line, header = rows[tables.header_index([row for _, row in rows], layout.wanted)]
    numbers = layout.spec.text_fields or ()
    if numbers and all(n.isdigit() for n in numbers) and not {*numbers} <= {*map(fold, header)}:
        width = Counter(len(row) for _, row in rows).most_common(1)[0][0]
        return tables.column_names([""] * width), 0
    return tables.column_names(header), line


def _column_types(
    names: list[str], rows: list[list[Any]], layout: Layout, usual_mark: str | None
) -> dict[str, cells.Convert]:
    columns = {
        name: _texts(row[index] for row in rows if index < len(row))
        for index, name in enumerate(names)
        if fold(name) not in layout.untyped
    }
    numeric = {name: values for name, values in columns.items() if cells.is_numeric(values)}
    shared = cells.decimal_mark(itertools.chain(*numeric.values())) or usual_mark
    return {
        name: layout.converter(
            name,
            values,
            layout.spec.decimal or cells.decimal_mark(numeric.get(name, ())) or shared,
        )
        for name, values in columns.items()
    }


def _fields_by(names: list[str], has_header: bool) -> Callable[[list[Any]], Any]:
    width = len(names)
    # Rows need not repeat the delimiters that trail a header.
    least = max((n for n, name in enumerate(names, 1) if name != str(n)), default=width)

    def fields(row: list[Any]) -> dict[str, Any] | BadRecord | None:
        if len(row) > width and tables.filled(row[width:]):
            return BadRecord(
                f"it has {len(row)} cells for {width} columns. Put a cell that holds the "
                "delimiter in quotation marks."
            )
        if len(row) < least and isinstance(row, tables.Unended):
            return BadRecord(
                f"the file seems cut off: its last row has {len(row)} of {least} cells and no "
                "line end. If the row is whole, end it with a line break."
            )
        if has_header and width > 1 and row == names:
            # Files that were joined end to end repeat their header.
            return None
        return dict(itertools.zip_longest(names, row[:width], fillvalue=""))

    return fields
