"""Dead letters as writes again, by input and in the order in which they failed."""

from collections.abc import Iterator

from flowrt.runtime.contents import document_of
from flowrt.runtime.waves import OTHERS
from flowrt.runtime.writes import Write
from flowrt.sources.reading import RunningFlow
from flowrt.sources.rereading import reread
from flowrt.store.ledger import Failure, Ledger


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
