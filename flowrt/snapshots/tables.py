"""A workspace's rows as Parquet tables that any tool can read, and back."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from itertools import chain, repeat
from typing import Any

import numpy as np
import orjson
import pyarrow as pa

from flowrt import codec
from flowrt.snapshots.slices import Columns, Slice, by_column, by_row, in_runs
from flowrt.store.manifest import StoreEntry
from flowrt.store.shard import Chunk, Record

_TEXT, _BYTES, _NUMBER, _VECTOR = pa.string(), pa.binary(), pa.int64(), pa.list_(pa.float32())
_JSON = orjson.OPT_NON_STR_KEYS | orjson.OPT_SERIALIZE_NUMPY
_KEY = {"collection": _TEXT, "id": _TEXT}
# `exact_tags` is MessagePack, and is set only where JSON would change a value.
_TAGS = {"tags": _TEXT, "exact_tags": _BYTES}
# `exact_media` is MessagePack too: a blob that is an array, and chunks that came with it.
_MEDIA = {"blob": _BYTES, "embedding": _VECTOR, "exact_media": _BYTES}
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
    _KEY | {"version": _NUMBER, "text": _TEXT, "uri": _TEXT, "mime_type": _TEXT} | _TAGS | _MEDIA
)
CHUNKS = pa.schema(
    _KEY
    | {"version": _NUMBER, "chunk_id": _TEXT, "text": _TEXT}
    | _TAGS
    | {"digest": _BYTES, "vector": _VECTOR}
)


# By store, the names of its table of records and its table of chunks.
Names = dict[str, tuple[str, str | None]]


def table_names(stores: Mapping[str, StoreEntry]) -> Names:
    names: Names = {}
    counts: Counter[str] = Counter()
    for name, store in stores.items():
        counts[store.holds] += 1
        nth = f"_{counts[store.holds]}" if counts[store.holds] > 1 else ""
        chunked = (f"chunk_parents{nth}", f"chunks{nth}")
        names[name] = chunked if store.holds == "chunks" else (f"documents{nth}", None)
    return names


def schemas_of(names: Names) -> dict[str, pa.Schema]:
    """The tables that have a part for each slice."""
    schemas = {"ledger": LEDGER}
    for own, chunks in names.values():
        schemas |= {own: RECORDS} | ({chunks: CHUNKS} if chunks else {})
    return schemas


def table_of(columns: Mapping[str, Sequence[Any]], schema: pa.Schema) -> pa.Table:
    """A vector is given as the bytes of its floats."""
    arrays = [
        _vector_array(columns[name]) if kind == _VECTOR else pa.array(columns[name], kind)
        for name, kind in zip(schema.names, schema.types)
    ]
    return pa.Table.from_arrays(arrays, schema=schema)


def columns_of(table: pa.Table) -> Columns:
    return {name: _values(table[name].combine_chunks()) for name in table.column_names}


def _vector_array(vectors: Sequence[bytes | None]) -> pa.Array:
    raw = pa.array(vectors, _BYTES)
    _, ends, data = raw.buffers()
    offsets = np.frombuffer(ends, np.int32, len(raw) + 1) // 4
    floats = np.frombuffer(data, np.float32, offsets[-1])
    return pa.ListArray.from_arrays(offsets, floats, _VECTOR, mask=raw.is_null())


def _values(array: pa.Array) -> list[Any]:
    if pa.types.is_list(array.type):
        offsets = pa.py_buffer(array.offsets.to_numpy() * 4)
        buffers = [array.buffers()[0], offsets, pa.py_buffer(array.values.to_numpy())]
        array = pa.Array.from_buffers(_BYTES, len(array), buffers)
    values: list[Any] = array.to_pylist()
    return values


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


def tables_of(piece: Slice, names: Names) -> dict[str, pa.Table]:
    made = {"ledger": table_of(piece.entries, LEDGER)}
    # The stores mostly hold the same tags, and many chunks do.
    tag_cells = cache(_tag_cells)

    def with_tags(columns: Columns) -> Columns:
        return columns | by_column(list(map(tag_cells, columns["tags"])), _TAGS)

    for store, (own, chunk_table) in names.items():
        records = by_column(piece.records[store], Record._fields)
        media = by_column(list(map(_media_cells, records["media"])), _MEDIA)
        made[own] = table_of(with_tags(records) | media, RECORDS)
        if chunk_table:
            chunks = by_column(list(chain.from_iterable(records["chunks"])), Chunk._fields)
            chunks["chunk_id"] = chunks["id"]
            counts = list(map(len, records["chunks"]))
            for name in (*_KEY, "version"):
                chunks[name] = np.array(records[name], object).repeat(counts).tolist()
            made[chunk_table] = table_of(with_tags(chunks), CHUNKS)
    return made


def records_of(parts: Mapping[str, pa.Table], names: Names) -> Iterator[list[Record]]:
    """Each store's, in turn. Their chunks have no terms."""
    packed_tags = cache(_packed_tags)

    def with_tags(columns: Columns) -> Columns:
        return columns | {"tags": list(map(packed_tags, *map(columns.__getitem__, _TAGS)))}

    for own, chunk_table in names.values():
        records = with_tags(columns_of(parts[own]))
        records["media"] = list(map(_packed_media, *map(records.__getitem__, _MEDIA)))
        records["chunks"] = [()] * len(parts[own])
        if chunk_table:
            chunks = with_tags(columns_of(parts[chunk_table].drop_columns(list(_KEY))))
            chunks |= {"id": chunks["chunk_id"], "terms": [b""] * len(chunks["text"])}
            made = by_row(Chunk, *map(chunks.__getitem__, Chunk._fields))
            records["chunks"] = in_runs(made, _counts(chunks["version"], records["version"]))
        yield by_row(Record, *map(records.__getitem__, Record._fields))


def _counts(of_chunks: list[int], of_records: list[int]) -> list[int]:
    """How many chunks each record has, by their versions."""
    counts = list(map(Counter(of_chunks).get, of_records, repeat(0)))
    if np.repeat(of_records, counts).tolist() != of_chunks:
        raise ValueError("the chunks are not in the order of their records")
    return counts
