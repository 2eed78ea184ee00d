"""Dead letters as writes again, by input and in the order in which they failed."""

import contextlib
from collections import defaultdict
from collections.abc import Iterable, Iterator

from flowrt.document import Document, Key, Outcome
from flowrt.errors import UsageError
from flowrt.runtime.contents import document_of
from flowrt.runtime.waves import OTHERS
from flowrt.runtime.writes import Write
from flowrt.sources.history import LOST_QUERY, History
from flowrt.sources.inputs import Input, make_input
from flowrt.sources.places import Feed
from flowrt.sources.preview import changes
from flowrt.sources.reading import Reading
from flowrt.sources.survey import Order, RunningFlow
from flowrt.store.ledger import Failure, Ledger

_NOT_RETRIED = " (not retried: "


class Retry:
    """Make it under the writer's lock, so that no dead letter overwrites a newer write."""

    def __init__(self, flow: RunningFlow, ledger: Ledger) -> None:
        self._flow, self._db = flow, ledger.db
        declared = flow.spec.inputs
        by_collection = {spec.collection: name for name, spec in declared.items() if spec.pods}
        self._letters: dict[tuple[str, bool], list[tuple[str, str]]] = {}
        sql = "SELECT input, action = 'delete', collection, id FROM failures ORDER BY rowid"
        for name, deletes, collection, id in self._db.stream(sql):
            owner = name if name in declared else by_collection.get(collection, OTHERS)
            self._letters.setdefault((owner, bool(deletes)), []).append((collection, id))

    @property
    def names(self) -> set[str]:
        return {name for name, _ in self._letters}

    def writes(self, name: str) -> list[Iterator[Write]]:
        return [self._again(name, deletes=False)]

    def removals(self, name: str) -> list[Iterator[Write]]:
        return [self._again(name, deletes=True)]

    def _again(self, name: str, deletes: bool) -> Iterator[Write]:
        unread = []
        sql = "SELECT * FROM failures WHERE collection = ? AND id = ?"
        for key in self._letters.get((name, deletes), ()):
            for each in map(Failure._make, self._db.rows(sql, *key)):
                if doc := document_of(each):
                    write = Write(doc, "delete" if deletes else "index", each.input, each.origin)
                    write.stamp, write.file = each.stamp, each.file
                    yield write
                else:
                    unread.append(each)
        if unread:
            yield from reread(self._flow, unread)


def reread(flow: RunningFlow, failures: Iterable[Failure]) -> Iterator[Write]:
    """Settles failures that hold no document: with what their source now gives, or as failed.

    Of a record file, only the rows that differ from the index are given.
    """
    by_input: defaultdict[str, list[Failure]] = defaultdict(list)
    for failure in failures:
        by_input[failure.input].append(failure)
    with contextlib.closing(Ledger(flow.workspace)) as ledger:
        for name, group in by_input.items():
            left = {(each.collection, each.id): each for each in group}
            try:
                yield from _read_again(flow, _input(flow, ledger, name), ledger, left)
            except UsageError as error:
                yield from (_failed_again(each, str(error)) for each in left.values())


def _input(flow: RunningFlow, ledger: Ledger, name: str) -> Input:
    if spec := History(ledger).spec_of(name):
        # Only the flow has the secrets that a URL needs.
        declared = flow.spec.inputs.get(name)
        if declared and "://" in declared.source and "://" in spec.source:
            spec = spec.model_copy(update={"source": declared.source})
        if spec.source.endswith(LOST_QUERY):
            raise UsageError("its URL's query is not stored; index that URL again")
        source = make_input("", spec)
        if not isinstance(source.place, Feed):
            return source if source.name == name else make_input(name, spec)
    raise UsageError("its source cannot be read again; send it anew")


def _read_again(
    flow: RunningFlow, source: Input, ledger: Ledger, left: dict[Key, Failure]
) -> Iterator[Write]:
    """It takes each failure out of `left` as it settles it."""
    files = {each.file or each.id for each in left.values()}
    # A failure with no stamp is that of a folder.
    folders = tuple(f"{each.id}/" for each in left.values() if not each.stamp)
    order = Order([source], again=lambda file: file.id in files or file.id.startswith(folders))
    reading = Reading(flow, order, History(ledger))
    for change, write in changes(reading.bursts(), ledger, flow.shape, redo=False):
        if left.pop(write.doc.key, None) or change in ("add", "update", "fail"):
            yield write
    while left:
        (collection, id), _ = left.popitem()
        yield Write(Document(id=id, collection=collection), "forget", source.name)


def _failed_again(failure: Failure, why: str) -> Write:
    first = failure.error.partition(_NOT_RETRIED)[0]
    outcome = Outcome("failed", f"{first}{_NOT_RETRIED}{why})", failure.pod)
    doc = Document(id=failure.id, collection=failure.collection)
    return Write(doc, "index", failure.input, failure.origin, outcome, failure.stamp, failure.file)
