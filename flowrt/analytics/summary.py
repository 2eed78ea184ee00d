"""The coordinator's end of a plain grouping: it merges the shards' groups, and keeps the best."""

import math
from collections.abc import Callable, Iterable, Sequence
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
# From keys, measures and a condition to pages that hold the keys and then the measures.
Scan = Callable[[Sequence[str], Sequence[Measure], bytes | None], Iterable[bytes]]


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

    def computed(self, scan: Scan, table: pa.Schema, max_bytes: float = math.inf) -> list[pa.Array]:
        """The outputs. Shards leave out their rare groups, and are asked again if those matter."""
        for measures in ([*self.measures, *self._cutoff()], self.measures):
            schema = pa.schema([*map(table.field, self.keys), *(m.arrow(table) for m in measures)])
            batches, size, merge_at, cutoffs = [], 0, _MERGE_BYTES, 0
            for page in filter(None, scan(self.keys, measures, self.where)):
                batches.append(wire.unpack_batch(page, schema))
                cutoffs += batches[-1].columns[-1][0].as_py() if measures[-1].top else 0
                if (size := size + len(page)) > min(merge_at, max_bytes):
                    merged = self._merged(pa.Table.from_batches(batches), measures)
                    if (size := merged.nbytes) > max_bytes / 2:
                        raise NeedsEngineError
                    batches, merge_at = merged.to_batches(), max(merge_at, 2 * size)
            groups = self._merged(pa.Table.from_batches(batches, schema), measures)
            if not cutoffs or _has_the_commonest(groups, measures[-1], cutoffs):
                break
        best = self._best(groups)
        return [_values(best, term).combine_chunks() for term in self.outputs]

    def _cutoff(self) -> list[Measure]:
        """One, if the query asks for the groups with the highest count."""
        first = self.order[0] if self.order else Order([])
        if not (first.descending and self.keys and self.limit):
            return []
        counts = (m for m in self.measures if m.operation == "count" and [m.name] == [*first.term])
        return [Measure("cutoff", each.column, self.offset + self.limit) for each in counts]

    def _merged(self, groups: pa.Table, measures: Sequence[Measure]) -> pa.Table:
        calls = []
        for measure in measures:
            if measure.operation in ("sum", "total"):
                shares = groups[measure.name]
                most = 2.0**62 if pa.types.is_integer(shares.type) else math.inf
                if (
                    not pc.sum(pc.abs(shares.cast("double", safe=False)), min_count=0).as_py()
                    < most
                ):
                    raise NeedsEngineError
            # The count of no rows is 0, and their sum is null.
            options = pc.ScalarAggregateOptions(min_count=int(measure.operation != "count"))
            calls.append((measure.name, measure.merged_by, options))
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


def _has_the_commonest(groups: pa.Table, cutoff: Measure, cutoffs: int) -> bool:
    """A group's count lacks at most the cutoffs of the pages that left it out.

    The leaders are certain if no group that lacks anything, seen or unseen, could reach them.
    """
    counts = groups[Measure("count", cutoff.column).name].to_numpy()
    lacking = cutoffs - groups[cutoff.name].to_numpy()
    # A page has a cutoff only if it sends this many groups.
    bar = np.partition(counts, -cutoff.top)[-cutoff.top]
    return bool((counts + lacking).max(initial=cutoffs, where=lacking > 0) < bar)
