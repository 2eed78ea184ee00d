"""A pod's `cache`: what its executor did to one document is done again to any with equal fields."""

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import xxhash

from flowrt import codec
from flowrt.batch import Batch
from flowrt.document import FIELDS, Document
from flowrt.errors import FatalError
from flowrt.executor import Context
from flowrt.runtime.batching import Job
from flowrt.store.shelf import Shelf
from flowrt.transport import frames

# Fields that an executor can change without assigning to them.
_MUTABLE = ("blob", "embedding", "chunks", "matches")


class PodCache:
    def __init__(self, context: Context) -> None:
        self._fields = [name.split(".") for name in context.cache]
        folder = Path(context.cache_folder or context.workspace)
        try:
            if not folder.exists():
                folder.mkdir(0o700, parents=True, exist_ok=True)
                (folder / ".gitignore").write_text("*\n")
            self._shelf = Shelf(folder / f"{context.fingerprint or context.pod}.db")
        except OSError as error:
            raise FatalError(
                f"{context.pod} cannot keep its `cache` in {folder}: {error.strerror}. "
                "Set FLOWRT_CACHE to a folder that you can write to."
            ) from error

    def close(self) -> None:
        self._shelf.close()

    def wrap(
        self, docs: list[Document], job: Job, redone: Collection[Document]
    ) -> tuple[list[Document], Job]:
        """Serve what is known. Returns one document for each unknown key, and the job for them."""
        alike: dict[bytes, list[Document]] = {}
        unkeyed = []
        for doc in docs:
            if key := self._key(doc):
                alike.setdefault(key, []).append(doc)
            else:
                unkeyed.append(doc)
        asked = [key for key, group in alike.items() if not any(doc in redone for doc in group)]
        for key, change in self._shelf.get(asked).items():
            for doc in alike.pop(key):
                _apply(change, doc)
        keys = {group[0]: key for key, group in alike.items()}

        async def run_and_keep(batch: list[Document]) -> None:
            watched = {doc: _Watched(doc) for doc in batch if doc in keys}
            await job([watched.get(doc, doc) for doc in batch])
            changes = {}
            for doc, result in watched.items():
                if not result.outcome or result.outcome.kind == "dropped":
                    changes[keys[doc]] = result.change()
                for twin in alike[keys[doc]]:
                    twin.outcome = result.outcome
                    if not result.outcome:
                        _apply(changes[keys[doc]], twin)
            self._shelf.put_all(changes.items())

        return [*keys, *unkeyed], run_and_keep

    def _key(self, doc: Document) -> bytes | None:
        """None if the document lacks all the fields, since then nothing says what it is like."""
        values = [_value(doc, path) for path in self._fields]
        if all(value is None or (isinstance(value, str | dict) and not value) for value in values):
            return None
        return xxhash.xxh3_128_digest(codec.dumps([self._fields, values]))


def _value(doc: Document, path: Sequence[str]) -> Any:
    value = getattr(doc, path[0])
    for name in path[1:]:
        value = value.get(name) if isinstance(value, dict) else None
    return value


class _WatchedTags(dict[str, Any]):
    def __init__(self, tags: dict[str, Any]) -> None:
        super().__init__(tags)
        self.assigned: set[str] = set()

    def __setitem__(self, name: str, value: Any) -> None:
        self.assigned.add(name)
        super().__setitem__(name, value)

    def update(self, *others: Any, **more: Any) -> None:
        for name, value in dict(*others, **more).items():
            self[name] = value

    def __ior__(self, other: Any) -> "_WatchedTags":  # type: ignore[override, misc]
        self.update(other)
        return self


class _Watched(Document):
    """Notes assignments: one that repeats this document's value may change the next one's."""

    def __init__(self, doc: Document) -> None:
        vars(self).update({name: getattr(doc, name) for name in FIELDS})
        tags = _WatchedTags(doc.tags)
        vars(self).update(
            tags=tags,
            _tags=tags,
            _assigned=set(),
            _tags_before={name: codec.dumps(value) for name, value in tags.items()},
            _before={name: _snapshot(doc, name) for name in _MUTABLE},
        )

    def __setattr__(self, name: str, value: Any) -> None:
        vars(self)["_assigned"].add(name)
        vars(self)[name] = value

    def change(self) -> bytes:
        state = vars(self)
        if self.outcome:
            return _packed([self.outcome.reason, [], []], Document())
        names = state["_assigned"] - {"tags", "outcome"}
        names |= {n for n in _MUTABLE if n in names or _snapshot(self, n) != state["_before"][n]}
        before, assigned, tags = state["_tags_before"], state["_tags"].assigned, self.tags or {}
        delta = Document(
            tags={
                name: value
                for name, value in tags.items()
                if name in assigned or codec.dumps(value) != before.get(name)
            }
        )
        vars(delta).update({name: state[name] for name in names})
        # Chunks that are named after this document take the name of the next.
        for number, chunk in enumerate(delta.chunks or ()):
            if chunk.id == f"{self.id}#{number}":
                chunk.id = ""
            if chunk.parent_id == self.id:
                chunk.parent_id = ""
        return _packed([None, sorted(names), [name for name in before if name not in tags]], delta)


def _snapshot(doc: Document, name: str) -> bytes:
    value = getattr(doc, name)
    return b"" if value is None or not len(value) else _packed([], Document(**{name: value}))


def _packed(header: list[Any], doc: Document) -> bytes:
    return codec.dumps(frames.encode(header, [Batch.of([doc])]))


def _apply(change: bytes, doc: Document) -> None:
    (drop_reason, names, removed_tags), (batch,) = frames.decode(codec.loads(change))
    if drop_reason is not None:
        doc.drop(drop_reason)
        return
    [delta] = batch.documents()
    for name in names:
        setattr(doc, name, getattr(delta, name))
    if "chunks" in names:
        doc.chunks = [chunk.copy() for chunk in doc.chunks]
    if delta.tags or removed_tags:
        doc.tags = {n: v for n, v in doc.tags.items() if n not in removed_tags} | delta.tags
