"""Aggregation on a shard: rows that agree in their keys become one row of measures."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from flowrt.analytics.coded import Coded
from flowrt.analytics.fields import Measure
from flowrt.store.timeline import Numbers

# With up to this many possible groups, each has a slot, and nothing is sorted.
_MAX_SLOTS = 1 << 20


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
    columns: Mapping[str, Coded],
    keys: Sequence[str],
    measures: Sequence[Measure],
    documents: Numbers | None,
    count: int,
) -> dict[str, pa.Array]:
    """`documents` are the `count` that take part, or None for all. Dictionaries are sorted."""
    names = {*keys, *(each.column for each in measures if each.column)}
    codes = {name: columns[name].codes_of(documents) for name in names}
    sizes = [len(columns[name].dictionary) for name in keys]
    slots = codes[keys[0]] if keys else np.zeros(count, np.int64)
    for name, size in zip(keys[1:], sizes[1:]):
        slots = slots * size + codes[name]
    groups = None
    if math.prod(sizes) > _MAX_SLOTS:
        groups, slots = np.unique(slots, return_inverse=True)
    rows = np.bincount(slots)
    used = np.flatnonzero(rows)
    places = np.unravel_index(used if groups is None else groups, sizes) if keys else ()
    found = {name: columns[name].dictionary.take(at) for name, at in zip(keys, places)}

    present = {"": rows[used]}
    for name in {each.column for each in measures} - {""}:
        absent = slots[codes[name] == columns[name].null]
        present[name] = (rows - np.bincount(absent, minlength=len(rows)))[used]
    for measure in measures:
        operation, name = measure
        if operation == "count":
            found[measure.name] = pa.array(present[name])
        elif operation in ("min", "max"):
            column = columns[name]
            ends = _extremes(operation, slots, codes[name], column.null, len(rows))
            found[measure.name] = column.dictionary.take(ends[used])
        else:
            numbers = columns[name].dictionary.fill_null(0).to_numpy()
            numbers = numbers.astype(np.float64) if operation == "total" else numbers
            sums = np.zeros(len(rows), numbers.dtype)
            with np.errstate(all="ignore"):
                np.add.at(sums, slots, numbers.take(codes[name]))
            found[measure.name] = pa.array(sums[used], mask=present[name] == 0)
    return found


def _extremes(operation: str, slots: Numbers, codes: Numbers, null: int, size: int) -> Numbers:
    if operation == "min":
        ends = np.full(size, null)
        np.minimum.at(ends, slots, codes)
        return ends
    ends = np.full(size, -1)
    np.maximum.at(ends, slots, np.where(codes == null, -1, codes))
    return np.where(ends < 0, null, ends)


def ungrouped(measure: Measure, columns: Mapping[str, pa.Array], count: int) -> pa.Array:
    """A measure for rows that are each a group of their own."""
    if not measure.column:
        return pa.array(np.ones(count, np.int64))
    values = columns[measure.column]
    if measure.operation == "count":
        return pc.is_valid(values).cast(pa.int64())
    return values.cast(pa.float64(), safe=False) if measure.operation == "total" else values
