"""A segment's columns as codes into Arrow dictionaries. Every reading of a tag starts here."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from flowrt.analytics.fields import COLLECTION, DAY_LENGTH, Census, Field, Kind
from flowrt.store.arrays import Strings, ranges, starts_of
from flowrt.store.columns import Column
from flowrt.store.segment import Segment
from flowrt.store.timeline import Mask, Numbers
from flowrt.store.view import Slice

_NO_DATE = np.iinfo(np.int64).max
_DAY = 86_400_000_000
_EXACT = 1 << 53

Documents = Numbers | slice


@dataclass
class Coded:
    """The last entry of `dictionary` is null.

    A plain column has one code per document. A list has a run of codes from each of `starts`.
    """

    dictionary: pa.Array
    codes: NDArray[Any]
    starts: Numbers | None = None

    @property
    def null(self) -> int:
        return len(self.dictionary) - 1

    @property
    def nbytes(self) -> int:
        starts = 0 if self.starts is None else self.starts.nbytes
        # With room for `frequencies`.
        return int(self.dictionary.nbytes + 8 * len(self.dictionary) + self.codes.nbytes + starts)

    @cached_property
    def frequencies(self) -> Numbers:
        """How many documents have each value, whether they are live or not."""
        return np.bincount(self.codes, minlength=len(self.dictionary))

    def codes_of(self, documents: Documents) -> Numbers:
        if isinstance(documents, slice):
            ends = documents.start, documents.stop
            codes = self.codes[slice(*(ends if self.starts is None else self.starts[[*ends]]))]
        elif self.starts is None:
            codes = self.codes.take(documents)
        else:
            firsts = self.starts[documents]
            codes = self.codes[ranges(firsts, self.starts[documents + 1] - firsts)]
        return codes.astype(np.int64, copy=False)

    def having(self, wanted: Mask) -> Mask:
        """The documents of a plain column whose value is wanted."""
        codes = np.flatnonzero(wanted)
        # In a sorted dictionary, a comparison wants one run of codes.
        if len(codes) and codes[-1] - codes[0] < len(codes):
            return (self.codes >= int(codes[0])) & (self.codes <= int(codes[-1]))
        return wanted.take(self.codes)

    def bytes_of(self, documents: Numbers) -> Numbers:
        """About how large each document's value is."""
        sizes = np.full(len(self.dictionary), 8)
        if pa.types.is_string(self.dictionary.type):
            sizes = pc.binary_length(self.dictionary).fill_null(0).to_numpy()
        each = sizes.take(self.codes)
        found: Numbers = each if self.starts is None else np.diff(starts_of(each)[self.starts])
        return found[documents]

    def values_of(self, documents: Numbers) -> pa.Array:
        values = self.dictionary.take(self.codes_of(documents))
        if self.starts is None:
            return values
        counts = self.starts[documents + 1] - self.starts[documents]
        offsets = starts_of(counts).astype(np.int32)
        return pa.ListArray.from_arrays(offsets, values, mask=pa.array(counts == 0))


def coded(segment: Segment, field: Field) -> Coded:
    """A tag, or a part of the key. A value that does not fit the type is hidden by the view."""
    null, count = pa.nulls(1, field.value_type), len(segment.versions)
    if field.tag is None:
        halves = pc.split_pattern(_text(segment.keys), "\0", max_splits=1)
        names = pc.list_element(halves, 0 if field == COLLECTION else 1)
        return Coded(pa.concat_arrays([names, null]), segment.key_ranks.astype(np.int64))
    column = segment.columns.get(field.tag)
    dictionary = pa.concat_arrays([*(_dictionary(column, field) if column else ()), null])
    codes = column.codes.astype(np.int64) if column else np.zeros(0, np.int64)
    owners = _owners(column) if column else codes
    if field.is_list:
        return Coded(dictionary, codes, starts_of(np.bincount(owners, minlength=count)))
    dense = np.full(count, len(dictionary) - 1)
    dense[owners] = codes
    return Coded(dictionary, dense)


