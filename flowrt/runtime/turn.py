"""Writes that start together and are published together: what each needs, and what came of it.

A row is taken to be a new document that passes the flow. Only the others are looked at one by one.

A key may have several rows, each judged as if those before it will succeed. Where one does not,
the key's later rows get no result, and must take another turn.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from itertools import chain, compress, count
from typing import Any

from flowrt.batch import Batch
from flowrt.document import Document, Key, Outcome
from flowrt.runtime.contents import Hasher, payload_of
from flowrt.runtime.writes import Result, Submission, Writes
from flowrt.store.ledger import Changes, Entry, Failure, Ledger

_CREATED, _UPDATED = Result("indexed"), Result("indexed", existed=True)
_UNCHANGED, _ABSENT = Result("unchanged", existed=True), Result("absent")
_NO_ENTRY = Entry(0, b"", "")

# Some rows of a submission, in order.
Part = tuple[Submission, Sequence[int]]


class _Fresh(Batch):
    """A batch whose values are still at hand, so that dealing it to shards decodes nothing."""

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
            Batch.of_columns(len(rows), {name: _picked(each, rows) for name, each in values})
            for rows in groups
        ]


class Turn:
    def __init__(self, parts: Sequence[Part], writes: Writes, keys: list[Key]) -> None:
        """`writes` holds the rows of all `parts`, and `keys` their keys."""
        self.parts, self.writes, self.keys = parts, writes, keys
        self.submissions = list(chain(*([each] * len(rows) for each, rows in parts)))
        self.versions = [0] * writes.size
        self.results: list[Result | None] = [_CREATED] * writes.size
        # Of the rows that left the flow early, or cannot enter it.
        self.outcomes: dict[int, Outcome] = {}
        # For each key that has several rows, how many.
        self.repeats: dict[Key, int] = {}
        self.open_requests = 0
        self.failures: dict[Key, Failure] = {}
        self._entries: dict[Key, Entry] = {}
        self._notable: list[int] = []
        # Rows that go through no pod, and those of them that still clear a dead letter.
        self._untried: set[int] = set()
        self._clearing: set[int] = set()

    def count_repeats(self) -> None:
        self.repeats = {key: rows for key, rows in Counter(self.keys).items() if rows > 1}

    def judge(
        self, ledger: Ledger, hasher: Hasher, is_torn: Callable[[Failure], bool]
    ) -> tuple[Sequence[int], list[int]]:
        """The rows to index, which get their versions, and the rows to delete."""
        writes, keys = self.writes, self.keys
        self._entries, self.failures = ledger.entries(keys), ledger.failures_of(keys)
        notable = set(chain(*map(writes.rows_with, ("action", "unreadable", "decide"))))
        if known := {*self._entries, *self.failures, *self.repeats}:
            notable.update(compress(count(), map(known.__contains__, keys)))
        self._notable = sorted(notable)
        to_delete = self._judge_notable(hasher, is_torn)
        to_index = _without(writes.size, self._untried.union(to_delete, self.outcomes))
        _put(self.versions, to_index, ledger.number(len(to_index)))
        return to_index, to_delete

    def _judge_notable(self, hasher: Hasher, is_torn: Callable[[Failure], bool]) -> list[int]:
        writes, to_delete = self.writes, []
        actions, unreadable, decides = map(writes.column, ("action", "unreadable", "decide"))
        # Per key, its latest row that changes it; and the keys whose next row must wait.
        ahead: dict[Key, int] = {}
        closed: set[Key] = set()
        for row in self._notable:
            key = self.keys[row]
            if key in closed:
                self._end(row, None)
                continue
            version, content = self._entries.get(key, _NO_ENTRY)[:2]
            if (earlier := ahead.get(key)) is not None:
                version, content = 0, writes.get("content", earlier)
            outcome, failure = unreadable[row], self.failures.get(key)
            if outcome or failure:
                closed.add(key)
            if decides[row] and not outcome:
                doc = writes.document(row)
                is_pending = earlier is not None and actions[earlier] == "index"
                held = writes.document(ahead[key]) if is_pending else version
                if not isinstance(decided := decides[row](doc, held), Document):
                    if decided is None:
                        closed.add(key)
                    self._end(row, decided)
                    continue
                if decided is not doc:
                    writes.set_document(row, decided)
                    writes.set("content", row, hasher.hash_of(decided))
            own, redo = writes.get("content", row), self.submissions[row].redo
            if failure and failure.permanent and failure.content == own and not redo:
                self._end(row, Result("known", failure.pod, failure.error))
            elif outcome:
                self.outcomes[row] = outcome
                if outcome.kind == "dropped" and (version or earlier is not None):
                    to_delete.append(row)
            elif actions[row] == "delete":
                ahead[key] = row
                to_delete.append(row)
            elif actions[row] == "forget":
                self._end(row, _ABSENT, clears=True)
            elif content == own and not (redo or (failure and is_torn(failure))):
                self._end(row, _UNCHANGED, clears=True)
            else:
                ahead[key] = row
        return to_delete

    def _end(self, row: int, result: Result | None, clears: bool = False) -> None:
        self.results[row] = result
        self._untried.add(row)
        if clears:
            self._clearing.add(row)

    def batch_of(self, rows: Sequence[int]) -> Batch:
        """The documents of some rows, as the flow gets them."""
        columns = self.writes.document_columns() | {"version": self.versions}
        return _Fresh(len(rows), {name: _picked(each, rows) for name, each in columns.items()})

    def withdraws(self, row: int) -> bool:
        """What a flow now drops must leave the stores that took its last version."""
        before = self._entries.get(self.keys[row], _NO_ENTRY)
        return self.outcomes[row].kind == "dropped" and bool(before.version)

    def settle(self, changes: Changes) -> None:
        """Once no request is open: give the rows their results, and add to the next commit."""
        writes, keys, versions = self.writes, self.keys, self.versions
        actions, inputs = writes.column("action"), writes.column("input")
        # Per key: its live version, and the row that makes its entry.
        live = {key: entry.version for key, entry in self._entries.items()}
        entering: dict[Key, int] = {}
        broken: set[Key] = set()
        removed: set[Key] = set()
        notable = sorted(self.outcomes.keys() | self._notable)
        for row in notable:
            key, outcome = keys[row], self.outcomes.get(row)
            old, failure = live.get(key, 0), self.failures.get(key)
            if key in broken:
                self.results[row] = None
                continue
            if row in self._untried:
                if self.results[row] is _UNCHANGED and inputs[row]:
                    versions[row] = old
                    if key in entering or self._entry(row) != self._entries[key]:
                        entering[key] = row
                elif failure and (result := self.results[row]) and result.status == "known":
                    self._note_place(row, failure, changes)
                if failure and row in self._clearing:
                    changes.cleared.append(key)
                continue
            if outcome:
                broken.add(key)
                versions[row] = 0
            if outcome and outcome.kind != "dropped":
                changes.failures.append(self._dead_letter(row, outcome))
                reason = outcome.pod, outcome.reason
                self.results[row] = Result("failed", *reason, bool(old), bool(failure))
                continue
            if failure:
                changes.cleared.append(key)
            live[key] = versions[row]
            if actions[row] == "delete":
                entering.pop(key, None)
                removed.add(key)
                self.results[row] = Result("deleted", existed=True) if old else _ABSENT
                continue
            entering[key] = row
            if outcome:
                self.results[row] = Result("dropped", outcome.pod, outcome.reason, bool(old))
            elif old:
                self.results[row] = _UPDATED
        changes.removed += removed - entering.keys()
        # A version that a later row has replaced is never born.
        before = {entry.version for entry in self._entries.values()} | {0}
        changes.died += before.difference(live.values(), [0])
        changes.born += set(live.values()) - before
        plain = _without(writes.size, set(notable))
        changes.born += _picked(versions, plain)
        rows = [*plain, *entering.values()] if entering else plain
        for name, column in changes.entries.items():
            column += _picked(versions if name == "version" else writes.column(name), rows)

    def deliver(self) -> list[tuple[Key, tuple[Submission, int]]]:
        """Give the submissions their results. Returns the writes that have none, in order."""
        unended, start = [], 0
        for submission, rows in self.parts:
            results = self.results[start : start + len(rows)]
            _put(submission.results, rows, results)
            left = [] if all(results) else [n for n, each in enumerate(results) if not each]
            unended += [(self.keys[start + n], (submission, rows[n])) for n in left]
            submission.left -= len(rows) - len(left)
            start += len(rows)
        return unended

    def _entry(self, row: int) -> tuple[Any, ...]:
        return self.versions[row], *[self.writes.get(name, row) for name in Entry._fields[1:]]

    def _note_place(self, row: int, failure: Failure, changes: Changes) -> None:
        _, _, input, stamp, file = self._entry(row)
        if stamp and stamp != failure.stamp:
            changes.failures.append(failure._replace(input=input, stamp=stamp, file=file))

    def _dead_letter(self, row: int, outcome: Outcome) -> Failure:
        writes = self.writes
        _, content, input, stamp, file = self._entry(row)
        payload = None if writes.get("unreadable", row) else payload_of(writes, row)
        return Failure(
            *self.keys[row], outcome.pod, outcome.reason, writes.get("origin", row),
            outcome.kind == "permanent", content, input, writes.get("action", row), payload,
            stamp, file,
        )  # fmt: skip


def _without(size: int, rows: set[int]) -> Sequence[int]:
    return [row for row in range(size) if row not in rows] if rows else range(size)


def _picked(values: list[Any], rows: Sequence[int]) -> list[Any]:
    return values if rows == range(len(values)) else [values[row] for row in rows]


def _put(values: list[Any], rows: Sequence[int], new: Sequence[Any]) -> None:
    if len(rows) == len(values):
        values[:] = new
    else:
        for row, value in zip(rows, new):
            values[row] = value
