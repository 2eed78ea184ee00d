"""The start of a turn: whether each write must be indexed, deleted, or answered untried."""

from collections.abc import Callable, Sequence
from itertools import chain, compress, count

from flowrt.document import Document, Key
from flowrt.runtime.contents import Hasher
from flowrt.runtime.turn import Turn
from flowrt.runtime.writes import ABSENT, UNCHANGED, Decide, Result
from flowrt.store.ledger import Failure, Ledger


def judge(
    turn: Turn, ledger: Ledger, hasher: Hasher, may_be_half_done: Callable[[Failure], bool]
) -> tuple[Sequence[int], list[int]]:
    """The rows to index, which get their versions, and the rows to delete."""
    turn.entries, turn.failures = ledger.entries(turn.keys), ledger.failures_of(turn.keys)
    exceptions = set(chain(*map(turn.writes.rows_with, ("action", "unreadable", "decide"))))
    if known := {*turn.entries, *turn.failures, *turn.repeats}:
        exceptions.update(compress(count(), map(known.__contains__, turn.keys)))
    turn.exceptions = sorted(exceptions)
    judging = _Judging(turn, hasher, may_be_half_done)
    for row in turn.exceptions:
        judging.judge(row)
    to_index = turn.rows_but(turn.untried.union(judging.to_delete, turn.outcomes))
    turn.number(to_index, ledger.number(len(to_index)))
    return to_index, judging.to_delete


class _Judging:
    """Takes a turn's exceptions in order."""

    def __init__(
        self, turn: Turn, hasher: Hasher, may_be_half_done: Callable[[Failure], bool]
    ) -> None:
        self._turn, self._hasher, self._may_be_half_done = turn, hasher, may_be_half_done
        self.to_delete: list[int] = []
        # Per key, the latest row that changes it.
        self._latest: dict[Key, int] = {}
        # Keys whose state cannot be foreseen, so that their further rows need another turn.
        self._unsure: set[Key] = set()

    def judge(self, row: int) -> None:
        turn, key, get = self._turn, self._turn.keys[row], self._turn.writes.get
        if key in self._unsure:
            self._end(row, None)
            return
        unreadable, failure = get("unreadable", row), turn.failures.get(key)
        if unreadable or failure:
            self._unsure.add(key)
        if (decide := get("decide", row)) and not unreadable and not self._passes(row, decide):
            return
        # What the key will hold when this row applies.
        entry, earlier = turn.entry_before(row), self._latest.get(key)
        held = entry.content if earlier is None else get("content", earlier)
        content, action, redo = get("content", row), get("action", row), turn.submissions[row].redo
        if failure and failure.permanent and failure.content == content and not redo:
            self._end(row, Result("known", failure.pod, failure.error))
        elif unreadable:
            turn.outcomes[row] = unreadable
            if unreadable.kind == "dropped" and (entry.version or earlier is not None):
                self.to_delete.append(row)
        elif action == "delete":
            self._latest[key] = row
            self.to_delete.append(row)
        elif action == "forget":
            self._end(row, ABSENT, clears=True)
        elif content == held and not (redo or (failure and self._may_be_half_done(failure))):
            self._end(row, UNCHANGED, clears=True)
        else:
            self._latest[key] = row

    def _passes(self, row: int, decide: Decide) -> bool:
        """Whether a write with a condition goes on, as the document that `decide` makes of it."""
        turn, key, writes = self._turn, self._turn.keys[row], self._turn.writes
        held: int | Document = turn.entry_before(row).version
        if (earlier := self._latest.get(key)) is not None:
            held = writes.document(earlier) if writes.get("action", earlier) == "index" else 0
        decided = decide(doc := writes.document(row), held)
        if not isinstance(decided, Document):
            if decided is None:
                self._unsure.add(key)
            self._end(row, decided)
            return False
        if decided is not doc:
            writes.set_document(row, decided)
            writes.set("content", row, self._hasher.hash_of(decided))
        return True

    def _end(self, row: int, result: Result | None, clears: bool = False) -> None:
        self._turn.results[row] = result
        self._turn.untried.add(row)
        if clears:
            self._turn.clearing.add(row)
