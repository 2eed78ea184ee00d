"""`_bulk` actions as writes, and their results as OpenSearch's items."""

import contextlib
import threading
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from flowrt.document import Document, Key, owner
from flowrt.filters import matches
from flowrt.runtime.writes import Result, Write
from flowrt.server import stored
from flowrt.server.bulk_actions import ILLEGAL, Action, Problem
from flowrt.sources.records import Layout
from flowrt.store.catalog import Catalog

Source = dict[str, Any]

_PROBLEMS: dict[Result, Problem] = {}


def _refusal(status: int, type: str, reason: str) -> Result:
    result = Result("failed", "gateway", reason)
    _PROBLEMS[result] = Problem(status, type, reason)
    return result


_EXISTS = _refusal(409, "version_conflict_engine_exception", "the document already exists")
_MISSING = _refusal(404, "document_missing_exception", "there is no document to update")
_NOT_KEPT = _refusal(400, ILLEGAL, "an update needs a flow with a DocumentIndexer; use `index`")
_OUTSIDE = _refusal(403, "security_exception", "its fields do not pass this token's filter")
_TAKEN = _refusal(403, "security_exception", "this token may not write that id; choose another")
OVERLOADED = _refusal(429, "rejected_execution_exception", "the flow is busy; send it again")


class Translation(contextlib.ExitStack):
    """One request's writes. Keep it open until they are done: the writer calls back into it."""

    def __init__(
        self, workspace: Path, layouts: Mapping[str, Layout], scope: stored.Filter | None
    ) -> None:
        """`layouts` say, for some collections, which fields are the text."""
        super().__init__()
        self._workspace, self._layouts, self._scope = workspace, layouts, scope
        self._lock, self._is_open = threading.Lock(), True

    def writes(self, actions: Sequence[Action]) -> list[Write]:
        """One for each action that has no problem."""
        if self._scope or any(action[0] == "update" for action in actions):
            self._catalog = self.enter_context(Catalog(self._workspace))
            self.callback(self._end)
        writes = []
        for verb, collection, id, content in actions:
            if content is None:
                write = Write(Document(id=id, collection=collection), "delete")
            elif isinstance(content, Problem):
                continue
            elif verb == "update":
                # Until the writer decides, the document only gives its key and its weight.
                write = Write(Document(id=id, collection=collection, tags=content["doc"]))
            else:
                write = Write(self._document(collection, id, content))
            if self._scope or verb in ("create", "update"):
                write.decide = partial(self._decide_if_open, verb, write.doc, content or {})
            writes.append(write)
        return writes

    def _document(self, collection: str, id: str, source: Source) -> Document:
        if layout := self._layouts.get(collection):
            text = layout.record(0, source, {}).text
        elif "text" in source or "title" in source:
            text = "\n".join(filter(None, (_words(source, "title"), _words(source, "text"))))
            if _words(source, "text"):
                source = {name: value for name, value in source.items() if name != "text"}
        else:
            return Document(id=id, collection=collection, tags=source)
        return Document(
            id=id, collection=collection, text=text, mime_type="text/plain", tags=source
        )

    def _end(self) -> None:
        """A server that stops ends its requests before their writes."""
        with self._lock:
            self._is_open = False

    def _decide_if_open(self, *arguments: Any) -> Document | Result:
        with self._lock:
            return self._decide(*arguments) if self._is_open else OVERLOADED

    def _decide(self, verb: str, doc: Document, content: Source, version: int) -> Document | Result:
        key, scope = doc.key, self._scope
        is_hidden = bool(scope and version and stored.hidden(self._catalog, [key], scope))
        if verb == "delete":
            return Result("absent") if is_hidden else doc
        if verb == "update" and version and not is_hidden:
            if not (old := self._stored(key, version)):
                return _NOT_KEPT
            doc = self._updated(old, content["doc"])
        elif verb == "update":
            source = content["doc"] if content.get("doc_as_upsert") else content.get("upsert")
            if source is None:
                return _MISSING
            doc = self._document(*key, source)
        if scope and not matches(scope, doc.tags):
            return _OUTSIDE
        if is_hidden:
            return _TAKEN
        return _EXISTS if verb == "create" and version else doc

    def _stored(self, key: Key, version: int) -> Document | None:
        if not (shards := self._catalog.shards_holding("documents")):
            return None
        return shards[owner(key, len(shards))].documents([version], media=True).get(version)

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


_SHARDS = {"total": 1, "successful": 1, "failed": 0}
_DONE = {
    "indexed": (200, "updated"),
    "unchanged": (200, "updated"),
    "dropped": (200, "noop"),
    "deleted": (200, "deleted"),
    "absent": (404, "not_found"),
}


def reply(actions: Sequence[Action], results: Sequence[Result]) -> dict[str, Any]:
    items, errors, ends = [], False, iter(results)
    for verb, collection, id, content in actions:
        end = content if isinstance(content, Problem) else next(ends)
        item: dict[str, Any]
        if isinstance(end, Result) and end.status in _DONE:
            status, word = _DONE[end.status]
            if end.status == "indexed" and not end.existed:
                status, word = 201, "created"
            elif verb == "update" and end.status == "unchanged":
                word = (
                    "noop" if isinstance(content, dict) and content.get("detect_noop", 1) else word
                )
            item = {
                "_index": collection, "_id": id, "result": word, "_shards": _SHARDS,
                "status": status,
            }  # fmt: skip
        else:
            errors, (status, type, reason) = True, _problem(end)
            error = {"type": type, "reason": reason}
            item = {"_index": collection, "_id": id, "status": status, "error": error}
        items.append({verb: item})
    return {"errors": errors, "items": items}


def _problem(end: Result | Problem) -> Problem:
    if isinstance(end, Problem):
        return end
    return _PROBLEMS.get(end) or Problem(400, "flow_exception", f"{end.pod}: {end.error}")
