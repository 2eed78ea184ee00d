"""The unit of work and of memory for every command that reads or writes a snapshot."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, compress, pairwise, repeat, starmap
from operator import itemgetter
from typing import Any, NamedTuple, TypeVar

from flowrt.store.shard import Record

# A slice ends at either.
SLICE_ROWS, SLICE_BYTES = 4096, 4 << 20

Row = TypeVar("Row", bound=tuple[Any, ...])
Columns = dict[str, list[Any]]


class Slice(NamedTuple):
    """Some rows of the ledger, by column, and each store's records of those that are live.

    Both are in order of version, so the rows of dropped documents, with version 0, come first.
    """

    entries: Columns
    records: dict[str, list[Record]]

    def live(self, *names: str) -> Iterator[tuple[Any, ...]]:
        """Some fields of the entries that have a record."""
        return compress(zip(*(self.entries[name] for name in names)), self.entries["version"])

    def pop(self, count: int) -> "Slice":
        """Split off all that comes before the record with this number."""
        rows = self.entries["version"].count(0) + count
        return Slice(_popped(self.entries, rows), _popped(self.records, count))


def _popped(lists: Columns, count: int) -> Columns:
    heads = {name: values[:count] for name, values in lists.items()}
    for values in lists.values():
        del values[:count]
    return heads


def by_column(rows: Sequence[Sequence[Any]], names: Iterable[str]) -> Columns:
    return {name: list(map(itemgetter(n), rows)) for n, name in enumerate(names)}


def by_row(kind: type[Row], *columns: Iterable[Any]) -> list[Row]:
    """Named tuples, in a third of the time that their own constructor takes."""
    return list(map(tuple.__new__, repeat(kind), zip(*columns)))


def in_runs(rows: list[Row], counts: Iterable[int]) -> list[list[Row]]:
    return list(map(rows.__getitem__, starmap(slice, pairwise(accumulate(counts, initial=0)))))
