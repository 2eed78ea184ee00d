"""Documents as columns. A column is decoded only when something reads it."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Sequence
from itertools import accumulate, chain, pairwise, repeat
from operator import attrgetter, is_
from typing import Any

import numpy as np

from flowrt import codec
from flowrt.document import FIELDS, Document
from flowrt.errors import suggest

_NESTED = ("chunks", "matches")
_MATRIX, _RAGGED = b"\1\0\0\0", bytes(4)
_IMMUTABLE = {
    name for name, empty in FIELDS.items() if isinstance(empty, str | bytes | float | int)
}
# In a reply, it stands for a column that is the same as in the task.
_UNCHANGED = b""
_ORIGIN = attrgetter("_columns")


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
        """Pack documents. All rows of a batch, in their order, keep the columns that they left
        as they were; if that is every column, the result is that batch itself."""
        source = docs[0]._columns if docs else None
        if type(source) is _Decoded and source.is_whole(docs):
            return source.repacked(docs)
        names = set[str]().union(*map(vars, docs))
        for source in set(map(_ORIGIN, docs)):
            if type(source) is _Decoded:
                names.update(source.batch.columns)
        columns: dict[str, codec.Buffer] = {}
        children: dict[str, Batch] = {}
        for name in names:
            _put(name, docs, columns, children)
        return cls(len(docs), columns, children)

    def documents(self) -> list[Document]:
        """Fresh documents on each call: changing them never changes the batch."""
        docs = list(map(object.__new__, repeat(Document, self.size)))
        source = _Decoded(self, list(map(vars, docs)))
        for doc in docs:
            doc._columns = source
        return docs

    def changes_from(self, base: Batch) -> Batch | None:
        """This batch less the columns that it shares with `base`; None if it is `base`."""
        if self is base:
            return None
        columns = {
            name: _UNCHANGED if data is base.columns.get(name) else data
            for name, data in self.columns.items()
        }
        children = dict(self.children)
        for name in children.keys() & base.children.keys():
            children[name] = children[name].changes_from(base.children[name]) or _SAME
        return Batch(self.size, columns, children)

    def applied_to(self, base: Batch) -> Batch:
        """The inverse of `changes_from`."""
        if not self.size:
            return base
        columns = {name: data or base.columns[name] for name, data in self.columns.items()}
        children = {
            name: child.applied_to(base.children[name]) if name in base.children else child
            for name, child in self.children.items()
        }
        return Batch(self.size, columns, children)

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
            return _rows(bytearray(data), self.size)
        values: list[Any] = codec.loads(data)
        if name in _NESTED:
            docs = self.children[name].documents()
            return [docs[start:end] for start, end in pairwise(accumulate(values, initial=0))]
        return values

    def has_embeddings(self) -> bool:
        chunks = self.children.get("chunks")
        return "embedding" in self.columns or (chunks is not None and chunks.has_embeddings())


_SAME = Batch(0, {}, {})


class _Decoded:
    """What one set of documents has read of a batch. It holds their dicts, not them, so that
    there is no cycle and large buffers are freed at once."""

    __slots__ = ("batch", "dicts", "row_bytes", "values", "vectors")

    def __init__(self, batch: Batch, dicts: list[dict[str, Any]]) -> None:
        self.batch = batch
        self.dicts = dicts
        self.row_bytes = batch.nbytes // (batch.size or 1)
        self.values: dict[str, list[Any]] = {}
        self.vectors: bytearray | codec.Buffer = b""

    def load(self, name: str) -> None:
        data = self.batch.columns.get(name)
        if data is None or name in self.values:
            return
        if name == "embedding" and data[:4] == _MATRIX:
            self.vectors = copy = bytearray(data)
            values = _rows(copy, self.batch.size)
        else:
            values = self.batch.column(name)
        self.values[name] = values
        deque(map(dict.setdefault, self.dicts, repeat(name), values), maxlen=0)

    def is_whole(self, docs: Sequence[Document]) -> bool:
        return len(docs) == len(self.dicts) and all(map(is_, map(vars, docs), self.dicts))

    def repacked(self, docs: Sequence[Document]) -> Batch:
        batch = self.batch
        names = [name for name in set[str]().union(*self.dicts) if not self._is_as_read(name)]
        if not names:
            return batch
        columns, children = dict(batch.columns), dict(batch.children)
        for name in names:
            _put(name, docs, columns, children)
            if name in columns and _same_bytes(columns[name], batch.columns.get(name, b"")):
                columns[name] = batch.columns[name]
        return Batch(batch.size, columns, children)

    def _is_as_read(self, name: str) -> bool:
        if name not in self.values or not (name in _IMMUTABLE or name == "embedding"):
            return False
        # Vectors may have been changed in place, and ragged ones have no copy to compare.
        if name == "embedding" and (not self.vectors or self.vectors != self.batch.columns[name]):
            return False
        return all(map(is_, map(dict.get, self.dicts, repeat(name)), self.values[name]))


def _same_bytes(a: codec.Buffer, b: codec.Buffer) -> bool:
    return len(a) == len(b) and bytes(a) == bytes(b)


def _rows(data: bytearray, count: int) -> list[Any]:
    return list(np.ndarray((count, (len(data) - 4) // 4 // count), np.float32, data, 4))


def _put(
    name: str,
    docs: Sequence[Document],
    columns: dict[str, codec.Buffer],
    children: dict[str, Batch],
) -> None:
    if name not in FIELDS:
        if name == "outcome":
            return
        raise AttributeError(f"a Document has no field `{name}`. {suggest(name, FIELDS)}")
    values = list(map(attrgetter(name), docs))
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
            return b"".join((_MATRIX, matrix.data))
    except ValueError:
        pass
    vectors = [None if value is None else np.asarray(value, np.float32) for value in values]
    for vector in vectors:
        if vector is not None and (vector.ndim != 1 or not vector.size):
            raise ValueError(f"`embedding` must be a flat vector, but has shape {vector.shape}")
    return _RAGGED + codec.dumps(vectors)
