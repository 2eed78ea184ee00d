"""Listing the inputs of a run, to find which of their files must be read."""

import logging
import posixpath
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, Protocol

from flowrt.errors import UsageError
from flowrt.runtime.gateway import Gateway
from flowrt.runtime.waves import OTHERS
from flowrt.sources.fetching import RecordStream
from flowrt.sources.history import History
from flowrt.sources.inputs import Input, make_input
from flowrt.sources.places import Passed, Stream
from flowrt.sources.scratch import Scratch
from flowrt.sources.selection import MOVE_BYTES, File, Selection
from flowrt.spec.model import FlowSpec
from flowrt.spec.schema import InputSpec

log = logging.getLogger("flowrt")


class RunningFlow(Protocol):
    spec: FlowSpec
    workspace: Path

    @property
    def gateway(self) -> Gateway: ...
    @property
    def shape(self) -> str: ...


class Survey:
    """What is known of each input. Reading adds to it, and a sync deletes by it."""

    def __init__(
        self,
        flow: RunningFlow,
        inputs: Sequence[Input],
        limit: int | None,
        history: History | None,
        wanted: Callable[[File], bool],
        skips: bool,
    ) -> None:
        self.inputs, self.scratch = inputs, Scratch()
        self._flow, self._limit, self._wanted = flow, limit, wanted
        self._past, self._history = history, history if skips else None
        self.selections: dict[str, Selection] = {}
        # The inputs that an earlier run has read.
        self.read_before: set[Input] = set()
        # By type, the files that flowrt does not read; by input, the documents it need not read.
        self.skipped: Counter[str] = Counter()
        self.settled: defaultdict[str, Counter[str]] = defaultdict(Counter)
        self.not_empty: set[str] = set()
        # Ids of the files and folders that were not read whole.
        self.doubtful: set[str] = set()
        # Noting each record's id costs time, so it is done only where something depends on it.
        first = inputs[0]
        self.notes_ids = len(inputs) > 1 or first.spec.prune or not first.place.is_single
        self.documents = self.record_bytes = 0
        self.is_listed = False

    def turn_of(self, source: Input) -> str:
        """Each input of the flow's own is read by itself, and all others together."""
        return source.name if source.name in self._flow.spec.inputs else OTHERS

    def work(self, turn: str) -> Iterator[list[Any]]:
        """What is to be read: an input's number, a kind, and what that kind needs."""
        return self.scratch.queued(f"work {turn}")

    def _queue(self, number: int, kind: str, detail: object) -> None:
        self.scratch.push(f"work {self.turn_of(self.inputs[number])}", [number, kind, detail])

    def run(self) -> None:
        found = 0
        for number, source in enumerate(self.inputs):
            if isinstance(source.place, Stream):
                self._queue(number, "stream", None)
                continue
            selection = Selection(source, self._flow.spec, self._flow.shape, self._flow.workspace)
            self.selections[source.name], file = selection, None
            if self._past and self._past.has_read(source):
                self.read_before.add(source)
            for file in selection.files(self._side_table(source)):
                if self._limit is not None and found >= self._limit:
                    break
                if isinstance(file, Passed):
                    self._pass(number, selection.id_of(file.relative), file)
                elif self._wanted(file):
                    self._plan(number, file)
                    found += file.holds == "document"
            if file is None:
                log.warning("%s has no file to read", source.name)
        self.is_listed = not any(isinstance(each.place, Stream) for each in self.inputs)

    def _pass(self, number: int, id: str, passed: Passed) -> None:
        if passed.error:
            self.doubtful.add(id)
            self._queue(number, "error", [id, passed.error])
            self.documents += 1
        else:
            self.skipped[passed.kind] += 1

    def _plan(self, number: int, file: File) -> None:
        source, history = self.inputs[number], self._history
        if file.holds == "records":
            self._plan_records(number, file)
            return
        if self.scratch.claim((source.spec.collection, file.id), file.id)[1] > 1:
            # Two inputs overlap.
            return
        self.not_empty.add(source.name)
        if history and (outcome := history.outcome(source, file)):
            self.settled[source.name][outcome] += 1
        else:
            self._queue(number, file.holds, file)
            self._note_arrival(source, file)
            self.documents += 1

    def _plan_records(self, number: int, file: File) -> None:
        source, history = self.inputs[number], self._history
        if history and self._limit is None and (counts := history.unchanged_records(source, file)):
            self.settled[source.name].update(unchanged=counts[0] - counts[1], known=counts[1])
            if counts[1]:
                self._note_known(source, file, history)
            if self.notes_ids:
                self.scratch.claim_all(history.keys_from(source, file), file.id)
        else:
            self._queue(number, file.holds, file)
            self._note_arrival(source, file)
            self.record_bytes += file.size

    def _note_arrival(self, source: Input, file: File) -> None:
        if self._past and not self._past.was_in_place(source, file):
            self.scratch.mark(f"arrived {source.name}", file.stamp[:MOVE_BYTES])

    def _note_known(self, source: Input, file: File, history: History) -> None:
        """A record file that is known to be damaged still deletes nothing."""
        key = source.spec.collection, file.id
        if history.ledger.failures_of([key]):
            self.doubtful.add(file.id)
            self.scratch.claim(key, file.id)

    def _side_table(self, source: Input) -> Callable[[str], dict[str, Any] | None]:
        if address := source.spec.tags_from:
            table = make_input("", InputSpec(source=address, id_field="path", text_fields=[]))
            selection = Selection(table, self._flow.spec, "", self._flow.workspace)
            file = next(selection.files(lambda name: None), None)
            if not isinstance(file, File) or file.holds != "records":
                raise UsageError(f"{table.name} is no table or JSON file, so it cannot give tags")
            stream = RecordStream(self._flow.gateway, table, needs_text=False)
            for line, error, path, _, _, tags, _ in filter(None, stream.of_file(file)):
                if error:
                    raise UsageError(f"{table.name}:{line}: {error}")
                path = posixpath.normpath(path.replace("\\", "/"))
                path = path.removeprefix(source.place.root_name + "/")
                self.scratch.set_side_tags(f"{source.name}/{path}", tags)
            if stream.problem:
                raise UsageError(f"{table.name}: {stream.problem.reason}")
        return lambda name: self.scratch.side_tags(f"{source.name}/{name}")
