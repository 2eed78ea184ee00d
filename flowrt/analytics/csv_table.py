"""CSV files as one typed table. Cells are read as an input's are, so that they join with tags."""

import os
import re
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import islice
from typing import Any

import pyarrow as pa

from flowrt import codec, filters
from flowrt.analytics.fields import DAY_LENGTH, Field, Kind, type_of
from flowrt.errors import PermanentError, UsageError
from flowrt.sources import cells, objects
from flowrt.sources.objects import BadRecord
from flowrt.sources.records import Layout, Record, read_records
from flowrt.spec.schema import InputSpec

_ROWS = 4096
# Numbers that an input leaves as text.
_LONG_INTEGER, _INFINITY = re.compile(r"-?[1-9][0-9]{18}"), re.compile("(?i)[-+]?inf(inity)?")
_KINDS = {int: Kind.INTEGER, float: Kind.FLOAT, bool: Kind.BOOLEAN}

# By column: its distinct cells, what they mean, and which of them each row has.
_Page = dict[str, tuple[list[str], list[Any], list[int]]]


class _AsWritten(Layout):
    """No column is special, and a cell with two readings stays text."""

    def __init__(self, path: str) -> None:
        super().__init__(InputSpec.model_validate({"source": path}), needs_text=False)
        self.wanted, self.untyped = set(), set()
        self.names: list[str] = []
        self._converters: dict[str, cells.Convert] = {}

    def converter(self, name: str, values: Sequence[str], mark: str | None) -> cells.Convert:
        self.names.append(name)
        try:
            self._converters[name] = super().converter(name, values, mark)
        except UsageError:
            self._converters[name] = str
        return self._converters[name]

    def record(self, line: int, fields: Any, types: Mapping[str, cells.Convert]) -> Record:
        return (
            Record(line, str(fields))
            if isinstance(fields, BadRecord)
            else Record(line, tags=fields)
        )

    def meaning(self, name: str, cell: str) -> Any:
        if _LONG_INTEGER.fullmatch(cell) and abs(int(cell)) < 1 << 63:
            return int(cell)
        if _INFINITY.fullmatch(cell):
            return float(cell)
        try:
            return self._converters[name](cell) if cell else None
        except BadRecord:
            return cell


def csv_table(paths: Sequence[str], kind: str, alive: Callable[[], None]) -> pa.Table:
    """Every row has a say in the types. The table is mapped from a file that has no name."""
    kinds: dict[str, int] = {}
    with tempfile.TemporaryFile() as spool, tempfile.NamedTemporaryFile() as typed:
        sizes = []
        for page in (page for path in paths for page in _pages(path, kind, alive)):
            for name, (_, meanings, _) in page.items():
                kinds[name] = kinds.get(name, 0) | sum(set(map(_kind, meanings)))
            sizes.append(spool.write(codec.dumps(page)))
        # A delimiter at the end of each line makes an empty column that goes by its number.
        while len(kinds) > 1 and kinds.get(str(len(kinds))) == 0:
            del kinds[str(len(kinds))]
        fields = [Field(name, type_of(found) if found else "text") for name, found in kinds.items()]
        schema = pa.schema([field.arrow for field in fields])
        spool.seek(0)
        with pa.ipc.new_file(typed.name, schema) as writer:
            for size in sizes:
                alive()
                page = codec.loads(spool.read(size))
                writer.write_batch(pa.record_batch([_array(page, f) for f in fields], schema))
        with pa.memory_map(typed.name) as mapped:
            return pa.ipc.open_file(mapped).read_all()


def _pages(path: str, kind: str, alive: Callable[[], None]) -> Iterator[_Page]:
    """The last one has no rows."""
    layout = _AsWritten(path)
    with open(path, "rb") as file:
        records = read_records(file, kind, layout, alive)
        while True:
            rows = list(islice(records, _ROWS))
            if bad := next((row for row in rows if row.error), None):
                raise PermanentError(f"line {bad.line} of {os.path.basename(path)}: {bad.error}")
            if not layout.names:
                raise PermanentError("it has no header")
            yield {name: _column(rows, name, layout) for name in layout.names}
            if not rows:
                return


def _column(
    rows: list[Record], name: str, layout: _AsWritten
) -> tuple[list[str], list[Any], list[int]]:
    places: dict[str, int] = {}
    codes = [places.setdefault(row.tags[name].strip(), len(places)) for row in rows]
    for cell, place in places.items():
        if not cell.isascii() and any("\udc80" <= each <= "\udcff" for each in cell):
            raise PermanentError(f"line {rows[codes.index(place)].line}: {objects.UNDECODABLE}")
    return list(places), [layout.meaning(name, cell) for cell in places], codes


def _kind(value: object) -> int:
    if not isinstance(value, str):
        return 0 if value is None else _KINDS[type(value)]
    if len(value) < DAY_LENGTH or not filters.period(value):
        return Kind.TEXT
    return Kind.DAY if len(value) == DAY_LENGTH else Kind.MOMENT


def _array(page: _Page, field: Field) -> pa.Array:
    if field.name not in page:
        return pa.nulls(len(next(iter(page.values()))[2]), field.value_type)
    written, meanings, codes = page[field.name]
    if field.type == "text":
        values = pa.array([cell or None for cell in written], pa.string())
    elif field.type in ("date", "timestamp"):
        values = pa.array(
            [each and each[0] for each in map(filters.period, meanings)], "timestamp[us]"
        )
    elif field.type == "float":
        values = pa.array(
            [None if each is None else float(each) for each in meanings], pa.float64()
        )
    else:
        values = pa.array(meanings, field.value_type)
    return values.cast(field.value_type).take(pa.array(codes, pa.int32()))
