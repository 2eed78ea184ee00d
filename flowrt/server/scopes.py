"""What a request's writes may know of the documents that they would replace."""

import contextlib
import threading
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

from flowrt.document import Document, Key
from flowrt.filters import parse, passes_wholly
from flowrt.runtime.writes import Decide, Result
from flowrt.store.catalog import Catalog

Filter = Mapping[str, Any]

ABSENT = Result("absent")
OUTSIDE = Result("failed", "gateway", "its tags do not pass this token's filter")
TAKEN = Result("failed", "gateway", "this token may not write that id; choose another")
OVERLOADED = Result("failed", "gateway", "the flow is busy; send it again")


class Scope(contextlib.ExitStack):
    """One request's view, under its filter if it has one. Keep it open until the writes are done.

    It is used in the writer's thread, so no other write comes between a check and its write.
    """

    def __init__(self, workspace: Path, filter: Filter | None) -> None:
        super().__init__()
        self._workspace, self.filter = workspace, filter
        self._node = parse(filter) if filter else None
        self._lock, self._is_open = threading.Lock(), True

    @cached_property
    def _catalog(self) -> Catalog:
        return self.enter_context(Catalog(self._workspace))

    def __exit__(self, *details: Any) -> None:
        # A server that stops ends its requests before their writes.
        with self._lock:
            self._is_open = False
        super().__exit__(*details)

    def guarded(self, decide: Decide = lambda doc, held: doc, deletes: bool = False) -> Decide:
        """A decision that the filter binds. To `decide`, a hidden document is absent."""

        def guard(doc: Document, held: int | Document) -> Document | Result | None:
            if self._node is None:
                return decide(doc, held)
            if isinstance(held, Document):
                # Only the stored version has the tags that a search sees.
                return None
            is_hidden = bool(held) and not self._catalog.passes(doc.key, held, self.filter or {})
            if deletes:
                return ABSENT if is_hidden else doc
            if not isinstance(decided := decide(doc, 0 if is_hidden else held), Document):
                return decided
            if not passes_wholly(self._node, decided.tags):
                return OUTSIDE
            return TAKEN if is_hidden else decided

        def while_open(doc: Document, held: int | Document) -> Document | Result | None:
            with self._lock:
                return guard(doc, held) if self._is_open else OVERLOADED

        return while_open

    def stored(self, key: Key, version: int, kind: str, media: bool = False) -> Document | None:
        return self._catalog.stored(key, version, kind, media)
