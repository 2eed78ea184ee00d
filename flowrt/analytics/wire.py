"""What a shard is asked, and how Arrow's values travel."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from flowrt import codec
from flowrt.analytics.fields import Field, Measure
from flowrt.store.timeline import Mask


class Ask(NamedTuple):
    """One page of a shard's rows at one commit or, with `census`, the types of its tags.

    With `measures`, rows that agree in `columns` may come as one.
    """

    commit: int
    filters: Sequence[dict[str, Any]] = ()
    collection: str | None = None
    # Only the documents that a keyword search for this finds.
    words: str | None = None
    # Only these documents: a version and a score each, best first.
    hits: Sequence[tuple[int, float]] | None = None
    census: bool = False
    chunks: bool = False
    # All that `columns`, `measures` and `where` name.
    fields: Sequence[Field] = ()
    columns: Sequence[str] = ()
    measures: Sequence[Measure] = ()
    where: bytes | None = None
    where_columns: Sequence[str] = ()
    # The last position that earlier pages covered. Unlike a segment, it outlasts compaction.
    after: int = 0

    @classmethod
    def unpacked(cls, data: codec.Buffer) -> Self:
        ask = cls(*codec.loads(data))
        fields, measures = [Field(*f) for f in ask.fields], [Measure(*m) for m in ask.measures]
        return ask._replace(fields=fields, measures=measures)


def pack_schema(schema: pa.Schema) -> bytes:
    return bytes(schema.serialize().to_pybytes())


def unpack_schema(data: bytes) -> pa.Schema:
    return pa.ipc.read_schema(pa.py_buffer(data))


def pack_batch(batch: pa.RecordBatch) -> bytes:
    """Without its schema, which the other side knows. It must hold no dictionary."""
    return bytes(batch.serialize().to_pybytes())


def unpack_batch(data: bytes, schema: pa.Schema) -> pa.RecordBatch:
    return pa.ipc.read_record_batch(pa.py_buffer(data), schema)


def batch_of(columns: dict[str, pa.Array], rows: int) -> pa.RecordBatch:
    """Unlike Arrow's constructor, it keeps the number of rows when there is no column."""
    return pa.record_batch(columns) if columns else pa.record_batch({"": pa.nulls(rows)}).select([])


def pack_condition(condition: pc.Expression) -> bytes:
    # These are Arrow's own bytes for it, and no pickle.
    return bytes(condition.__reduce__()[1][0].to_pybytes())


def unpack_condition(data: bytes) -> pc.Expression:
    return pc.Expression._deserialize(pa.py_buffer(data))


def passing(condition: pc.Expression, columns: dict[str, pa.Array]) -> Mask:
    from pyarrow import acero

    steps = [
        acero.Declaration("table_source", acero.TableSourceNodeOptions(pa.table(columns))),
        acero.Declaration("project", acero.ProjectNodeOptions([condition])),
    ]
    verdicts = acero.Declaration.from_sequence(steps).to_table(use_threads=False).column(0)
    return np.asarray(verdicts.fill_null(False).to_numpy(), np.bool_)


def plain(schema: pa.Schema) -> pa.Schema:
    """With no dictionary, and no name twice: a JSON object would keep only one of the two."""
    fields: dict[str, pa.DataType] = {}
    for field in schema:
        name, number = field.name, 1
        while name in fields:
            number += 1
            name = f"{field.name}_{number}"
        fields[name] = field.type.value_type if pa.types.is_dictionary(field.type) else field.type
    return pa.schema(fields)
