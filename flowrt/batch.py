"""Documents as columns. A column is decoded only when something reads it."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from itertools import accumulate, chain, pairwise
from operator import attrgetter
from typing import Any

import numpy as np

from flowrt import codec
from flowrt.document import FIELDS, Document
from flowrt.errors import suggest

_NESTED = ("chunks", "matches")
_NOT_FIELDS = {"_columns", "_row", "outcome"}
_RAGGED = bytes(4)
_ORIGIN = attrgetter("_columns")
_ROW = attrgetter("_row")


class Batch:
    """An immutable run of documents: a buffer per field, and a batch per nested field."""

    __slots__ = ("children", "columns", "nbytes", "size")

    def __init__(
        self, size: int, columns: dict[str, codec.Buffer], children: dict[str, Batch]
    ) -> None:
        self.size = size
        self.columns = columns
        self.children = children
        self.nbytes: int = sum(map(len, columns.values()))
        for child in children.values():
            self.nbytes += child.nbytes

    @classmethod
    def of(cls, docs: Sequence[Document]) -> Batch:
        """Pack documents. Rows that come back in their order keep their untouched columns."""
        columns: dict[str, codec.Buffer] = {}
        children: dict[str, Batch] = {}
        names = set[str]().union(*map(vars, docs)) - _NOT_FIELDS
        sources = [source for source in set(map(_ORIGIN, docs)) if source]
        if len(sources) == 1 and _is_whole(docs, sources[0]):
            columns.update(sources[0].batch.columns)
            children.update(sources[0].batch.children)
        else:
            names.update(*(source.batch.columns for source in sources))
        for name in names:
            if name not in FIELDS:
                raise AttributeError(f"a Document has no field `{name}`. {suggest(name, FIELDS)}")
            _put(name, list(map(attrgetter(name), docs)), columns, children)
        return cls(len(docs), columns, children)

    def documents(self) -> list[Document]:
        """Fresh documents on each call: changing them never changes the batch."""
        source, new, docs = _Decoded(self), object.__new__, []
        for row in range(self.size):
            doc = new(Document)
            doc._columns = source
            doc._row = row
            docs.append(doc)
        return docs

    def take(self, rows: Iterable[int]) -> Batch:
        return self.split([rows])[0]

    def split(self, groups: Iterable[Iterable[int]]) -> list[Batch]:
        docs = self.documents()
        return [Batch.of([docs[row] for row in rows]) for rows in groups]

    def column(self, name: str) -> list[Any]:
        """One field of every document."""
        data = self.columns.get(name)
        if data is None:
            empty = FIELDS[name]
            if isinstance(empty, dict | list):
                return [empty.copy() for _ in range(self.size)]
            return [empty] * self.size
        if name == "embedding":
            if data[:4] == _RAGGED:
                return list(codec.loads(data[4:]))
            return list(np.frombuffer(data, np.float32, offset=4).reshape(self.size, -1).copy())
        values: list[Any] = codec.loads(data)
        if name in _NESTED:
            docs = self.children[name].documents()
            return [docs[start:end] for start, end in pairwise(accumulate(values, initial=0))]
        return values

    def has_embeddings(self) -> bool:
        chunks = self.children.get("chunks")
        return "embedding" in self.columns or (chunks is not None and chunks.has_embeddings())


class _Decoded:
    """The columns that one set of documents has read so far."""

    __slots__ = ("batch", "values")

    def __init__(self, batch: Batch) -> None:
        self.batch = batch
        self.values: dict[str, list[Any]] = {}

    def column(self, name: str) -> list[Any]:
        try:
            return self.values[name]
        except KeyError:
            values = self.values[name] = self.batch.column(name)
            return values


def _is_whole(docs: Sequence[Document], source: _Decoded) -> bool:
    return list(map(_ROW, docs)) == list(range(source.batch.size)) and docs[0]._columns is source


def _put(
    name: str, values: list[Any], columns: dict[str, codec.Buffer], children: dict[str, Batch]
) -> None:
    columns.pop(name, None)
    children.pop(name, None)
    kinds = set(map(type, values))
    if kinds == {type(None)}:
        return
    if name == "embedding":
        columns[name] = _pack_vectors(values)
    elif name == "blob":
        _require(name, kinds, (bytes, bytearray, memoryview, np.ndarray), "bytes or an array")
        columns[name] = codec.dumps(values)
    else:
        empty = FIELDS[name]
        if kinds != {type(empty)}:
            values = _conform(name, values, kinds)
        if values.count(empty) == len(values):
            return
        if name in _NESTED:
            nested = list(chain.from_iterable(values))
            _require(name, set(map(type, nested)), (Document,), "a list of Documents")
            children[name] = Batch.of(nested)
            values = list(map(len, values))
        columns[name] = codec.dumps(values)


def _conform(name: str, values: list[Any], kinds: set[type]) -> list[Any]:
    empty = FIELDS[name]
    kind = type(empty)
    near: dict[str, tuple[type, ...]] = {"score": (int, np.number), "id": (int,)}
    _require(name, kinds, (kind, *near.get(name, ())), f"a {kind.__name__}")
    return [empty if value is None else kind(value) for value in values]


def _require(name: str, kinds: set[type], allowed: tuple[type, ...], wanted: str) -> None:
    for kind in kinds:
        if kind is not type(None) and not issubclass(kind, allowed):
            raise TypeError(f"`{name}` must be {wanted}, but it holds a {kind.__name__}")


def _pack_vectors(values: list[Any]) -> bytes:
    """Four bytes that tell one matrix from a ragged list, then the data."""
    try:
        matrix = np.array(values, np.float32)
        if matrix.ndim == 2 and matrix.size:
            return b"".join((b"\1\0\0\0", matrix.data))
    except ValueError:
        pass
    vectors = [None if value is None else np.asarray(value, np.float32) for value in values]
    for vector in vectors:
        if vector is not None and (vector.ndim != 1 or not vector.size):
            raise ValueError(f"`embedding` must be a flat vector, but has shape {vector.shape}")
    return _RAGGED + codec.dumps(vectors)
