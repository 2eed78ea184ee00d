"""The end of a turn: each write's result, and what the next commit must record."""

from flowrt.document import Key, Outcome
from flowrt.runtime.contents import payload_of
from flowrt.runtime.turn import Turn, picked
from flowrt.runtime.writes import ABSENT, CREATED, UNCHANGED, UPDATED, Result
from flowrt.store.ledger import Changes, Entry, Failure


def settle(turn: Turn, changes: Changes) -> None:
    """Call it once no request of the turn is open."""
    exceptions = turn.outcomes.keys() | turn.exceptions
    settling = _Settling(turn, changes)
    for row in sorted(exceptions):
        settling.settle(row)
    changes.removed += settling.deleted - settling.recorded.keys()
    # A version that a later row has replaced is never born.
    before = {entry.version for entry in turn.entries.values()} - {0}
    after = set(settling.live.values()) - {0}
    new = turn.rows_but(exceptions)
    changes.died += before - after
    changes.born += after - before
    changes.born += picked(turn.versions, new)
    rows = [*new, *settling.recorded.values()] if settling.recorded else new
    for name, column in changes.entries.items():
        column += picked(turn.versions if name == "version" else turn.writes.column(name), rows)


class _Settling:
    """Takes a turn's exceptions in order, with the rows that left the flow early."""

    def __init__(self, turn: Turn, changes: Changes) -> None:
        self._turn, self._changes = turn, changes
        # Per key: its live version, and the row that gives its new entry in the ledger.
        self.live = {key: entry.version for key, entry in turn.entries.items()}
        self.recorded: dict[Key, int] = {}
        self.deleted: set[Key] = set()
        # Keys with a row that did not pass the flow, although their later rows count on that.
        self._misjudged: set[Key] = set()

    def settle(self, row: int) -> None:
        turn, key = self._turn, self._turn.keys[row]
        if key in self._misjudged:
            turn.results[row] = None
        elif row in turn.untried:
            self._settle_untried(row, key)
        else:
            turn.results[row] = self._settle_tried(row, key)

    def _settle_untried(self, row: int, key: Key) -> None:
        """Its document is the same, but the input or file that it comes from may be another."""
        turn, result, failure = self._turn, self._turn.results[row], self._turn.failures.get(key)
        if result is UNCHANGED and turn.writes.get("input", row):
            turn.versions[row] = self.live.get(key, 0)
            if key in self.recorded or self._entry(row) != turn.entries[key]:
                self.recorded[key] = row
        elif failure and result and result.status == "known":
            entry = self._entry(row)
            if entry.stamp and entry.stamp != failure.stamp:
                moved = failure._replace(input=entry.input, stamp=entry.stamp, file=entry.file)
                self._changes.failures.append(moved)
        if failure and row in turn.clearing:
            self._changes.cleared.append(key)

    def _settle_tried(self, row: int, key: Key) -> Result:
        turn, outcome = self._turn, self._turn.outcomes.get(row)
        existed, had_failed = bool(self.live.get(key)), key in turn.failures
        if outcome:
            self._misjudged.add(key)
            turn.versions[row] = 0
            if outcome.kind != "dropped":
                self._changes.failures.append(self._dead_letter(row, outcome))
                return Result("failed", outcome.pod, outcome.reason, existed, had_failed)
        if had_failed:
            self._changes.cleared.append(key)
        self.live[key] = turn.versions[row]
        if turn.writes.get("action", row) == "delete":
            self.recorded.pop(key, None)
            self.deleted.add(key)
            return Result("deleted", existed=True) if existed else ABSENT
        self.recorded[key] = row
        if outcome:
            return Result("dropped", outcome.pod, outcome.reason, existed)
        return UPDATED if existed else CREATED

    def _entry(self, row: int) -> Entry:
        get = self._turn.writes.get
        return Entry(self._turn.versions[row], *[get(name, row) for name in Entry._fields[1:]])

    def _dead_letter(self, row: int, outcome: Outcome) -> Failure:
        writes, entry = self._turn.writes, self._entry(row)
        return Failure(
            *self._turn.keys[row],
            pod=outcome.pod,
            error=outcome.reason,
            origin=writes.get("origin", row),
            permanent=outcome.kind == "permanent",
            content=entry.content,
            input=entry.input,
            action=writes.get("action", row),
            payload=None if writes.get("unreadable", row) else payload_of(writes, row),
            stamp=entry.stamp,
            file=entry.file,
        )
