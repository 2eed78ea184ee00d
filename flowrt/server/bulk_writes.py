"""`_bulk` actions as writes."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from flowrt.document import Document
from flowrt.runtime.writes import Result, Writes
from flowrt.server.bulk_actions import Actions
from flowrt.server.scopes import Scope
from flowrt.sources.records import Layout

Source = dict[str, Any]

EXISTS = Result("failed", "gateway", "the document already exists")
MISSING = Result("failed", "gateway", "there is no document to update")
NOT_KEPT = Result("failed", "gateway", "an update needs a flow with a DocumentIndexer; use `index`")


class Translation:
    def __init__(self, scope: Scope, layouts: Mapping[str, Layout], keeps_as_given: bool) -> None:
        """`layouts` say, for some collections, which fields are the text.

        `keeps_as_given` is whether the flow stores documents before any pod has changed them.
        """
        self._scope, self._layouts, self._keeps_as_given = scope, layouts, keeps_as_given

    def writes(self, actions: Actions) -> Writes:
        """One for each action that has no problem."""
        verbs, collections, ids, contents, problems = actions
        columns: dict[str, list[Any]] = {"collection": collections, "id": ids, "verb": verbs}
        writes = Writes(len(ids), columns | {"tags": contents.copy()})
        if problems:
            writes = writes.take([row for row in range(len(ids)) if row not in problems])
        verbs = writes.columns.pop("verb")
        layouts, has_filter = self._layouts, bool(self._scope.filter)
        conditions = {
            "index": self._scope.guarded() if has_filter else None,
            "create": self._scope.guarded(lambda doc, held: EXISTS if held else doc),
            "delete": self._scope.guarded(deletes=True) if has_filter else None,
        }
        rows = zip(range(writes.size), verbs, writes.column("collection"), writes.column("tags"))
        for row, verb, collection, source in rows:
            if verb == "update":
                # Until the writer decides, the document only gives its key.
                writes.set("tags", row, {})
                writes.set("decide", row, self._scope.guarded(partial(self._update, source)))
                continue
            if decide := conditions[verb]:
                writes.set("decide", row, decide)
            if verb == "delete":
                writes.set("action", row, "delete")
            elif "text" in source or "title" in source or collection in layouts:
                for name, value in self._fields(collection, source).items():
                    writes.set(name, row, value)
        return writes

    def _fields(self, collection: str, source: Source) -> dict[str, Any]:
        if layout := self._layouts.get(collection):
            text = layout.record(0, source, {}).text
        elif "text" in source or "title" in source:
            text = "\n".join(filter(None, (_words(source, "title"), _words(source, "text"))))
            if _words(source, "text"):
                source = {name: value for name, value in source.items() if name != "text"}
        else:
            return {"tags": source}
        return {"text": text, "mime_type": "text/plain", "tags": source}

    def _document(self, collection: str, id: str, source: Source) -> Document:
        return Document(id=id, collection=collection, **self._fields(collection, source))

    def _update(
        self, content: Source, doc: Document, held: int | Document
    ) -> Document | Result | None:
        if isinstance(held, Document):
            return self._updated(held, content["doc"]) if self._keeps_as_given else None
        if held:
            old = self._scope.stored(doc.key, held, "documents", media=True)
            return self._updated(old, content["doc"]) if old else NOT_KEPT
        source = content["doc"] if content.get("doc_as_upsert") else content.get("upsert")
        return MISSING if source is None else self._document(*doc.key, source)

    def _updated(self, old: Document, patch: Source) -> Document:
        title = _words(old.tags, "title")
        body = "" if old.text == title else old.text.removeprefix(title and f"{title}\n")
        has_layout = old.collection in self._layouts
        source = {"text": body} | old.tags if body and not has_layout else old.tags
        before, after = (self._document(*old.key, each) for each in (source, merged(source, patch)))
        if after.text == before.text:
            # A document that came another way keeps the text that it came with.
            tags = {name: patch[name] for name in patch if name in after.tags}
            return old.copy(tags=merged(old.tags, tags), version=0)
        mime_type = old.mime_type or after.mime_type
        return after.copy(uri=old.uri, blob=old.blob, mime_type=mime_type)


def _words(source: Source, name: str) -> str:
    value = source.get(name)
    return value if isinstance(value, str) else ""


def merged(source: Source, patch: Source) -> Source:
    """Objects merge field by field. Any other value replaces the old one."""
    result = dict(source)
    for name, value in patch.items():
        old = result.get(name)
        are_objects = isinstance(old, dict) and isinstance(value, dict)
        result[name] = merged(result[name], value) if are_objects else value
    return result
