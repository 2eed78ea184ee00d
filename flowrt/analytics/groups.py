"""Aggregation on a shard: rows that agree in their keys become one row of measures."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from flowrt.analytics.coded import Coded, Documents
from flowrt.analytics.fields import Measure
from flowrt.store.timeline import Mask, Numbers

# With up to this many possible groups, each has a slot, and nothing is sorted.
_MAX_SLOTS = 1 << 20
# Documents are taken in runs whose arrays stay in the processor's cache.
_RUN = 1 << 15


def can_group(
    columns: Mapping[str, Coded], keys: Sequence[str], measures: Sequence[Measure]
) -> bool:
    """False if a group's number or an integer sum could overflow."""
    for operation, name in measures:
        if operation == "sum" and pa.types.is_integer((column := columns[name]).dictionary.type):
            ends = column.dictionary[0], column.dictionary[max(0, column.null - 1)]
            if max(abs(each.as_py() or 0) for each in ends) * len(column.codes) >= 1 << 63:
                return False
    return math.prod(len(columns[name].dictionary) for name in keys) < 1 << 63


def grouped(
    columns: Mapping[str, Coded], keys: Sequence[str], measures: Sequence[Measure], mask: Mask
) -> dict[str, pa.Array]:
    """`mask` says which documents take part. The dictionaries are sorted."""
    sizes = [len(columns[name].dictionary) for name in keys]
    size, groups = math.prod(sizes), None
    if size > _MAX_SLOTS:
        groups = np.unique(_slots(columns, keys, np.flatnonzero(mask)))
        size = len(groups)
    rows = np.zeros(size, np.int64)
    tallies = {name: _Tally(columns[name], measures, name, size) for _, name in measures if name}
    sign, step = 1, max(_RUN, size)
    only_counts = len(keys) == 1 and not tallies and groups is None
    if only_counts and 2 * np.count_nonzero(mask) > len(mask):
        # It is less work to take the documents that do not count from all.
        rows, mask, sign = columns[keys[0]].frequencies.copy(), ~mask, -1
    for start in range(0, len(mask), step):
        run = mask[start : start + step]
        if not (count := np.count_nonzero(run)):
            continue
        documents: Documents = slice(start, start + len(run))
        if count < len(run):
            documents = np.flatnonzero(run)
            documents += start
        slots = _slots(columns, keys, documents)
        slots = slots if groups is None else groups.searchsorted(slots)
        np.add.at(rows, slots, sign)
        for tally in tallies.values():
            tally.add(slots, documents)
    used = np.flatnonzero(rows != 0)
    slots = used if groups is None else groups
    places = np.unravel_index(slots, sizes) if len(keys) > 1 else [slots]
    found = {name: _entries(columns[name].dictionary, at) for name, at in zip(keys, places)}
    for measure in measures:
        operation, name = measure
        found[measure.name] = (
            tallies[name].result(operation, rows, used) if name else pa.array(rows[used])
        )
    return found


def _entries(dictionary: pa.Array, codes: Numbers) -> pa.Array:
    is_run = len(codes) and (np.diff(codes) == 1).all()
    return dictionary.slice(codes[0], len(codes)) if is_run else dictionary.take(codes)


def _slots(columns: Mapping[str, Coded], keys: Sequence[str], documents: Documents) -> Numbers:
    if not keys:
        count = documents.stop - documents.start if isinstance(documents, slice) else len(documents)
        return np.zeros(count, np.int64)
    slots = columns[keys[0]].codes_of(documents)
    for column in map(columns.__getitem__, keys[1:]):
        slots = slots * len(column.dictionary) + column.codes_of(documents)
    return slots


class _Tally:
    """The measures of one column, by slot. An extreme is held as its code."""

    def __init__(self, column: Coded, measures: Sequence[Measure], name: str, size: int) -> None:
        self._column, self._absent = column, np.zeros(size, np.int64)
        operations = {operation for operation, of in measures if of == name}
        starts = {"min": column.null, "max": -1}
        self._held = {each: np.full(size, starts[each]) for each in operations & starts.keys()}
        self._numbers = {}
        for operation in operations & {"sum", "total"}:
            numbers = column.dictionary.fill_null(0).to_numpy()
            self._numbers[operation] = numbers.astype(float) if operation == "total" else numbers
            self._held[operation] = np.zeros(size, self._numbers[operation].dtype)

    def add(self, slots: Numbers, documents: Documents) -> None:
        codes = self._column.codes_of(documents)
        if self._column.frequencies[-1]:
            np.add.at(self._absent, slots[codes == self._column.null], 1)
        for operation, held in self._held.items():
            if operation == "min":
                np.minimum.at(held, slots, codes)
            elif operation == "max":
                np.maximum.at(held, slots, np.where(codes == self._column.null, -1, codes))
            else:
                with np.errstate(all="ignore"):
                    np.add.at(held, slots, self._numbers[operation].take(codes))

    def result(self, operation: str, rows: Numbers, used: Numbers) -> pa.Array:
        present = (rows - self._absent)[used]
        if operation == "count":
            return pa.array(present)
        values = pa.array(self._held[operation][used], mask=present == 0)
        return values if operation in self._numbers else self._column.dictionary.take(values)


def ungrouped(measure: Measure, columns: Mapping[str, pa.Array], count: int) -> pa.Array:
    """A measure for rows that are each a group of their own."""
    if not measure.column:
        return pa.array(np.ones(count, np.int64))
    values = columns[measure.column]
    if measure.operation == "count":
        return pc.is_valid(values).cast(pa.int64())
    return values.cast(pa.float64(), safe=False) if measure.operation == "total" else values
