"""The coordinator's end of a plain grouping: it merges the shards' groups, and keeps the best."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from flowrt.analytics import wire
from flowrt.analytics.fields import Measure

# Pages are merged whenever this much has gathered, or twice as much as the last merge left.
_MERGE_BYTES = 8 << 20

# The name of a key or a measure, or the names of two measures whose quotient is meant.
Term = Sequence[str]


class NeedsEngineError(Exception):
    """The groups are too many to hold, or a sum may leave the range of its type."""


class Order(NamedTuple):
    term: Term
    descending: bool = False
    nulls_first: bool = False


class Summary(NamedTuple):
    """A query that does no more than filter, group, order and limit one table of documents."""

    table: str
    keys: Sequence[str]
    measures: Sequence[Measure]
    outputs: Sequence[Term]
    order: Sequence[Order] = ()
    where: bytes | None = None
    offset: int = 0
    limit: int | None = None

    @classmethod
    def unpacked(cls, parts: Sequence[Any]) -> Self:
        found = cls(*parts)
        measures, order = [Measure(*m) for m in found.measures], [Order(*o) for o in found.order]
        return found._replace(measures=measures, order=order)

    def finish(
        self, pages: Iterable[bytes], table: pa.Schema, max_bytes: float = math.inf
    ) -> list[pa.Array]:
        """The outputs, from pages that hold the keys and then the measures.

        A page is either groups in the order of their keys, with null last, or single rows.
        """
        fields = [*map(table.field, self.keys), *(each.arrow(table) for each in self.measures)]
        schema = pa.schema(fields)
        batches, size, merge_at = [], 0, _MERGE_BYTES
        for page in filter(None, pages):
            batches.append(wire.unpack_batch(page, schema))
            if (size := size + len(page)) > min(merge_at, max_bytes):
                merged = self._merged(pa.Table.from_batches(batches, schema))
                if (size := merged.nbytes) > max_bytes / 2:
                    raise NeedsEngineError
                order = [(key, "ascending") for key in self.keys]
                batches = (merged.sort_by(order) if order else merged).to_batches()
                merge_at = max(merge_at, 2 * size)
        groups = self._best(self._merged(pa.Table.from_batches(self._contenders(batches), schema)))
        return [_values(groups, term).combine_chunks() for term in self.outputs]

    def _contenders(self, batches: list[pa.RecordBatch]) -> list[pa.RecordBatch]:
        """Under "the commonest N", leave out groups that cannot be among them.

        The Nth count of any batch is a bar. To reach it, a group needs its part in some batch.
        """
        first = self.order[0] if self.order else Order([])
        is_count = [*first.term] in ([m.name] for m in self.measures if m.operation == "count")
        if not (is_count and first.descending and self.limit and len(self.keys) == 1):
            return batches
        counts = [batch[first.term[0]].to_numpy() for batch in batches]
        end = self.offset + self.limit
        bar = max((np.partition(c, -end)[-end] for c in counts if len(c) >= end), default=0)
        # A batch of ones may be single rows, in no order.
        if bar <= len(counts) or any(each.max(initial=0) < 2 for each in counts):
            return batches
        part = -(-bar // len(counts))
        keys = pa.concat_arrays(
            [b.column(0).take(np.flatnonzero(c >= part)) for b, c in zip(batches, counts)]
        )
        kept = []
        for batch in batches:
            # A key that is absent brings in its neighbour, which stays below the bar.
            places = pc.search_sorted(batch.column(0), keys).fill_null(len(batch)).to_numpy()
            kept.append(batch.take(np.unique(np.minimum(places, len(batch) - 1))))
        return kept

    def _merged(self, groups: pa.Table) -> pa.Table:
        calls = []
        for measure in self.measures:
            operation, name = measure.operation, measure.name
            if operation in ("sum", "total"):
                most = 2.0**62 if pa.types.is_integer(groups[name].type) else math.inf
                if not magnitude(groups[name]) < most:
                    raise NeedsEngineError
            # The count of no rows is 0, and their sum is null.
            options = pc.ScalarAggregateOptions(min_count=int(operation != "count"))
            calls.append((name, measure.merged_by, options))
        merged = groups.group_by(self.keys, use_threads=False).aggregate(calls)
        return merged.rename_columns(groups.schema.names)

    def _best(self, groups: pa.Table) -> pa.Table:
        end = len(groups) if self.limit is None else min(len(groups), self.offset + self.limit)
        if end <= self.offset or not self.keys:
            return groups[self.offset : end]
        columns, directions = [], []
        # The keys break ties, so that the number of shards does not.
        for term, descending, nulls_first in (*self.order, *(Order([key]) for key in self.keys)):
            columns.append(_values(groups, term))
            direction = "descending" if descending else "ascending"
            directions.append((direction, "at_start" if nulls_first else "at_end"))
        names = list(map(str, range(len(columns))))
        order = [(name, *direction) for name, direction in zip(names, directions)]
        return groups.take(
            pc.select_k_unstable(pa.table(columns, names), end, order)[self.offset :]
        )


def _values(groups: pa.Table, term: Term) -> pa.ChunkedArray:
    return pc.divide(*map(groups.column, term)) if len(term) > 1 else groups[term[0]]


def magnitude(numbers: pa.Array | pa.ChunkedArray) -> Any:
    """No sum of some of them is larger."""
    return pc.sum(pc.abs(numbers.cast(pa.float64(), safe=False)), min_count=0).as_py()
