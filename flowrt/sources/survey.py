"""Listing the inputs of a run, to find which of their files must be read."""

import itertools
import logging
import os
import posixpath
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from operator import itemgetter
from pathlib import Path
from typing import Any, Literal, NamedTuple, Protocol

from flowrt.errors import UsageError
from flowrt.runtime.gateway import Gateway
from flowrt.runtime.waves import OTHERS
from flowrt.sources.fetching import RecordStream
from flowrt.sources.history import History
from flowrt.sources.inputs import Input, make_input
from flowrt.sources.places import Feed
from flowrt.sources.scratch import Scratch, pages
from flowrt.sources.selection import MOVE_BYTES, File, Selection
from flowrt.spec.model import FlowSpec
from flowrt.spec.schema import InputSpec

log = logging.getLogger("flowrt")

Kind = Literal["document", "records", "error", "feed"]


class RunningFlow(Protocol):
    spec: FlowSpec
    workspace: Path

    @property
    def gateway(self) -> Gateway: ...
    @property
    def shape(self) -> str: ...


class Order(NamedTuple):
    """What a run is asked to do."""

    inputs: Sequence[Input]
    limit: int | None = None
    redo: bool = False
    allow_mass_delete: bool = False
    # The paths of the only files that may have changed. Then nothing is deleted.
    changed: frozenset[str] = frozenset()
    # For a retry: which files to read, whether they have changed or not.
    again: Callable[[File], bool] | None = None