def joined(segments: Sequence[Segment], field: Field) -> Coded:
    """The documents of several segments, under one dictionary that is sorted and distinct."""
    parts = [coded(segment, field) for segment in segments]
    values = pa.concat_arrays([each.dictionary for each in parts])
    places = pc.rank(values, tiebreaker="dense").to_numpy().astype(np.int64) - 1
    examples = np.empty(places[-1] + 1, np.int64)
    examples[places] = np.arange(len(places))
    places = places.astype(np.min_scalar_type(len(examples)))
    offsets = starts_of([len(each.dictionary) for each in parts])
    codes = np.concatenate([places[at:].take(each.codes) for at, each in zip(offsets, parts)])
    counts = [np.diff(each.starts) for each in parts if each.starts is not None]
    return Coded(
        values.take(examples), codes, starts_of(np.concatenate(counts)) if counts else None
    )


def census_of(part: Slice) -> Census:
    """Only the documents that count are looked at, so that no other one shapes a table."""
    census, columns = {}, part.segment.columns
    for slot in range(len(columns.paths)):
        path = columns.paths[slot].decode()
        column = columns.get(path)
        assert column
        counted = part.mask[_owners(column)]
        if len(owners := _owners(column)[counted]):
            kinds = int(np.bitwise_or.reduce(_kinds(column)[column.codes[counted]]))
            several = bool((owners[1:] == owners[:-1]).any())
            census[path] = kinds | Kind.SEVERAL.value * several, len(owners)
    return census


def marked(value: str | float) -> str:
    if isinstance(value, str):
        return f"s{value}"
    is_whole = isinstance(value, float) and value.is_integer()
    return ("b" if isinstance(value, bool) else "n") + json.dumps(int(value) if is_whole else value)


def unmarked(text: str) -> Any:
    return text[1:] if text[0] == "s" else json.loads(text[1:])


def _owners(column: Column) -> NDArray[Any]:
    return np.arange(len(column.codes)) if column.rows is None else column.rows


def _text(strings: Strings) -> pa.Array:
    text, starts = strings.buffers
    array = pa.LargeStringArray.from_buffers(len(strings), pa.py_buffer(starts), pa.py_buffer(text))
    return array.cast(pa.string())


def _kinds(column: Column) -> NDArray[np.uint8]:
    numbers = np.where(_integers(column)[1], Kind.INTEGER.value, Kind.FLOAT.value)
    # A float would round such an integer, which is most likely an id.
    numbers[(numbers == Kind.FLOAT) & (column.numbers >= 2**63) & (column.numbers <= 2**64)] = (
        Kind.TEXT
    )
    lengths = pc.binary_length(_text(column.strings)).to_numpy()
    is_date = (column.instants != _NO_DATE) & (lengths >= DAY_LENGTH)
    dates = np.where(lengths == DAY_LENGTH, Kind.DAY.value, Kind.MOMENT.value)
    strings = np.where(is_date, dates, Kind.TEXT.value)
    return np.concatenate([numbers, strings, [Kind.BOOLEAN.value] * 2]).astype(np.uint8)


def _integers(column: Column) -> tuple[Numbers, Mask]:
    """The numbers as integers, and which of them are such."""
    numbers = column.numbers
    fits = (numbers == np.floor(numbers)) & (abs(numbers) < _EXACT)
    integers = np.where(fits, numbers, 0).astype(np.int64)
    for code in np.flatnonzero((abs(numbers) >= _EXACT) & (abs(numbers) <= 2**63)).tolist():
        if (value := int(column.value(code))) < 1 << 63 and value >= -(1 << 63):
            integers[code], fits[code] = value, True
    return integers, fits


def _dictionary(column: Column, field: Field) -> list[pa.Array]:
    kind, count = field.value_type, len(column.numbers)
    numbers, strings, booleans = (pa.nulls(n, kind) for n in (count, len(column.strings), 2))
    if field.type == "integer":
        numbers = pa.array(_integers(column)[0])
    elif field.type == "float":
        # Adding zero turns -0.0 into 0.0, so that the two are one group in every engine.
        numbers = pa.array(column.numbers + 0.0)
    elif field.type == "boolean":
        booleans = pa.array([False, True])
    elif field.type == "date":
        strings = pa.array((column.instants // _DAY).astype(np.int32), kind)
    elif field.type == "timestamp":
        strings = pa.array(column.instants, kind)
    else:
        numbers = pa.array([json.dumps(column.value(code)) for code in range(count)], kind)
        strings, booleans = _text(column.strings), pa.array(["false", "true"])
    parts = [numbers, strings, booleans]
    if field.type == "marked":
        return [pc.binary_join_element_wise(mark, part, "") for mark, part in zip("nsb", parts)]
    return parts
