"""The unit that flows through a pipeline."""

from __future__ import annotations

import base64
from collections.abc import Iterable
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np
import xxhash
from numpy.typing import ArrayLike, NDArray

from flowrt.errors import PermanentError, TransientError, describe

Vector = NDArray[np.float32]
Key = tuple[str, str]
DEFAULT_COLLECTION = "default"
# Keys of a document's `parameters`. A mark of the run that is to do all its work anew; and, by
# name, each tag that differs from its table's cell, as the tag's value and the cell's text.
REDO, CELLS = "redo", "cells"

# Each field with its empty value. A column that holds only these is never sent.
FIELDS: dict[str, Any] = {
    "id": "",
    "collection": DEFAULT_COLLECTION,
    "text": "",
    "blob": None,
    "uri": "",
    "mime_type": "",
    "tags": {},
    "embedding": None,
    "chunks": [],
    "matches": [],
    "score": 0.0,
    "parent_id": "",
    "parameters": {},
    "version": 0,
    "digest": b"",
}
# The fields whose empty value each document needs its own copy of.
MUTABLE = frozenset(name for name, empty in FIELDS.items() if isinstance(empty, dict | list))
_ARRAY, _FLOAT32 = np.ndarray, np.dtype(np.float32)


class Outcome(NamedTuple):
    """Why a document leaves a flow early. Only a transient one is tried again in this run."""

    kind: Literal["dropped", "failed", "permanent", "transient"]
    reason: str
    pod: str = ""
    retry_after: float = 0.0

    @classmethod
    def of(cls, error: BaseException | str) -> Outcome:
        if isinstance(error, TransientError):
            return cls("transient", describe(error), retry_after=error.retry_after)
        if isinstance(error, PermanentError):
            return cls("permanent", describe(error))
        return cls("failed", error if isinstance(error, str) else describe(error))


class Columns(Protocol):
    """The batch that a received document is a row of."""

    @property
    def row_bytes(self) -> int: ...

    def load(self, name: str) -> None:
        """Decode a field into each of its documents that has no value for it yet."""


class Document:
    """A document, a chunk of one, a query or a match.

    `parameters` holds a request's options and is never stored. `version` and `digest` belong
    to the runtime: the number of the write, and a hash of what an encoder read.
    """

    id: str
    collection: str
    text: str
    blob: bytes | NDArray[Any] | None
    uri: str
    mime_type: str
    tags: dict[str, Any]
    embedding: Vector | None
    chunks: list[Document]
    matches: list[Document]
    score: float
    parent_id: str
    parameters: dict[str, Any]
    version: int
    digest: bytes

    outcome: Outcome | None = None

    # The instance's dict holds only the fields that have been set or read.
    __slots__ = ("__dict__", "__weakref__", "_columns")
    _columns: Columns | None

    def __init__(
        self,
        *,
        id: str | int = "",
        collection: str = DEFAULT_COLLECTION,
        text: str = "",
        blob: bytes | NDArray[Any] | None = None,
        uri: str = "",
        mime_type: str = "",
        tags: dict[str, Any] | None = None,
        embedding: ArrayLike | None = None,
        chunks: list[Document] | None = None,
        matches: list[Document] | None = None,
        score: float = 0.0,
        parent_id: str = "",
        parameters: dict[str, Any] | None = None,
        version: int = 0,
        digest: bytes = b"",
    ) -> None:
        self._columns = None
        # Setting an attribute takes a slow path, because of the stand-ins on the class.
        fields = self.__dict__
        fields["id"] = id if type(id) is str else "" if id is None else str(id)
        fields["text"] = text
        if collection != DEFAULT_COLLECTION:
            fields["collection"] = collection
        if blob is not None:
            fields["blob"] = blob
        if uri:
            fields["uri"] = uri
        if mime_type:
            fields["mime_type"] = mime_type
        if tags is not None:
            fields["tags"] = tags
        if embedding is not None:
            if type(embedding) is not _ARRAY or embedding.dtype is not _FLOAT32:
                embedding = np.asarray(embedding, _FLOAT32)
            fields["embedding"] = embedding
        if chunks is not None:
            fields["chunks"] = chunks
        if matches is not None:
            fields["matches"] = matches
        if score:
            fields["score"] = score
        if parent_id:
            fields["parent_id"] = parent_id
        if parameters is not None:
            fields["parameters"] = parameters
        if version:
            fields["version"] = version
        if digest:
            fields["digest"] = digest

    @property
    def key(self) -> Key:
        return self.collection, self.id

    @property
    def has_text(self) -> bool:
        """White space alone counts as no text."""
        return bool(self.text) and not self.text.isspace()

    def drop(self, reason: str = "") -> None:
        """Take this document out of the flow, without counting it as a failure."""
        self.outcome = Outcome("dropped", reason)

    def fail(self, error: BaseException | str) -> None:
        """Fail this document alone, from a call that was given several."""
        self.outcome = Outcome.of(error)

    def copy(self, **changes: Any) -> Document:
        """A shallow copy, with some fields replaced."""
        return Document(**self._values() | changes)

    def _values(self) -> dict[str, Any]:
        names = FIELDS if self._columns else FIELDS.keys() & self.__dict__.keys()
        return {name: getattr(self, name) for name in names}

    def __reduce__(self) -> tuple[Any, ...]:
        # Without its batch, so that it can go to a process pool.
        return Document, (), self._values()

    def to_dict(self) -> dict[str, Any]:
        """The fields that are set, in a form fit for JSON. Bytes become base64."""
        fields: dict[str, Any] = {"id": self.id}
        for name, empty in FIELDS.items():
            value = getattr(self, name)
            if name in ("parameters", "version", "digest") or value is None:
                continue
            if isinstance(value, np.ndarray):
                fields[name] = value.tolist()
            elif isinstance(value, bytes):
                fields[name] = base64.b64encode(value).decode()
            elif value != empty:
                nested = name in ("chunks", "matches")
                fields[name] = [child.to_dict() for child in value] if nested else value
        return fields

    def __repr__(self) -> str:
        text = self.text if len(self.text) <= 40 else self.text[:39] + "…"
        score = f", score={self.score:.4g}" if self.score else ""
        return f"Document(id={self.id!r}, text={text!r}{score})"


