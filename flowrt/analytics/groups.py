"""Aggregation on a shard: rows that agree in their keys become one row of measures."""

import math
from collections.abc import Iterator, Mapping, Sequence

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
# Under a cutoff, a group is left out if the last of the leaders is this many times as common.
_RARE = 4


def can_group(
    columns: Mapping[str, Coded], keys: Sequence[str], measures: Sequence[Measure]
) -> bool:
    """False if a group's number or an integer sum could overflow."""
    for operation, name, _ in measures:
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
    tallies = {m.column: _Tally(columns, measures, m.column, size) for m in measures if m.column}
    sign, only_counts = 1, len(keys) == 1 and not tallies and groups is None
    if only_counts and 2 * (count := np.count_nonzero(mask)) > len(mask):
        # It is less work to take the documents that do not count from all.
        rows, sign = columns[keys[0]].frequencies.copy(), -1
        mask = ~mask if count < len(mask) else mask[:0]
    for documents in _runs(mask, max(_RUN, size)):
        slots = _slots(columns, keys, documents)
        slots = slots if groups is None else groups.searchsorted(slots)
        np.add.at(rows, slots, sign)
        for tally in tallies.values():
            tally.add(slots, documents)
    counts, cutoff = {"": rows} | {name: rows - t.absent for name, t in tallies.items()}, 0
    if 0 < (top := measures[-1].top) <= size:
        cutoff = np.partition(counts[measures[-1].column], -top)[-top] // _RARE
    used = np.flatnonzero(counts[measures[-1].column if cutoff else ""] > cutoff)
    slots = used if groups is None else groups[used]
    places = np.unravel_index(slots, sizes) if keys else ()
    found = {name: columns[name].dictionary.take(at) for name, at in zip(keys, places)}
    for measure in measures:
        present = counts[measure.column][used]
        if measure.operation in ("count", "cutoff"):
            found[measure.name] = pa.array(np.full(len(used), cutoff) if measure.top else present)
        else:
            found[measure.name] = tallies[measure.column].result(measure.operation, present, used)
    return found


def _runs(mask: Mask, step: int) -> Iterator[Documents]:
    for start in range(0, len(mask), step):
        run = mask[start : start + step]
        if (count := np.count_nonzero(run)) == len(run):
            yield slice(start, start + len(run))
        elif count:
            yield np.flatnonzero(run) + start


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

    def __init__(
        self, columns: Mapping[str, Coded], measures: Sequence[Measure], name: str, size: int
    ) -> None:
        column = self._column = columns[name]
        self.absent = np.zeros(size, np.int64)
        operations = {each.operation for each in measures if each.column == name}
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
            np.add.at(self.absent, slots[codes == self._column.null], 1)
        for operation, held in self._held.items():
            if operation == "min":
                np.minimum.at(held, slots, codes)
            elif operation == "max":
                np.maximum.at(held, slots, np.where(codes == self._column.null, -1, codes))
            else:
                with np.errstate(all="ignore"):
                    np.add.at(held, slots, self._numbers[operation].take(codes))

    def result(self, operation: str, present: Numbers, used: Numbers) -> pa.Array:
        values = pa.array(self._held[operation][used], mask=present == 0)
        return values if operation in self._numbers else self._column.dictionary.take(values)


def ungrouped(measure: Measure, columns: Mapping[str, pa.Array], count: int) -> pa.Array:
    """A measure for rows that are each a group of their own."""
    if measure.top or not measure.column:
        return pa.array(np.full(count, 0 if measure.top else 1))
    values = columns[measure.column]
    if measure.operation == "count":
        return pc.is_valid(values).cast(pa.int64())
    return values.cast(pa.float64(), safe=False) if measure.operation == "total" else values
