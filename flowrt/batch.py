"""Documents as columns. A column is decoded only when something reads it."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate, chain, groupby, pairwise, repeat
from operator import attrgetter, contains, is_
from typing import Any

from flowrt import codec
from flowrt.columns import checked, is_matrix, matrix_in, pack_vectors, require, rows_in, unpack
from flowrt.document import FIELDS, MUTABLE, Document

NESTED = ("chunks", "matches")
# Fields whose values can change in place, so that only packing them again tells.
_OPAQUE = MUTABLE | {"blob"}
# In a reply, it stands for a column that is the same as in the task.
_UNCHANGED = b""
_NO_NAMES: set[str] = set()
_new = object.__new__


class Batch:
    """An immutable run of documents: a buffer per field, and a batch per nested field."""

    __slots__ = ("children", "columns", "nbytes", "size")

    def __init__(
        self, size: int, columns: dict[str, codec.Buffer], children: dict[str, Batch]
    ) -> None:
        self.size = size
        self.columns = columns
        self.children = children
        nbytes = 0
        for data in columns.values():
            nbytes += len(data)
        if children:
            for child in children.values():
                nbytes += child.nbytes
        self.nbytes: int = nbytes

    @staticmethod
    def of(docs: Sequence[Document]) -> Batch:
        """Pack documents. All rows of a batch, in their order, keep the columns that they left
        as they were; if that is every column, the result is that batch itself."""
        source = docs[0]._columns if docs else None
        if type(source) is Unpacked and source.is_whole(docs):
            return source.repacked(source.touched())
        return Batch.of_columns(len(docs), columns_of(docs))

    @staticmethod
    def of_columns(size: int, values: Mapping[str, list[Any]]) -> Batch:
        """Pack documents that are given as a list of values for each field."""
        columns: dict[str, codec.Buffer] = {}
        children: dict[str, Batch] = {}
        for name, column in values.items():
            _put(name, column, columns, children)
        return Batch.sealed(size, columns, children)

    @staticmethod
    def sealed(size: int, columns: dict[str, codec.Buffer], children: dict[str, Batch]) -> Batch:
        """A batch with a byte or more for each document, so that a damaged size shows."""
        if not columns and size > 1:
            columns = {"id": codec.dumps([""] * size)}
        return Batch(size, columns, children)

    def documents(self) -> list[Document]:
        """Fresh documents on each call: changing them never changes the batch."""
        return self.unpack()[0]

    def unpack(self) -> tuple[list[Document], Unpacked]:
        """Fresh documents, and the record of what they read and change."""
        self._check_size()
        docs: list[Document] = []
        source = Unpacked(self, dicts := [])
        for _ in range(self.size):
            doc = _new(Document)
            doc._columns = source
            docs.append(doc)
            dicts.append(doc.__dict__)
        return docs, source

    def _check_size(self) -> None:
        if not 0 <= self.size <= self.nbytes + 1:
            raise ValueError(f"a damaged batch: {self.size} documents in {self.nbytes} bytes")

    def changes_from(self, base: Batch) -> Batch | None:
        """This batch less the columns that it shares with `base`; None if it is `base`."""
        if self is base:
            return None
        columns, children = self.columns.copy(), self.children.copy()
        for name, data in base.columns.items():
            if columns.get(name) is data:
                columns[name] = _UNCHANGED
        for name, child in base.children.items():
            if name in children:
                children[name] = children[name].changes_from(child) or _SAME
        return Batch(self.size, columns, children)

    def applied_to(self, base: Batch) -> Batch:
        """The inverse of `changes_from`."""
        if not self.size:
            return base
        columns, children = self.columns.copy(), self.children.copy()
        for name, data in self.columns.items():
            if not data:
                columns[name] = base.columns[name]
        for name, child in base.children.items():
            if name in children:
                children[name] = children[name].applied_to(child)
        return Batch(self.size, columns, children)

    def take(self, rows: Sequence[int]) -> Batch:
        return self.split([rows])[0]

    def split(self, groups: Sequence[Sequence[int]]) -> list[Batch]:
        """A batch for each choice of rows, made without any document."""
        self._check_size()
        parts: list[tuple[dict[str, codec.Buffer], dict[str, Batch]]] = [({}, {}) for _ in groups]
        for name, data in self.columns.items():
            if name in NESTED:
                spans = [range(*span) for span in self._spans(name)]
                inner = [[at for row in rows for at in spans[row]] for rows in groups]
                for rows, child, part in zip(groups, self.children[name].split(inner), parts):
                    if child.size:
                        part[0][name] = codec.dumps([len(spans[row]) for row in rows])
                        part[1][name] = child
            elif is_matrix(name, data):
                matrix = matrix_in(data, self.size)
                for rows, part in zip(groups, parts):
                    if rows:
                        part[0][name] = pack_vectors(matrix.take(rows, axis=0))
            else:
                values = unpack(name, data, self.size)
                for rows, part in zip(groups, parts):
                    _put(name, [values[row] for row in rows], *part)
        return [Batch.sealed(len(rows), *part) for rows, part in zip(groups, parts)]

    def column(self, name: str) -> list[Any]:
        """One field of every document."""
        if name not in self.columns:
            self._check_size()
            empty = FIELDS[name]
            if name in MUTABLE:
                return list(map(type(empty).copy, repeat(empty, self.size)))
            return [empty] * self.size
        if name in NESTED:
            spans, docs = self._spans(name), self.children[name].documents()
            return [docs[start:end] for start, end in spans]
        return unpack(name, self.columns[name], self.size)

    def _spans(self, name: str) -> Iterable[tuple[int, int]]:
        """Where each document's children start and end."""
        counts, child = unpack(name, self.columns[name], self.size), self.children.get(name)
        if child is None or sum(counts) != child.size or min(counts) < 0:
            raise ValueError(f"a damaged batch: `{name}` does not count its documents")
        child._check_size()
        return pairwise(accumulate(counts, initial=0))

    def has_embeddings(self) -> bool:
        chunks = self.children.get("chunks")
        return "embedding" in self.columns or (chunks is not None and chunks.has_embeddings())


