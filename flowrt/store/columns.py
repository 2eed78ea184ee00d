"""A segment's tags as dictionary-encoded columns, one for each dotted path.

A column's dictionary is its numbers in order, its strings in order, then False and True.
"""

import bisect
from array import array
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import count, islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from flowrt import filters
from flowrt.filters import Condition, Node, Scalar
from flowrt.store.arrays import Arrays, Strings, starts_of
from flowrt.store.timeline import Mask, Numbers

_NO_DATE = np.iinfo(np.int64).max
# Beyond this, a float64 cannot hold every integer.
_EXACT = 1 << 53
_CACHED_COLUMNS = 1024
_BLOCK = 1024

# Each part of a column is a run in one array that all columns share.
_PARTS = {
    "tag_rows": np.int32,
    "tag_codes": np.int32,
    "tag_numbers": np.float64,
    "tag_remainders": np.int16,
    "tag_instants": np.int64,
}


class Column:
    """Entry `n` says that document `rows[n]` has the value `codes[n]`. No entry is repeated.

    `rows` is None if every document has just one value. A number is `numbers[code]` plus, for
    an integer that no float holds, its remainder. A string that is a date has an instant.
    """

    def __init__(self, arrays: Arrays, slot: int) -> None:
        bounds = arrays["tag_bounds"][slot : slot + 2].T.tolist()
        rows, self.codes, self.numbers, self._remainders, self.instants = (
            arrays[name][start:end] for name, (start, end) in zip(_PARTS, bounds)
        )
        self.rows = rows if len(rows) else None
        self.strings = Strings.of(arrays, "tag_strings", *bounds[-1])
        self.size = len(self.numbers) + len(self.strings) + 2

    def value(self, code: int) -> Scalar:
        if code < len(self.numbers):
            number = float(self.numbers[code])
            return int(number) + int(self._remainders[code]) if number.is_integer() else number
        if code < self.size - 2:
            return self.strings[code - len(self.numbers)].decode()
        return code == self.size - 1

    def passing(self, condition: Condition) -> Mask:
        """Which entries pass."""
        wanted = np.zeros(self.size, np.bool_)
        strings = wanted[len(self.numbers) : -2]
        operator, many = condition.operator, len(condition.operands) > len(self.strings) // 16
        for operand in condition.operands:
            if isinstance(operand, bool):
                wanted[self.size - 2 + operand] = True
            elif not isinstance(operand, str):
                wanted[: len(self.numbers)][_side(operator, *self._number_span(operand))] = True
            elif period := filters.period(operand):
                order, instants = self._dates
                span = instants.searchsorted([period[0], period[1] + 1])
                strings[order[_side(operator, *span)]] = True
            elif many and operator == "$in":
                if (at := self._places.get(operand.encode())) is not None:
                    strings[at] = True
            else:
                strings[_side(operator, *self.strings.span(operand.encode()))] = True
        return wanted.take(self.codes)

    def _number_span(self, number: float) -> tuple[int, int]:
        start = int(self.numbers.searchsorted(float(number)))
        end = int(self.numbers.searchsorted(float(number), "right"))
        if abs(number) < _EXACT:
            return start, end
        near: list[Any] = [self.value(code) for code in range(start, end)]
        return start + bisect.bisect_left(near, number), start + bisect.bisect_right(near, number)

    @cached_property
    def _places(self) -> dict[bytes, int]:
        return {self.strings[at]: at for at in range(len(self.strings))}

    @cached_property
    def _dates(self) -> tuple[Numbers, Numbers]:
        """The strings that are dates, earliest first, and their instants."""
        dates = np.flatnonzero(self.instants != _NO_DATE)
        order = dates[self.instants[dates].argsort()]
        return order, self.instants[order]

    @cached_property
    def ranks(self) -> Numbers:
        """Each code's place in the order of `filters.sort_key`. Equal instants share one."""
        order, instants = self._dates
        first = len(self.numbers)
        ranks = np.arange(self.size)
        ranks[first:] += len(order)
        ranks[first + order] = first + instants.searchsorted(instants)
        return ranks


def _side(operator: str, start: int, end: int) -> slice:
    """The sorted values that pass, given the range of those that equal the operand."""
    return {
        "$in": slice(start, end),
        "$gt": slice(end, None),
        "$gte": slice(start, None),
        "$lt": slice(start),
        "$lte": slice(end),
    }[operator]


