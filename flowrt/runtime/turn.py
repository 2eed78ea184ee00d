"""Writes that start together and are published together.

The writer judges a turn (`judging`), sends what is left of it through the flow, and turns the
replies into results and a commit (`settling`). A row is taken to be a new document that passes the
flow. Only the exceptions are looked at one by one.

A key may have several rows, each judged as if those before it will succeed. Where one does not,
the key's later rows get no result, and must take another turn.
"""

from collections import Counter
from collections.abc import Sequence
from itertools import chain
from typing import Any, NamedTuple

from flowrt.batch import Batch
from flowrt.document import Key, Outcome
from flowrt.runtime.writes import CREATED, Result, Submission, Writes
from flowrt.store.ledger import Entry, Failure

_NO_ENTRY = Entry(0, b"", "")

# Some rows of a submission, in order.
Part = tuple[Submission, Sequence[int]]


class Waiting(NamedTuple):
    """A write that waits for its key."""

    submission: Submission
    row: int


class Turn:
    def __init__(self, parts: Sequence[Part], writes: Writes, keys: list[Key]) -> None:
        """`writes` holds the rows of all `parts`, and `keys` their keys."""
        self.parts, self.writes, self.keys = parts, writes, keys
        # By row. A version is 0 unless the row is being indexed.
        self.submissions = list(chain(*([each] * len(rows) for each, rows in parts)))
        self.versions = [0] * writes.size
        self.results: list[Result | None] = [CREATED] * writes.size
        # For each key that has several rows, how many.
        self.repeats: dict[Key, int] = {}
        # What the ledger had for these keys when the turn started.
        self.entries: dict[Key, Entry] = {}
        self.failures: dict[Key, Failure] = {}
        # The rows that are anything but the only write of a new document, in order.
        self.exceptions: list[int] = []
        # Rows that go through no pod, and those of them that still clear a dead letter.
        self.untried: set[int] = set()
        self.clearing: set[int] = set()
        # Of the rows that left the flow early, or cannot enter it.
        self.outcomes: dict[int, Outcome] = {}
        self.open_requests = 0

    @classmethod
    def of_waiting(cls, parts: Sequence[Part]) -> "Turn":
        """Only writes that have waited may share a key."""
        writes = Writes.joined([submission.writes.take(rows) for submission, rows in parts])
        turn = cls(parts, writes, writes.keys())
        turn.repeats = {key: rows for key, rows in Counter(turn.keys).items() if rows > 1}
        return turn

    def entry_before(self, row: int) -> Entry:
        return self.entries.get(self.keys[row], _NO_ENTRY)

    def number(self, rows: Sequence[int], versions: range) -> None:
        _put(self.versions, rows, versions)

    def rows_but(self, rows: set[int]) -> Sequence[int]:
        every = range(self.writes.size)
        return [row for row in every if row not in rows] if rows else every

    def batch_of(self, rows: Sequence[int]) -> Batch:
        """The documents of some rows, as the flow gets them."""
        columns = self.writes.document_columns() | {"version": self.versions}
        return _KeptBatch(len(rows), {name: picked(each, rows) for name, each in columns.items()})

    def withdraws(self, row: int) -> bool:
        """What a flow now drops must leave the stores that took its last version."""
        return self.outcomes[row].kind == "dropped" and bool(self.entry_before(row).version)

    def deliver(self) -> list[tuple[Key, Waiting]]:
        """Give the submissions their results. Returns the writes that have none, in order."""
        unended, start = [], 0
        for submission, rows in self.parts:
            results = self.results[start : start + len(rows)]
            _put(submission.results, rows, results)
            left = [] if all(results) else [n for n, each in enumerate(results) if not each]
            unended += [(self.keys[start + n], Waiting(submission, rows[n])) for n in left]
            submission.left -= len(rows) - len(left)
            start += len(rows)
        return unended


class _KeptBatch(Batch):
    """A batch that keeps the values it was packed from, so dealing it to shards decodes nothing."""

    def __init__(self, size: int, values: dict[str, list[Any]]) -> None:
        packed = Batch.of_columns(size, values)
        super().__init__(size, packed.columns, packed.children)
        self._values = {name: values[name] for name in values.keys() & packed.columns.keys()}

    def column(self, name: str) -> list[Any]:
        is_known = name in ("id", "collection") and name in self._values
        return self._values[name].copy() if is_known else super().column(name)

    def split(self, groups: Sequence[Sequence[int]]) -> list[Batch]:
        values = self._values.items()
        return [
            Batch.of_columns(len(rows), {name: picked(each, rows) for name, each in values})
            for rows in groups
        ]


def picked(values: list[Any], rows: Sequence[int]) -> list[Any]:
    """For all rows, that is the list itself."""
    return values if rows == range(len(values)) else [values[row] for row in rows]


def _put(values: list[Any], rows: Sequence[int], new: Sequence[Any]) -> None:
    if len(rows) == len(values):
        values[:] = new
    else:
        for row, value in zip(rows, new):
            values[row] = value
