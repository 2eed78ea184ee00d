"""Formats whose records name their own fields: JSON Lines, JSON and Parquet.

Each yields a line or row number with a value, or with a BadRecord in its place.
"""

import datetime
import itertools
import json
import re
from collections.abc import Iterable, Iterator
from typing import IO, Any

import orjson

from flowrt.errors import PermanentError
from flowrt.sources.formats import MAX_NESTING, MAX_RECORD_CHARACTERS
from flowrt.sources.opening import Alive
from flowrt.spec.decoding import NAME_THE_ENCODING

Numbered = Iterator[tuple[int, Any]]

_BLOCK = 1 << 20
_BETWEEN_VALUES = re.compile(r"[\s,\ufeff]*")
# orjson would round an integer this long to a float.
_LONG_NUMBER, _AS_ZEROS = b"0" * 19, bytes.maketrans(b"123456789", b"0" * 9)


class BadRecord(ValueError):
    """One record cannot be read. The rest of its file can."""


TOO_LONG = f"a record may hold at most {MAX_RECORD_CHARACTERS >> 20} MiB"
TOO_DEEP = f"values may nest at most {MAX_NESTING} deep"
UNDECODABLE = f"it has bytes that do not fit the encoding of the rest. {NAME_THE_ENCODING}"


def _integer(digits: str) -> int | str:
    return int(digits) if len(digits) < 21 and -(1 << 63) <= int(digits) < 1 << 64 else digits


# Python and pandas write NaN for a missing value.
_LENIENT = json.JSONDecoder(parse_int=_integer, parse_constant=lambda name: None)


def json_lines(lines: Iterable[str | None], first: int = 1) -> Numbered:
    for number, line in enumerate(lines, first):
        if line is None:
            yield number, BadRecord(TOO_LONG)
        elif line := line.lstrip("\ufeff").strip():
            yield number, _json_line(line)


def _json_line(line: str) -> Any:
    try:
        if _LONG_NUMBER not in (data := line.encode()).translate(_AS_ZEROS):
            return orjson.loads(data)
    except (orjson.JSONDecodeError, UnicodeEncodeError):
        pass
    try:
        return _LENIENT.decode(line)
    except json.JSONDecodeError as error:
        return BadRecord(f"invalid JSON at column {error.colno}: {error.msg}")
    except RecursionError:
        return BadRecord(TOO_DEEP)


def json_values(stream: IO[str], alive: Alive) -> Numbered:
    """The elements of one array, or values one after another, without holding them all."""
    buffer, at, line, in_array, is_first = "", 0, 1, False, True
    while True:
        start = _BETWEEN_VALUES.match(buffer, at).end()  # type: ignore[union-attr]
        line, at = line + buffer.count("\n", at, start), start
        head, problem = buffer[at : at + 1], None
        if (head == "[" and is_first) or (head == "]" and in_array):
            at, in_array, is_first = at + 1, head == "[", False
            continue
        try:
            value, end = _LENIENT.raw_decode(buffer, at)
        except json.JSONDecodeError as error:
            problem = error
        except RecursionError:
            raise PermanentError(f"line {line}: {TOO_DEEP}") from None
        if not problem:
            yield line, value
            line, at, is_first = line + buffer.count("\n", at, end), end, False
            continue
        # The value may only be cut off by the end of the buffer.
        alive()
        held = len(buffer) - at
        if held <= MAX_RECORD_CHARACTERS and (more := stream.read(max(_BLOCK, held))):
            buffer, at = buffer[at:] + more, 0
        elif head:
            line += buffer.count("\n", at, problem.pos)
            limit = f", or too long: {TOO_LONG}" if held > MAX_RECORD_CHARACTERS else ""
            raise PermanentError(f"line {line} is invalid JSON ({problem.msg}){limit}")
        elif in_array:
            raise PermanentError(f"it ends on line {line}, in the middle of its list")
        else:
            return


def parquet_objects(file: IO[bytes], alive: Alive) -> Numbered:
    import pyarrow.parquet as pq

    table = pq.ParquetFile(file, buffer_size=_BLOCK, pre_buffer=False)
    numbers = itertools.count(1)
    for batch in table.iter_batches(256, use_threads=False):
        alive()
        columns = [_python_values(column) for column in batch.columns]
        names = batch.schema.names
        for values, number in zip(zip(*columns), numbers):
            yield number, dict(zip(names, values))


def _python_values(column: Any) -> list[Any]:
    import pyarrow as pa

    kind = column.type
    if pa.types.is_timestamp(kind):
        # Python's times stop at microseconds.
        column = column.cast(pa.timestamp("us", kind.tz and "UTC"), safe=False)
    elif pa.types.is_duration(kind):
        return [value and value / datetime.timedelta(seconds=1) for value in column.to_pylist()]
    elif isinstance(kind, pa.UuidType):
        return [value and str(value) for value in column.to_pylist()]
    values: list[Any] = column.to_pylist(maps_as_pydicts="lossy")
    if pa.types.is_floating(kind):
        return [value if value == value else None for value in values]
    return values