class _UnsetField:
    """Stands in for a field until the instance has a value of its own."""

    __slots__ = ("empty", "is_mutable", "name")

    def __init__(self, name: str) -> None:
        self.name = name
        self.empty = FIELDS[name]
        self.is_mutable = name in MUTABLE

    def __get__(self, doc: Document | None, owner: type) -> Any:
        if doc is None:
            return self
        name = self.name
        if (columns := doc._columns) is not None:
            columns.load(name)
            if name in (fields := doc.__dict__):
                return fields[name]
        if self.is_mutable:
            return doc.__dict__.setdefault(name, self.empty.copy())
        return self.empty


for _name in FIELDS:
    setattr(Document, _name, _UnsetField(_name))


def as_document(doc: object) -> Document:
    if not isinstance(doc, Document):
        raise TypeError(f"expected a flowrt.Document, but got a {type(doc).__name__}")
    return doc


def owners(collections: Iterable[str], ids: Iterable[str], shards: int) -> list[int]:
    """The shard that holds each key. Stored workspaces depend on this hash."""
    digest = xxhash.xxh3_64_intdigest
    return [digest(f"{name}\0{id}".encode()) % shards for name, id in zip(collections, ids)]


def owner(key: Key, shards: int) -> int:
    return owners(key[:1], key[1:], shards)[0]


def weigh(doc: Document) -> int:
    """Roughly the bytes that a document takes, found without encoding or decoding it."""
    fields, size = doc.__dict__, 100
    try:
        if "text" in fields and (text := fields["text"]):
            size += len(text)
        if "blob" in fields and (blob := fields["blob"]) is not None:
            size += getattr(blob, "nbytes", None) or len(blob)
        if "embedding" in fields and (embedding := fields["embedding"]) is not None:
            size += 4 * len(embedding)
        if "tags" in fields and (tags := fields["tags"]):
            size += sum([len(tag) if type(tag) is str else 16 for tag in tags.values()])
        if "chunks" in fields and (chunks := fields["chunks"]):
            size += sum(map(weigh, chunks))
    except (TypeError, AttributeError):
        # A field of the wrong type, which packing will name.
        return 0
    return size if doc._columns is None else max(size, doc._columns.row_bytes)