_SAME = Batch(0, {}, {})


class Unpacked:
    """What one set of documents has read of a batch. It holds their dicts, not them, so that
    there is no cycle and large buffers are freed at once."""

    __slots__ = ("batch", "dicts", "values")

    def __init__(self, batch: Batch, dicts: list[dict[str, Any]]) -> None:
        self.batch = batch
        self.dicts = dicts
        # Each field as it was decoded, with the matrix that its vectors are views of.
        self.values: dict[str, tuple[list[Any], object]] = {}

    @property
    def row_bytes(self) -> int:
        return self.batch.nbytes // self.batch.size

    def load(self, name: str) -> None:
        if name in self.values:
            return
        batch, vectors = self.batch, None
        if name == "embedding" and is_matrix(name, batch.columns.get(name, b"")):
            vectors = bytearray(batch.columns[name])
            values = rows_in(vectors, batch.size)
        else:
            values = batch.column(name)
        for fields, value in zip(self.dicts, values):
            if name not in fields:
                fields[name] = value
        # Last, because an executor's other threads may be reading the same field.
        self.values[name] = values, vectors

    def is_whole(self, docs: Sequence[Document]) -> bool:
        dicts = self.dicts
        return len(docs) == len(dicts) and all(map(is_, [doc.__dict__ for doc in docs], dicts))

    def touched(self) -> set[str]:
        """The attributes that any of the documents has read or set."""
        return _NO_NAMES.union(*self.dicts)

    def repacked(self, touched: set[str]) -> Batch:
        """All the documents as they are now."""
        batch = self.batch
        columns, children = batch.columns, batch.children
        for name in touched:
            if name == "outcome" or self._is_as_read(name):
                continue
            # A field that every document has set need not be decoded first.
            if name in batch.columns and not all(map(contains, self.dicts, repeat(name))):
                self.load(name)
            values = _values(name, self.dicts)
            if columns is batch.columns:
                columns, children = columns.copy(), children.copy()
            old = columns.pop(name, None)
            children.pop(name, None)
            _put(name, values, columns, children)
            if old and name in columns and same_bytes(columns[name], old):
                columns[name] = old
        if columns is batch.columns or (
            _same_items(columns, batch.columns) and _same_items(children, batch.children)
        ):
            return batch
        return Batch.sealed(batch.size, columns, children)

    def _is_as_read(self, name: str) -> bool:
        if name in _OPAQUE or name not in self.values:
            return False
        read, vectors = self.values[name]
        # Vectors may have been changed in place, and ragged ones have no copy to compare.
        if name == "embedding" and vectors != self.batch.columns.get(name):
            return False
        return all(map(is_, map(dict.get, self.dicts, repeat(name)), read))


def batches_of(docs: Iterable[Document]) -> list[Batch]:
    """Received documents as batches again. Packing those that are untouched costs nothing."""
    return [Batch.of(list(run)) for _, run in groupby(docs, attrgetter("_columns"))]


def columns_of(docs: Sequence[Document]) -> dict[str, list[Any]]:
    """Every document's value of each field that any has. Unset ones share one empty value."""
    dicts, loaded = [], set()
    for doc in docs:
        dicts.append(doc.__dict__)
        if type(source := doc._columns) is Unpacked and source not in loaded:
            for name in source.batch.columns:
                source.load(name)
            loaded.add(source)
    return {name: _values(name, dicts) for name in _NO_NAMES.union(*dicts) if name != "outcome"}


def _values(name: str, dicts: list[dict[str, Any]]) -> list[Any]:
    try:
        return [fields[name] for fields in dicts]
    except KeyError:
        empty = FIELDS.get(name)
        return [fields.get(name, empty) for fields in dicts]


def same_bytes(a: codec.Buffer, b: codec.Buffer) -> bool:
    # Memory views compare byte by byte in a slow loop; a copy and memcmp is far quicker.
    return a is b or (len(a) == len(b) and bytes(a) == bytes(b))


def _same_items(a: dict[str, Any], b: dict[str, Any]) -> bool:
    return len(a) == len(b) and all(map(is_, a.values(), map(b.get, a)))


def _put(
    name: str, given: list[Any], columns: dict[str, codec.Buffer], children: dict[str, Batch]
) -> None:
    if (values := checked(name, given)) is None:
        return
    if name in NESTED:
        nested = list(chain.from_iterable(values))
        require(name, nested, (Document,), "a list of Documents")
        children[name] = Batch.of(nested)
        values = list(map(len, values))
    columns[name] = pack_vectors(values) if name == "embedding" else codec.dumps(values)
