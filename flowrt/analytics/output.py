"""A query's result as CSV, JSON Lines, Parquet or an Arrow stream, written batch by batch."""

import base64
import re
from collections.abc import Callable, Iterator
from decimal import Decimal
from itertools import chain
from typing import IO, Any

import orjson
import pyarrow as pa

# The start of a cell that a spreadsheet would run.
_FORMULA = re.compile(r"\A(?=[\t\r]|\s*[-=+@＝＋－＠])")
# Some spreadsheets also split at semicolons and tabs.
_NEEDS_QUOTES = re.compile(r'[",;\t\r\n]')


def rows_of(batch: pa.RecordBatch) -> Iterator[tuple[Any, ...]]:
    return zip(*map(_values, batch.columns))


def _values(array: pa.Array) -> Any:
    kind = array.type
    if pa.types.is_timestamp(kind) and kind.unit == "ns":
        # Python's own times end at microseconds.
        array = array.cast(pa.timestamp("us", kind.tz), safe=False)
    try:
        return array.to_pylist()
    except (ValueError, OverflowError):
        return array.cast(pa.string()).to_pylist()


def _for_json(value: object) -> object:
    if isinstance(value, Decimal):
        return orjson.Fragment(f"{value:f}")
    return base64.b64encode(value).decode() if isinstance(value, bytes) else str(value)


def as_json(value: object) -> bytes:
    return orjson.dumps(value, default=_for_json, option=orjson.OPT_NON_STR_KEYS)


def as_text(value: object) -> str:
    if value is None or isinstance(value, str | float):
        return "" if value is None else str(value)
    text = as_json(value)
    return str(orjson.loads(text)) if text.startswith(b'"') else text.decode()


def _csv_cell(value: object) -> str:
    text = as_text(value)
    if isinstance(value, int | float | Decimal):
        return text
    text = _FORMULA.sub(r"\g<0>'", text)
    return '"{}"'.format(text.replace('"', '""')) if _NEEDS_QUOTES.search(text) else text


def _write_csv(reader: pa.RecordBatchReader, file: IO[bytes]) -> None:
    for rows in chain([[reader.schema.names]], map(rows_of, reader)):
        lines = [",".join(map(_csv_cell, row)) or '""' for row in rows]
        file.write("\r\n".join([*lines, ""]).encode())


def json_objects(batch: pa.RecordBatch) -> list[bytes]:
    names = batch.schema.names
    return [as_json(dict(zip(names, row))) for row in rows_of(batch)]


def _write_json_lines(reader: pa.RecordBatchReader, file: IO[bytes]) -> None:
    for batch in reader:
        file.write(b"\n".join([*json_objects(batch), b""]))


def _write_parquet(reader: pa.RecordBatchReader, file: IO[bytes]) -> None:
    from pyarrow import parquet

    with parquet.ParquetWriter(file, reader.schema, compression="zstd") as writer:
        for batch in reader:
            writer.write_batch(batch)


def _write_arrow(reader: pa.RecordBatchReader, file: IO[bytes]) -> None:
    with pa.ipc.new_stream(file, reader.schema) as writer:
        for batch in reader:
            writer.write_batch(batch)


WRITERS: dict[str, Callable[[pa.RecordBatchReader, IO[bytes]], None]] = {
    "csv": _write_csv,
    "json": _write_json_lines,
    "parquet": _write_parquet,
    "arrow": _write_arrow,
}