class Survey:
    """What is known of each input. Reading adds to it, and a sync deletes by it."""

    def __init__(self, flow: RunningFlow, order: Order, history: History | None) -> None:
        self.flow, self.order, self.scratch = flow, order, Scratch()
        self.inputs = {source.name: source for source in order.inputs}
        self._history, self._skips = history, not (order.redo or order.again)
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
        first = order.inputs[0]
        self.notes_ids = len(order.inputs) > 1 or first.spec.prune or not first.place.is_single
        self.documents = self.record_bytes = self._found = 0
        self.is_listed = False

    def turn_of(self, source: Input) -> str:
        """Each input of the flow's own is read by itself, and all others together."""
        return source.name if source.name in self.flow.spec.inputs else OTHERS

    def work(self, turn: str) -> Iterator[tuple[Input, Kind, Any]]:
        """What is to be read: the fields of a File, an id and its error, or nothing for a feed."""
        for name, kind, details in self.scratch.queued(f"work {turn}"):
            yield from ((self.inputs[name], kind, each) for each in details)

    def _queue(self, source: Input, kind: Kind, details: Sequence[object]) -> None:
        self.scratch.push(f"work {self.turn_of(source)}", [source.name, kind, details])

    def run(self) -> None:
        for source in self.order.inputs:
            if isinstance(source.place, Feed):
                self._queue(source, "feed", [None])
                continue
            if self._history and self._history.has_read(source):
                self.read_before.add(source)
            for kind, run in itertools.groupby(self._listed(source), itemgetter(0)):
                for page in pages(map(itemgetter(1), run)):
                    self._plan(source, kind, page)
        self.is_listed = not any(isinstance(each.place, Feed) for each in self.order.inputs)

    def _listed(self, source: Input) -> Iterator[tuple[Kind, Any]]:
        selection = Selection(source, self.flow.spec, self.flow.shape, self.flow.workspace)
        self.selections[source.name], file = selection, None
        limit, changed, again = self.order.limit, self.order.changed, self.order.again
        for file in selection.files(self._side_table(source), changed):
            if limit is not None and self._found >= limit:
                break
            if isinstance(file, File):
                if again(file) if again else not changed or os.fsdecode(file.path) in changed:
                    self._found += file.holds == "document"
                    yield file.holds, file
            elif file.error:
                self.doubtful.add(id := selection.id_of(file.relative))
                yield "error", [id, file.error]
            else:
                self.skipped[file.kind] += 1
        if file is None and not changed:
            log.warning("%s has no file to read", source.name)

    def _plan(self, source: Input, kind: Kind, page: list[Any]) -> None:
        if kind == "records":
            page = [file for file in page if self._must_read_records(source, file)]
            self.record_bytes += sum(file.size for file in page)
        else:
            page = self._changed_documents(source, page) if kind == "document" else page
            self.documents += len(page)
        if page:
            self._queue(source, kind, page)

    def _changed_documents(self, source: Input, files: list[File]) -> list[File]:
        by_key = {(source.spec.collection, file.id): file for file in files}
        # Two inputs may overlap.
        if keys := self.scratch.unclaimed(by_key):
            self.not_empty.add(source.name)
        self.scratch.claim_all((*key, key[1]) for key in keys)
        if not self._history:
            return [by_key[key] for key in keys]
        ledger, settled = self._history.ledger, self.settled[source.name]
        entries, failures = ledger.entries(keys), ledger.failures_of(keys)
        changed, arrived = [], []
        for key in keys:
            file, entry, failure = by_key[key], entries.get(key), failures.get(key)
            last = failure or entry
            is_same = last and last.stamp == file.stamp and last.input == source.name
            if is_same and self._skips and (not failure or failure.permanent):
                settled["known" if failure else "unchanged"] += 1
                continue
            changed.append(file)
            if not entry or entry.stamp[:MOVE_BYTES] != file.stamp[:MOVE_BYTES]:
                arrived.append(file)
        self._note_arrivals(source, arrived)
        return changed

    def _must_read_records(self, source: Input, file: File) -> bool:
        if not (history := self._history):
            return True
        may_skip = self._skips and self.order.limit is None
        if not may_skip or not (counts := history.unchanged_records(source, file)):
            if not history.was_in_place(source, file):
                self._note_arrivals(source, [file])
            return True
        rows, known = counts
        self.settled[source.name].update(unchanged=rows - known, known=known)
        if known and history.ledger.failures_of([key := (source.spec.collection, file.id)]):
            # A record file that is known to be damaged still deletes nothing.
            self.doubtful.add(file.id)
            self.scratch.claim(key, file.id)
        if self.notes_ids:
            self.scratch.claim_all((*key, file.id) for key in history.keys_from(source, file))
        return False

    def _note_arrivals(self, source: Input, files: list[File]) -> None:
        self.scratch.mark(f"arrived {source.name}", [file.stamp[:MOVE_BYTES] for file in files])

    def has_arrived(self, source: Input, stamp: bytes) -> bool:
        """Whether a file of this size and time is new at some path, and so may only have moved."""
        return self.scratch.is_marked(f"arrived {source.name}", stamp[:MOVE_BYTES])

    def _side_table(self, source: Input) -> Callable[[str], dict[str, Any] | None]:
        if address := source.spec.tags_from:
            table = make_input("", InputSpec(source=address, id_field="path", text_fields=[]))
            selection = Selection(table, self.flow.spec, "", self.flow.workspace)
            file = next(selection.files(lambda name: None), None)
            if not isinstance(file, File) or file.holds != "records":
                raise UsageError(f"{table.name} is no table or JSON file, so it cannot give tags")
            stream = RecordStream(self.flow.gateway, table, needs_text=False)
            records = itertools.chain.from_iterable(filter(None, stream.of_file(file)))
            for line, error, path, _, _, tags, _ in records:
                if error:
                    raise UsageError(f"{table.name}:{line}: {error}")
                path = posixpath.normpath(path.replace("\\", "/"))
                path = path.removeprefix(source.place.root_name + "/")
                self.scratch.set_side_tags(f"{source.name}/{path}", tags)
            if stream.problem:
                raise UsageError(f"{table.name}: {stream.problem.reason}")
        return lambda name: self.scratch.side_tags(f"{source.name}/{name}")
