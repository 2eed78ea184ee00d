"""What a document holds, as the ledger hashes it and as a dead letter keeps it."""

from itertools import repeat
from operator import add
from typing import Any

import msgpack
import xxhash

from flowrt import codec
from flowrt.document import CELLS, Document, Outcome
from flowrt.runtime.writes import BAD_VALUE, Writes
from flowrt.store.ledger import Failure

MAX_ID_BYTES = 4096

# Stored hashes and dead letters depend on this order. The chunks follow, and then any cells.
_FIELDS = ("text", "blob", "uri", "mime_type", "tags", "embedding")


class Hasher:
    """Equal hashes mean that a write would change nothing. Use each hasher in one thread."""

    def __init__(self, shape: str) -> None:
        self._shape = shape
        # Making a packer costs more than packing a small document.
        self._pack = msgpack.Packer(default=codec.dumps).pack

    def hashes(self, writes: Writes) -> list[bytes]:
        packed = map(self._pack, zip(repeat(self._shape), _contents(writes)))
        return list(map(xxhash.xxh3_128_digest, packed))

    def hash_of(self, doc: Document) -> bytes:
        return xxhash.xxh3_128_digest(self._pack((self._shape, _content(doc))))

    def identify(self, writes: Writes) -> Writes:
        """Each with an id and its `content`, or else marked as unreadable."""
        try:
            self._identify(writes)
        except BAD_VALUE as error:
            if writes.size > 1:
                return Writes.joined([self.identify(writes.take([n])) for n in range(writes.size)])
            id = _printable(writes.get("id", 0) or writes.get("origin", 0) or "(no id)")
            collection = _printable(writes.get("collection", 0))[:100]
            writes.set_document(0, Document(id=id[: MAX_ID_BYTES // 8], collection=collection))
            writes.set("content", 0, b"")
            writes.set("unreadable", 0, Outcome("failed", _printable(error), "gateway"))
        return writes

    def _identify(self, writes: Writes) -> None:
        hashes = self.hashes(writes)
        # Only a write that indexes has content.
        for row in writes.rows_with("action"):
            hashes[row] = b""
        if not all(writes.column("id")):
            for row, content in enumerate(_contents(writes)):
                if hashes[row] and not writes.get("id", row):
                    writes.set("id", row, xxhash.xxh3_64_hexdigest(codec.dumps(content)))
        _check_keys(writes.column("collection"), writes.column("id"))
        writes.columns["content"] = hashes


def _check_keys(collections: list[str], ids: list[str]) -> None:
    """Raises unless all are strings that can be stored."""
    names = set(collections)
    # This raises for what is no string, and for a lone surrogate.
    "".join([*names, *ids]).encode()
    if any("\0" in name for name in names):
        # A shard joins a collection and an id with it.
        raise ValueError("a collection's name may not hold a NUL character")
    longest = sum(max(map(len, each), default=0) for each in (names, ids))
    # A character takes up to four bytes.
    keys = map(add, collections, ids) if 4 * longest > MAX_ID_BYTES else ()
    if any(len(key.encode()) > MAX_ID_BYTES for key in keys):
        raise ValueError(f"an id may hold at most {MAX_ID_BYTES} bytes")


def _contents(writes: Writes) -> list[tuple[Any, ...]]:
    chunks = map(_nested, writes.columns["chunks"]) if "chunks" in writes.columns else repeat(())
    contents = list(zip(*map(writes.column, _FIELDS), chunks))
    for row in writes.rows_with("parameters"):
        contents[row] += _cells(writes.get("parameters", row))
    return contents


def _content(doc: Document) -> tuple[Any, ...]:
    cells = _cells(vars(doc).get("parameters", {}))
    return *[getattr(doc, name) for name in _FIELDS], _nested(doc.chunks), *cells


def _nested(chunks: list[Document] | None) -> list[Any]:
    return [(chunk.id, _content(chunk)) for chunk in chunks or ()]


def _cells(parameters: dict[str, Any]) -> tuple[Any, ...]:
    return (cells,) if (cells := parameters.get(CELLS)) else ()


def payload_of(writes: Writes, row: int) -> bytes:
    return codec.dumps(_contents(writes.take([row]))[0])


def document_of(failure: Failure) -> Document | None:
    """The document that a dead letter keeps, unless it could not be read."""
    if failure.payload is None:
        return None
    doc = _restore(failure.id, codec.loads(failure.payload))
    doc.collection = failure.collection
    return doc


def _restore(id: str, content: list[Any]) -> Document:
    text, blob, uri, mime_type, tags, embedding, chunks, *cells = content
    return Document(
        id=id, text=text, blob=blob, uri=uri, mime_type=mime_type, tags=tags, embedding=embedding,
        chunks=[_restore(*chunk) for chunk in chunks],
        parameters={CELLS: cells[0]} if cells else None,
    )  # fmt: skip


def _printable(value: object) -> str:
    return str(value).encode(errors="backslashreplace").decode()
