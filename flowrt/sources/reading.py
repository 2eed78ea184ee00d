"""Inputs as a stream of writes, in order."""

import itertools
import sys
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext
from typing import Any

from flowrt.document import CELLS, Document, Outcome
from flowrt.errors import UsageError
from flowrt.runtime.planner import is_encoder
from flowrt.runtime.writes import Write, afresh
from flowrt.sources.fetching import RecordStream, parse_documents
from flowrt.sources.history import History
from flowrt.sources.inputs import Input
from flowrt.sources.places import Stream
from flowrt.sources.search_index import SearchIndex
from flowrt.sources.selection import File
from flowrt.sources.survey import RunningFlow, Survey

__all__ = ["Reading", "RunningFlow"]

# None stands where the source is about to wait.
Flowing = Iterator[Write | None]


class Reading:
    """Iterate it once. With a `history` and `skips`, it leaves out files that have not changed.

    It first surveys every input, and then parses the files in workers.
    """

    def __init__(
        self,
        flow: RunningFlow,
        inputs: Sequence[Input],
        limit: int | None = None,
        history: History | None = None,
        wanted: Callable[[File], bool] = lambda file: True,
        skips: bool = True,
        redo: bool = False,
    ) -> None:
        self.survey = Survey(flow, inputs, limit, history, wanted, skips and not redo)
        self.inputs, self.scratch = inputs, self.survey.scratch
        self.skipped, self.settled = self.survey.skipped, self.survey.settled
        self._flow, self._limit = flow, limit
        self._redo = uuid.uuid4().bytes if redo else None
        self._records_read = self._bytes_read = 0
        self._streams: set[RecordStream] = set()
        self._has_begun = False
        self._left = sys.maxsize if limit is None else limit
        self.turns = list(dict.fromkeys(map(self.survey.turn_of, inputs)))
        self._unread = set(self.turns)

    @property
    def is_complete(self) -> bool:
        return self._limit is None and not self._unread

    @property
    def expected(self) -> int | None:
        """An estimate of the number of writes, for a progress display."""
        records, size = self._records_read, self._bytes_read
        for stream in self._streams.copy():
            records, size = records + stream.parsed, size + stream.offset
        if not self.survey.is_listed or (self.survey.record_bytes and not size):
            return self._limit
        total = self.survey.documents + round(records * self.survey.record_bytes / max(size, 1))
        return min(total, self._limit or total)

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
        for kind, run in itertools.groupby(self.survey.work(turn), lambda x: x[1]):
            if kind == "document":
                yield from self._parse((self.inputs[n], File(*file)) for n, _, file in run)
                continue
            for number, _, detail in run:
                source = self.inputs[number]
                if kind == "records":
                    yield from self._record_file(number, File(*detail))
                elif isinstance(index := source.place, SearchIndex):
                    needs_text, claim = self._wishes(source)[0], self.scratch.claim
                    yield from index.writes(source.name, source.spec, needs_text, claim)
                elif kind == "stream":
                    yield from self._pipe(source)
                else:
                    id, error = detail
                    yield self._unreadable(source, id, Outcome("failed", error, "read"))

    def _unreadable(
        self, source: Input, id: str, outcome: Outcome, stamp: bytes = b"", file: str = ""
    ) -> Write:
        doc = Document(id=id, collection=source.spec.collection, text=stamp.hex())
        self.scratch.claim(doc.key, id)
        return Write(doc, "index", source.name, id, outcome, stamp, file)

    def _parse(self, files: Iterable[tuple[Input, File]]) -> Flowing:
        for parsed in parse_documents(self._flow.gateway, files):
            if parsed is None:
                yield None
                continue
            source, file, doc = parsed
            if isinstance(doc, Outcome):
                yield self._unreadable(source, file.id, doc, file.stamp)
            elif refused := doc.parameters.get("refused"):
                outcome = Outcome("permanent", refused[0], "read")
                write = self._unreadable(source, file.id, outcome, file.stamp)
                # The failure stays known while the content and its reader do, whatever the stamp.
                by = file.reader is not None and self._flow.spec.readers[file.reader].executor
                write.doc.text = repr([refused[1], source.spec.encoding, by and by.fingerprint])
                yield write
            else:
                doc.tags |= file.side_tags or {}
                doc.id, doc.collection = file.id, source.spec.collection
                yield Write(doc, "index", source.name, file.id, None, file.stamp)

    def _wishes(self, source: Input) -> tuple[bool, bool]:
        """Whether an input's pods need text, and whether they need the columns as written."""
        pods = [pod for pod in self._flow.spec.pods if pod.takes(source.spec.collection)]
        classes = {pod.executor.cls for pod in pods if pod.executor}
        needs_text = any(map(is_encoder, pods)) or any(
            getattr(cls, "holds", "") == "chunks" for cls in classes
        )
        keeps_columns = any(getattr(cls, "sends_rows", False) for cls in classes)
        return needs_text, keeps_columns

    def _record_stream(self, source: Input) -> RecordStream:
        return RecordStream(self._flow.gateway, source, *self._wishes(source))

    def _record_file(self, number: int, file: File) -> Flowing:
        source = self.inputs[number]
        self._streams.add(stream := self._record_stream(source))
        records = stream.of_file(file)
        if source in self.survey.read_before and self._limit is None:
            records = self._last_of_each_id(source, file, records)
        yield from self._records(source, records, file.id, file.stamp, file.side_tags)
        self._streams.remove(stream)
        self._records_read += stream.parsed
        self._bytes_read += file.size
        if problem := stream.problem:
            if stream.is_misfit and source.place.is_single:
                raise UsageError(f"{file.id}: {problem.reason}")
            self.survey.doubtful.add(file.id)
            yield self._unreadable(source, file.id, problem, file.stamp, file.id)
        self.scratch.push("read", [number, file, stream.parsed + bool(problem)])

    def _last_of_each_id(
        self, source: Input, file: File, records: Iterator[list[Any] | None]
    ) -> Iterator[list[Any] | None]:
        """A row that a later one replaces would count as a change each time, and so would that."""
        ahead = enumerate(filter(None, self._record_stream(source).of_file(file)))
        ids = ((n, id) for n, (_, error, id, has_id, *_) in ahead if has_id and not error)
        kind, positions = f"superseded {source.name} {file.id}", itertools.count()
        has_any = self.scratch.mark_superseded(kind, ids)
        for record in records:
            if has_any and record and self.scratch.is_marked(kind, next(positions)):
                self.settled[source.name]["unchanged"] += 1
            else:
                yield record

    def _pipe(self, source: Input) -> Flowing:
        assert isinstance(source.place, Stream)
        stream, path = self._record_stream(source), source.place.path
        with open(path, "rb") if path else nullcontext(sys.stdin.buffer) as pipe:
            yield from self._records(source, stream.of_pipe(pipe.fileno()), source.name, b"", None)
        if stream.problem:
            self.survey.doubtful.add(source.name)
            yield self._unreadable(source, source.name, stream.problem, b"", source.name)

    def _records(
        self,
        source: Input,
        records: Iterable[list[Any] | None],
        file: str,
        stamp: bytes,
        side_tags: dict[str, Any] | None,
    ) -> Flowing:
        collection, claim = source.spec.collection, self.scratch.claim
        for record in records:
            if record is None:
                yield None
                continue
            line, error, id, has_id, text, tags, cells = record
            origin = f"{file}:{line}"
            if not has_id:
                id = self._unused_id(source, file, id)
            elif not error and self.survey.notes_ids:
                if (first := claim((collection, id), file)[0]) != file:
                    error = f"the id {id!r} is in {first} too, and that one is kept"
            elif error:
                # The damaged line may hold a record that is still wanted.
                self.survey.doubtful.add(file)
            if error:
                outcome = Outcome("failed", error, "read")
                yield self._unreadable(source, origin, outcome, stamp, file)
                continue
            self.survey.not_empty.add(source.name)
            tags = side_tags | tags if side_tags else tags
            doc = Document(
                id=id, collection=collection, text=text, mime_type="text/plain", tags=tags
            )
            if cells:
                doc.parameters = {CELLS: cells}
            yield Write(doc, "index", source.name, origin, None, stamp, file)

    def _unused_id(self, source: Input, file: str, made: str) -> str:
        """Equal rows are still two rows. In a folder, no file's ids depend on another file."""
        if not source.place.is_single:
            made = f"{file}#{made}"
        collection, claim = source.spec.collection, self.scratch.claim
        while (times := claim((collection, made), file)[1]) > 1:
            if claim((collection, f"{made}-{times}"), file)[1] == 1:
                return f"{made}-{times}"
        return made

    def record_files(self) -> Iterator[tuple[Input, File, int]]:
        """Those that have been read, each with its number of rows."""
        for number, file, rows in self.scratch.queued("read"):
            yield self.inputs[number], File(*file), rows
