"""What a sync would change, found without writing."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Literal

from flowrt.runtime.contents import Hasher
from flowrt.runtime.writes import Write
from flowrt.store.ledger import Ledger

Change = Literal["add", "update", "delete", "fail", "unchanged", "known"]


def changes(
    bursts: Iterable[Iterable[Write]], ledger: Ledger | None, shape: str, redo: bool
) -> Iterator[tuple[Change, Write]]:
    """No pod runs, so a document that one would drop or fail counts as added or updated."""
    content_hash = Hasher(shape).hash_of
    for write in itertools.chain.from_iterable(bursts):
        key = write.doc.key
        entry = ledger and ledger.entries([key]).get(key)
        failure = ledger and ledger.failures_of([key]).get(key)
        content = None if redo else content_hash(write.doc)
        if write.action != "index":
            if write.action == "delete" and entry and entry.version:
                yield "delete", write
        elif failure and failure.permanent and failure.content == content:
            yield "known", write
        elif write.unreadable and write.unreadable.kind != "dropped":
            yield "fail", write
        elif entry and entry.content == content:
            yield "unchanged", write
        else:
            yield "update" if entry and entry.version else "add", write
