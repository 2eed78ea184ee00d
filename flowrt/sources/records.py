"""A record file as a stream of ids, texts and tags."""

import itertools
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import IO, Any, TypeVar

from flowrt.errors import UsageError, suggest
from flowrt.sources import cells, margins, objects, opening, tables
from flowrt.sources.formats import FORMATS, Format
from flowrt.sources.layout import Layout, Record, check_nesting
from flowrt.sources.objects import BadRecord, Numbered
from flowrt.sources.tables import Row, fold

__all__ = ["Layout", "Record", "check_nesting", "from_objects", "read_records"]

T = TypeVar("T")

# What a file's first records show decides its header, its fields and its columns' types.
_SAMPLE_ROWS, _SAMPLE_CHARACTERS = 1000, 4 << 20


def read_records(
    file: IO[bytes], type: str, layout: Layout, alive: opening.Alive
) -> Iterator[Record]:
    records: Iterator[Record] = Format.load(FORMATS[type].records)(file, layout, alive)
    return records


def xlsx(file: IO[bytes], layout: Layout, alive: opening.Alive) -> Iterator[Record]:
    return _workbook(tables.sheets(file, alive), layout)


def parquet(file: IO[bytes], layout: Layout, alive: opening.Alive) -> Iterator[Record]:
    return from_objects(objects.parquet_objects(file, alive), layout)


def json(file: IO[bytes], layout: Layout, alive: opening.Alive) -> Iterator[Record]:
    return _json_values(opening.text_stream(file, layout.spec.encoding, alive), layout, alive)


def json_lines(file: IO[bytes], layout: Layout, alive: opening.Alive) -> Iterator[Record]:
    stream = opening.text_stream(file, layout.spec.encoding, alive)
    is_list = re.match(r"\s*\[\s*\{", stream.read(200))
    stream.seek(0)
    if is_list:
        return _json_values(stream, layout, alive)
    return from_objects(objects.json_lines(opening.bounded_lines(stream, alive)), layout)


def _json_values(stream: IO[str], layout: Layout, alive: opening.Alive) -> Iterator[Record]:
    return from_objects(_unwrapped(objects.json_values(stream, alive), layout), layout)


def csv(
    file: IO[bytes], layout: Layout, alive: opening.Alive, usual: str = ","
) -> Iterator[Record]:
    spec = layout.spec
    lines = opening.bounded_lines(opening.text_stream(file, spec.encoding, alive), alive)
    delimiter, rows = tables.csv_rows(lines, spec.delimiter, usual, len(spec.columns or ()))
    # Where cells are split by semicolons, a comma may well be the decimal mark.
    return _table(rows, layout, None if delimiter == ";" else ".")


def tsv(file: IO[bytes], layout: Layout, alive: opening.Alive) -> Iterator[Record]:
    return csv(file, layout, alive, "\t")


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
            texts = cells.texts(fields.get(name) for fields in whole)
            mark = layout.spec.decimal or _only(cells.decimal_marks(texts)) or "."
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
    names, header_line, body = list[str](), 0, list[list[Any]]()
    if whole := [(line, row) for line, row in sample if isinstance(row, list)]:
        names, header_line = _header(whole, layout)
        layout.check(names, is_table=True)
        body = [row for line, row in whole if line > header_line]
        tag_columns = {n for n, name in enumerate(names) if fold(name) not in layout.wanted}
        if header_line and margins.starts_with_units(body, tag_columns):
            header_line, body = whole[-len(body)][0], body[1:]
    types = _column_types(names, body, layout, usual_mark)
    fields = _fields_by(names, has_header=bool(header_line))
    converters = {n: types[name] for n, name in enumerate(names) if name in types}
    for line, row in margins.without_totals(itertools.chain(sample, rest), body, converters):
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
        name: cells.column(rows, index)
        for index, name in enumerate(names)
        if fold(name) not in layout.untyped
    }
    marks = {
        name: cells.decimal_marks(values)
        for name, values in columns.items()
        if cells.is_numeric(values)
    }
    shared = _only(set().union(*marks.values())) or usual_mark
    return {
        name: layout.converter(
            name, values, layout.spec.decimal or _only(marks.get(name, ())) or shared
        )
        for name, values in columns.items()
    }


def _only(marks: Collection[str]) -> str | None:
    return next(iter(marks)) if len(marks) == 1 else None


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
        return dict(zip(names, row + [""] * (width - len(row))))

    return fields
