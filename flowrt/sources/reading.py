"""Inputs as a stream of writes, in order."""

import itertools
import sys
import uuid
from collections.abc import Iterator
from operator import itemgetter

from flowrt.document import Outcome
from flowrt.runtime.writes import Write, afresh
from flowrt.sources.fetching import RecordStream, parse_documents
from flowrt.sources.history import History
from flowrt.sources.inputs import Input
from flowrt.sources.intake import Flowing, Intake
from flowrt.sources.places import Feed
from flowrt.sources.selection import File
from flowrt.sources.survey import Order, RunningFlow, Survey


class Reading:
    """Iterate it once. With a `history`, it leaves out files that have not changed.

    It first surveys every input, and then parses the files in workers.
    """

    def __init__(self, flow: RunningFlow, order: Order, history: History | None = None) -> None:
        self.survey = Survey(flow, order, history)
        self.skipped, self.settled = self.survey.skipped, self.survey.settled
        self._flow, self._order = flow, order
        self._intakes = {source: Intake(source, self.survey) for source in order.inputs}
        self._redo = uuid.uuid4().bytes if order.redo else None
        self._records_read = self._bytes_read = 0
        self._streams: set[RecordStream] = set()
        self._has_begun = False
        self._left = sys.maxsize if order.limit is None else order.limit
        self.turns = list(dict.fromkeys(map(self.survey.turn_of, order.inputs)))
        self._unread = set(self.turns)

    @property
    def is_complete(self) -> bool:
        return self._order.limit is None and not self._order.changed and not self._unread

    @property
    def expected(self) -> int | None:
        """An estimate of the number of writes, for a progress display."""
        records, size = self._records_read, self._bytes_read
        for stream in self._streams.copy():
            records, size = records + stream.parsed, size + stream.offset
        if not self.survey.is_listed or (self.survey.record_bytes and not size):
            return self._order.limit
        total = self.survey.documents + round(records * self.survey.record_bytes / max(size, 1))
        return min(total, self._order.limit or total)

    def __iter__(self) -> Iterator[Write]:
        return itertools.chain.from_iterable(self.bursts())

    def bursts(self, turn: str | None = None) -> Iterator[Iterator[Write]]:
        """The writes in runs, each of which ends where the source has nothing more at hand."""
        writes = itertools.chain(*map(self._limited, self.turns if turn is None else [turn]))
        for first in writes:
            if first:
                yield itertools.chain([first], iter(lambda: next(writes, None), None))

    def _limited(self, turn: str) -> Flowing:
        self.begin()
        writes = self._read(turn)
        while self._left > 0:
            try:
                write = next(writes)
            except StopIteration:
                self._unread.discard(turn)
                return
            self._left -= write is not None
            yield afresh(write, self._redo) if write and self._redo else write

    def begin(self) -> None:
        if not self._has_begun:
            self._has_begun = True
            self.survey.run()
            self._left -= sum(counts.total() for counts in self.settled.values())

    def _read(self, turn: str) -> Flowing:
        for kind, run in itertools.groupby(self.survey.work(turn), itemgetter(1)):
            if kind == "document":
                yield from self._documents((source, File(*file)) for source, _, file in run)
                continue
            for source, _, detail in run:
                intake = self._intakes[source]
                if isinstance(source.place, Feed):
                    yield from source.place.writes(intake)
                elif kind == "records":
                    yield from self._record_file(source, File(*detail))
                else:
                    id, error = detail
                    yield intake.unreadable(id, Outcome("failed", error, "read"))

    def _documents(self, files: Iterator[tuple[Input, File]]) -> Flowing:
        for parsed in parse_documents(self._flow.gateway, files):
            yield parsed and self._intakes[parsed[0]].document(parsed[1], parsed[2])

    def _record_file(self, source: Input, file: File) -> Flowing:
        intake = self._intakes[source]
        self._streams.add(stream := intake.stream())
        yield from intake.record_file(file, stream)
        self._streams.remove(stream)
        self._records_read += stream.parsed
        self._bytes_read += file.size
        self.survey.scratch.push("read", [source.name, file, stream.parsed + bool(stream.problem)])

    def record_files(self) -> Iterator[tuple[Input, File, int]]:
        """Those that have been read, each with its number of rows."""
        for name, file, rows in self.survey.scratch.queued("read"):
            yield self.survey.inputs[name], File(*file), rows
