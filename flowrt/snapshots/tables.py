"""A workspace's rows as Parquet tables that any tool can read, and back."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import orjson
import pyarrow as pa

from flowrt import codec
from flowrt.document import Key
from flowrt.store.ledger import Entry
from flowrt.store.manifest import StoreEntry
from flowrt.store.shard import Chunk, Record

_TEXT, _BYTES, _NUMBER, _VECTOR = pa.string(), pa.binary(), pa.int64(), pa.list_(pa.float32())
_JSON = orjson.OPT_NON_STR_KEYS | orjson.OPT_SERIALIZE_NUMPY
_KEY = {"collection": _TEXT, "id": _TEXT}
# `exact_tags` is MessagePack, and is set only where JSON would change a value.
_TAGS = {"tags": _TEXT, "exact_tags": _BYTES}
_FROM_INPUT = {"stamp": _BYTES, "file": _TEXT}

# Each has the columns of the ledger's own table, in their order.
LEDGER = pa.schema(_KEY | {"version": _NUMBER, "content": _BYTES, "input": _TEXT} | _FROM_INPUT)
BOOKS = {
    "failures": pa.schema(
        _KEY
        | {"pod": _TEXT, "error": _TEXT, "origin": _TEXT, "permanent": _NUMBER, "content": _BYTES}
        | {"input": _TEXT, "action": _TEXT, "payload": _BYTES}
        | _FROM_INPUT
    ),
    "inputs": pa.schema({"name": _TEXT, "settings": _TEXT}),
    "record_files": pa.schema(
        {"input": _TEXT, "file": _TEXT, "stamp": _BYTES}
        | dict.fromkeys(("rows", "documents", "known"), _NUMBER)
    ),
}
RECORDS = pa.schema(
    _KEY
    | {"version": _NUMBER, "text": _TEXT, "uri": _TEXT, "mime_type": _TEXT}
    | _TAGS
    # `exact_media` is MessagePack too: a blob that is an array, and chunks that came with it.
    | {"blob": _BYTES, "embedding": _VECTOR, "exact_media": _BYTES}
)
CHUNKS = pa.schema(
    _KEY
    | {"version": _NUMBER, "chunk_id": _TEXT, "text": _TEXT}
    | _TAGS
    | {"digest": _BYTES, "vector": _VECTOR}
)


class Slice(NamedTuple):
    """Some keys of the ledger and, by store, the records of those that are live."""

    entries: list[tuple[Key, Entry]]
    records: dict[str, list[Record]]


def table_names(stores: Mapping[str, StoreEntry]) -> dict[str, tuple[str, str | None]]:
    """By store, its table of records and its table of chunks."""
    names: dict[str, tuple[str, str | None]] = {}
    counts: defaultdict[str, int] = defaultdict(int)
    for name, store in stores.items():
        counts[store.holds] += 1
        nth = f"_{counts[store.holds]}" if counts[store.holds] > 1 else ""
        chunked = (f"chunk_parents{nth}", f"chunks{nth}")
        names[name] = chunked if store.holds == "chunks" else (f"documents{nth}", None)
    return names


def schemas_of(stores: Mapping[str, StoreEntry]) -> dict[str, pa.Schema]:
    """The tables that have a part for each slice."""
    schemas = {"ledger": LEDGER}
    for own, chunks in table_names(stores).values():
        schemas |= {own: RECORDS} | ({chunks: CHUNKS} if chunks else {})
    return schemas


def table_of(rows: Sequence[Sequence[Any]], schema: pa.Schema) -> pa.Table:
    columns = zip(*rows) if rows else [()] * len(schema)
    arrays = [
        _vector_array(values) if field.type == _VECTOR else pa.array(values, field.type)
        for values, field in zip(columns, schema)
    ]
    return pa.Table.from_arrays(arrays, schema=schema)


def rows_of(table: pa.Table) -> Iterator[tuple[Any, ...]]:
    """A vector comes as the bytes of its floats."""
    return zip(*(_vectors(c) if pa.types.is_list(c.type) else c.to_pylist() for c in table.columns))


def _vector_array(vectors: Sequence[bytes | None]) -> pa.Array:
    offsets = np.cumsum([0, *(len(each or b"") // 4 for each in vectors)], dtype=np.int32)
    floats = np.frombuffer(b"".join(filter(None, vectors)), np.float32)
    absent = pa.array([each is None for each in vectors], pa.bool_())
    return pa.ListArray.from_arrays(offsets, floats, _VECTOR, mask=absent)


def _vectors(column: pa.ChunkedArray) -> Iterator[bytes | None]:
    for array in column.chunks:
        floats, offsets = array.values.to_numpy(), array.offsets.to_pylist()
        for start, end in pairwise(offsets):
            yield floats[start:end].tobytes() or None


def _tag_cells(packed: bytes) -> tuple[str, bytes | None]:
    tags = codec.loads(packed)
    try:
        text = orjson.dumps(tags, default=bytes.hex, option=_JSON)
    except orjson.JSONEncodeError:
        return "null", packed
    return text.decode(), None if codec.dumps(orjson.loads(text)) == packed else packed


def _packed_tags(text: str, exact: bytes | None) -> bytes:
    return exact or codec.dumps(orjson.loads(text))


def _media_cells(packed: bytes | None) -> tuple[bytes | None, bytes | None, bytes | None]:
    if not packed:
        return None, None, None
    blob, embedding, *rest = codec.loads(packed)
    vector = None if embedding is None else np.asarray(embedding, np.float32).tobytes()
    is_array = isinstance(blob, np.ndarray)
    exact = codec.dumps([blob if is_array else None, *rest]) if is_array or rest else None
    return None if is_array else blob, vector, exact


def _packed_media(blob: bytes | None, vector: bytes | None, exact: bytes | None) -> bytes | None:
    if blob is None and vector is None and exact is None:
        return None
    array, *rest = codec.loads(exact) if exact else [None]
    embedding = vector and np.frombuffer(vector, np.float32)
    return codec.dumps([array if blob is None else blob, embedding, *rest])


def record_table(records: Iterable[Record]) -> pa.Table:
    rows = [
        (r.collection, r.id, r.version, r.text, r.uri, r.mime_type)  # noqa: RUF005
        + _tag_cells(r.tags)
        + _media_cells(r.media)
        for r in records
    ]
    return table_of(rows, RECORDS)


def chunk_table(records: Iterable[Record]) -> pa.Table:
    rows = [
        (r.collection, r.id, r.version, c.id, c.text, *_tag_cells(c.tags), c.digest, c.vector)
        for r in records
        for c in r.chunks
    ]
    return table_of(rows, CHUNKS)


def records_of(records: pa.Table, chunks: pa.Table | None) -> list[Record]:
    """Their chunks have no terms."""
    chunks_of: defaultdict[int, list[Chunk]] = defaultdict(list)
    for version, id, text, tags, exact, digest, vector in (
        rows_of(chunks.drop_columns(list(_KEY))) if chunks else ()
    ):
        chunks_of[version].append(Chunk(id, _packed_tags(tags, exact), digest, vector, text, b""))
    return [
        Record(
            version, collection, id, chunks_of[version], _packed_tags(tags, exact),
            uri, mime_type, text, _packed_media(*media),
        )
        for collection, id, version, text, uri, mime_type, tags, exact, *media in rows_of(records)
    ]  # fmt: skip