class Columns:
    def __init__(self, arrays: Arrays, documents: int) -> None:
        self._arrays, self._documents = arrays, documents
        self.paths = Strings.of(arrays, "tag_paths")
        self._opened: dict[str, Column | None] = {}

    @staticmethod
    def build(tags: Iterable[dict[Any, Any]]) -> Arrays:
        entries: dict[str, _Entries] = defaultdict(_Entries)
        rest, documents = iter(tags), 0
        while block := list(islice(rest, _BLOCK)):
            for path, (rows, values) in _by_path(block, documents).items():
                entries[path].add(rows, values)
            documents += len(block)
        paths = sorted(entries)
        parts: list[list[NDArray[Any]]] = [[np.zeros(0, kind)] for kind in _PARTS.values()]
        strings: list[bytes] = []
        for path in paths:
            words, arrays = entries.pop(path).encoded(documents)
            strings += words
            for part, run in zip(parts, arrays):
                part.append(run)
        return {
            **{name: np.concatenate(part, dtype=_PARTS[name]) for name, part in zip(_PARTS, parts)},
            "tag_bounds": np.stack([starts_of(list(map(len, part[1:]))) for part in parts], 1),
            **Strings.pack("tag_paths", [path.encode() for path in paths]),
            **Strings.pack("tag_strings", strings),
        }

    def get(self, path: str) -> Column | None:
        if path not in self._opened:
            if len(self._opened) >= _CACHED_COLUMNS:
                self._opened.clear()
            slot, end = self.paths.span(path.encode())
            self._opened[path] = Column(self._arrays, slot) if end > slot else None
        return self._opened[path]

    def passing(self, node: Node) -> Mask:
        """Which documents pass a filter."""
        if isinstance(node, Condition):
            return self._meeting(node)
        found = np.full(self._documents, node.needs == "all")
        combine = np.logical_and if node.needs == "all" else np.logical_or
        for part in node.parts:
            combine(found, self.passing(part), out=found)
        return ~found if node.needs == "none" else found

    def _meeting(self, condition: Condition) -> Mask:
        found = np.zeros(self._documents, np.bool_)
        column = self.get(condition.path)
        if condition.operator == "$exists":
            inner = range(*self.paths.starting_with(f"{condition.path}.".encode()))
            for each in (column, *(Column(self._arrays, slot) for slot in inner)):
                if each:
                    found[slice(None) if each.rows is None else each.rows] = True
        elif column:
            if column.rows is None:
                return column.passing(condition)
            found[column.rows[column.passing(condition)]] = True
        return found

    def order(self, sort: str) -> tuple[Numbers, Numbers]:
        """Per document, a number to sort by and the code of the value that decides, or -1.

        Of several values, the one that comes first decides. Documents with none come last.
        """
        column = self.get(sort.removeprefix("-"))
        if column is None:
            return np.zeros(self._documents, np.int64), np.full(self._documents, -1)
        top = 2 * column.size
        ranks = top - 1 - column.ranks if sort.startswith("-") else column.ranks
        first = (ranks * column.size + np.arange(column.size)).take(column.codes)
        if column.rows is not None:
            entries, first = first, np.full(self._documents, top * column.size)
            np.minimum.at(first, column.rows, entries)
        places, codes = np.divmod(first, column.size)
        return places, np.where(places == top, -1, codes)


def _by_path(tags: Sequence[dict[Any, Any]], first: int) -> dict[str, tuple[list[int], list[Any]]]:
    """By path, the rows and their values."""
    entries: dict[str, tuple[list[int], list[Any]]] = defaultdict(lambda: ([], []))
    for row, each in enumerate(tags, first):
        for name, value in each.items():
            kind = type(value)
            # Most tags are plain, and this loop sets the pace of bulk writes.
            if (kind is str or kind is int) and type(name) is str:
                rows, values = entries[name]
                rows.append(row)
                values.append(value)
                continue
            for path, found in filters.flatten({name: value}).items():
                rows, values = entries[path]
                rows += [row] * len(found)
                values += found
    return entries


class _Entries:
    """A column being built. It holds each distinct value once, numbered as it came."""

    def __init__(self) -> None:
        self._rows, self._arrivals = array("i"), array("i")
        self._distinct: dict[Any, int] = defaultdict(count().__next__)

    def add(self, rows: list[int], values: list[Any]) -> None:
        if bool in set(map(type, values)):
            # As keys of a dict, True and 1 are the same.
            values = [(value,) if type(value) is bool else value for value in values]
        self._rows.fromlist(rows)
        self._arrivals.fromlist(list(map(self._distinct.__getitem__, values)))

    def encoded(self, documents: int) -> tuple[list[bytes], list[NDArray[Any]]]:
        """Its strings, and its other parts."""
        distinct = self._distinct
        strings = sorted([value for value in distinct if type(value) is str])
        numbers = sorted([value for value in distinct if type(value) not in (str, tuple)])
        dictionary = [*numbers, *strings, (False,), (True,)]
        arrivals = np.fromiter(map(distinct.__getitem__, dictionary), np.int64, len(dictionary))
        distinct.clear()
        owners, codes = np.array(self._rows, np.int64), arrivals.argsort()[self._arrivals]
        if (owners[1:] == owners[:-1]).any():
            owners, codes = np.divmod(np.unique(owners * len(dictionary) + codes), len(dictionary))
        elif len(owners) == documents:
            owners = owners[:0]
        floats = np.array(numbers, np.float64)
        remainders = np.zeros(len(floats), np.int16)
        for at in np.flatnonzero((abs(floats) >= _EXACT) & np.isfinite(floats)).tolist():
            remainders[at] = int(numbers[at]) - int(floats[at])
        periods = map(filters.period, strings)
        instants = np.array([each[0] if each else _NO_DATE for each in periods], np.int64)
        return [each.encode() for each in strings], [owners, codes, floats, remainders, instants]
