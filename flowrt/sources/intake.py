"""From what one input gives, be it files, lines or objects, to writes."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

from flowrt.document import CELLS, Document, Key, Outcome
from flowrt.errors import UsageError
from flowrt.runtime.planner import is_encoder
from flowrt.runtime.writes import Write
from flowrt.sources.fetching import Parts, RecordStream
from flowrt.sources.inputs import Input
from flowrt.sources.selection import File
from flowrt.sources.survey import Survey

# None stands where the source is about to wait.
Flowing = Iterator[Write | None]


class Intake:
    """It notes in the survey each key that it gives, and what could not be read whole."""

    def __init__(self, source: Input, survey: Survey) -> None:
        self.name, self.spec = source.name, source.spec
        self._source, self._survey, self._scratch = source, survey, survey.scratch
        pods = [pod for pod in survey.flow.spec.pods if pod.takes(self.spec.collection)]
        self.needs_text = any(is_encoder(pod) or pod.holds == "chunks" for pod in pods)
        self._keeps_columns = any(pod.executor and pod.executor.cls.sends_rows for pod in pods)

    def unreadable(self, id: str, outcome: Outcome, stamp: bytes = b"", file: str = "") -> Write:
        doc = Document(id=id, collection=self.spec.collection, text=stamp.hex())
        self._scratch.claim(doc.key, id)
        return Write(doc, "index", self.name, id, outcome, stamp, file)

    def clash(self, key: Key, file: str) -> str:
        """An error, if another file of this run has given the key."""
        first = self._scratch.claim(key, file)[0]
        return f"the id {key[1]!r} is in {first} too, and that one is kept" if first != file else ""

    def document(self, file: File, parsed: Document | Outcome) -> Write:
        if isinstance(parsed, Outcome):
            return self.unreadable(file.id, parsed, file.stamp)
        if refused := parsed.parameters.get("refused"):
            reason, checksum = refused
            write = self.unreadable(file.id, Outcome("permanent", reason, "read"), file.stamp)
            # The failure stays known while the content and its reader do, whatever the stamp.
            by = file.reader is not None and self._survey.flow.spec.readers[file.reader].executor
            write.doc.text = repr([checksum, self.spec.encoding, by and by.fingerprint])
            return write
        parsed.tags |= file.side_tags or {}
        parsed.id, parsed.collection = file.id, self.spec.collection
        return Write(parsed, "index", self.name, file.id, None, file.stamp)

    def stream(self) -> RecordStream:
        gateway = self._survey.flow.gateway
        return RecordStream(gateway, self._source, self.needs_text, self._keeps_columns)

    def record_file(self, file: File, stream: RecordStream) -> Flowing:
        parts = stream.of_file(file)
        if self._source in self._survey.read_before and self._survey.order.limit is None:
            parts = self._last_of_each_id(file, parts)
        yield from self._records(parts, file.id, file.stamp, file.side_tags)
        if stream.problem and stream.is_misfit and self._source.place.is_single:
            raise UsageError(f"{file.id}: {stream.problem.reason}")
        yield from self._unfinished(stream, file.id, file.stamp)

    def json_lines(self, runs: Iterable[list[bytes | None] | None]) -> Flowing:
        """None stands before a wait, and within a run for a line that is too long."""
        stream = self.stream()
        yield from self._records(stream.of_lines(runs), self.name)
        yield from self._unfinished(stream, self.name)

    def objects(self, values: Iterable[dict[str, Any]]) -> Flowing:
        """Each is read as an object in a JSON file would be."""
        from flowrt.sources.records import Layout, from_objects

        layout = Layout(self.spec, self.needs_text, self._keeps_columns)
        records = from_objects(enumerate(values, 1), layout)
        return self._records(([each] for each in records), self.name)

    def _unfinished(self, stream: RecordStream, file: str, stamp: bytes = b"") -> Flowing:
        if stream.problem:
            self._survey.doubtful.add(file)
            yield self.unreadable(file, stream.problem, stamp, file)

    def _last_of_each_id(self, file: File, parts: Parts) -> Parts:
        """A row that a later one replaces would count as a change each time, and so would that."""
        scratch, name = self._scratch, f"rows {self.name} {file.id}"

        def ids() -> Iterator[str | None]:
            for part in filter(None, parts):
                scratch.push(name, part)
                yield from (
                    id if has_id and not error else None for _, error, id, has_id, *_ in part
                )

        has_any, positions = scratch.mark_superseded(name, ids()), itertools.count()
        for part in scratch.queued(name):
            kept = [
                each for each in part if not (has_any and scratch.is_marked(name, next(positions)))
            ]
            self._survey.settled[self.name]["unchanged"] += len(part) - len(kept)
            yield kept
        scratch.clear(name)

    def _records(
        self, parts: Parts, file: str, stamp: bytes = b"", side_tags: dict[str, Any] | None = None
    ) -> Flowing:
        survey, collection = self._survey, self.spec.collection
        for part in parts:
            if part is None:
                yield None
            for line, error, id, has_id, text, tags, cells in part or ():
                origin = f"{file}:{line}"
                if error:
                    # The damaged line may hold a record that is still wanted.
                    survey.doubtful.add(file)
                elif not has_id:
                    id = self._unused_id(file, id)
                elif survey.notes_ids:
                    error = self.clash((collection, id), file)
                if error:
                    yield self.unreadable(origin, Outcome("failed", error, "read"), stamp, file)
                    continue
                survey.not_empty.add(self.name)
                tags = side_tags | tags if side_tags else tags
                doc = Document(
                    id=id, collection=collection, text=text, mime_type="text/plain", tags=tags
                )
                if cells:
                    doc.parameters = {CELLS: cells}
                yield Write(doc, "index", self.name, origin, None, stamp, file)

    def _unused_id(self, file: str, made: str) -> str:
        """Equal rows are still two rows. In a folder, no file's ids depend on another file."""
        if not self._source.place.is_single:
            made = f"{file}#{made}"
        collection, claim = self.spec.collection, self._scratch.claim
        while (times := claim((collection, made), file)[1]) > 1:
            if claim((collection, f"{made}-{times}"), file)[1] == 1:
                return f"{made}-{times}"
        return made
