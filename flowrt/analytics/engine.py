"""The interface of a SQL engine, and the tables that one is given."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, Protocol, TypeAlias

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow.dataset import Dataset

from flowrt.analytics.fields import Measure
from flowrt.analytics.summary import Summary

READ_ONLY = "SQL is read-only here: send one SELECT or DESCRIBE statement"

Rows = Callable[[pa.Schema, list[Measure], pc.Expression | None], Iterator[pa.RecordBatch]]
# A result or, for the coordinator to compute, a summary and the schema of its result.
Answer: TypeAlias = pa.RecordBatchReader | tuple[Summary, pa.Schema]


class LazyTable(Dataset):  # type: ignore[misc]
    """Engines take it for an Arrow dataset, and so tell it which columns and rows they need.

    A scan that includes a measure may get one row for many that agree in its other columns.
    """

    def __init__(
        self, schema: pa.Schema, rows: Rows, aggregates: bool, measures: Sequence[Measure] = ()
    ) -> None:
        self._plain, self._rows, self._aggregates = schema, rows, aggregates
        self._measures = {each.name: each for each in measures}
        added = [each.arrow(schema) for each in self._measures.values()]
        self._schema = pa.schema([*schema, *added]) if added else schema
        # They see each condition as the query is planned, and may raise.
        self.checks: Sequence[Callable[[pc.Expression], None]] = ()

    @property
    def schema(self) -> pa.Schema:
        return self._schema

    def measures_for(self, function: str, column: str | None) -> list[Measure] | None:
        """What shards compute for an aggregate of a column, or of rows. None if they cannot."""
        names = self._plain.names
        if not self._aggregates or any(name.startswith("#") for name in names):
            return None
        if column is None:
            return [Measure("count")] if function == "count" else None
        if column not in names or pa.types.is_list(kind := self._plain.field(column).type):
            return None
        is_number = kind in (pa.int64(), pa.float64())
        if function in ("count", "min", "max") or (function == "sum" and is_number):
            return [Measure(function, column)]
        if function == "avg" and is_number:
            return [Measure("total", column), Measure("count", column)]
        return None

    def with_measures(self, measures: Sequence[Measure]) -> "LazyTable":
        table = LazyTable(self._plain, self._rows, False, measures)
        table.checks = self.checks
        return table

    def scanner(
        self, *_: Any, columns: Sequence[str] | None = None, filter: pc.Expression = None, **__: Any
    ) -> "_Scanner":
        if filter is not None:
            # DataFusion gives a constant condition as a plain value.
            filter = filter if isinstance(filter, pc.Expression) else pc.scalar(filter)
            for check in self.checks:
                check(filter)
        names = self._schema.names if columns is None else columns
        measures = [self._measures[name] for name in names if name in self._measures]
        sent = [*(n for n in names if n not in self._measures), *(m.name for m in measures)]

        def batches() -> Iterator[pa.RecordBatch]:
            for batch in self._rows(self._part(sent), measures, filter):
                yield batch.select(names)

        return _Scanner(self._part(names), batches)

    def _part(self, names: Sequence[str]) -> pa.Schema:
        return pa.schema(map(self._schema.field, names))

    def get_fragments(self, filter: pc.Expression = None) -> list["LazyTable"]:
        return [self]


class _Scanner:
    def __init__(self, schema: pa.Schema, batches: Callable[[], Iterator[pa.RecordBatch]]) -> None:
        self.projected_schema, self.to_batches = schema, batches

    def to_reader(self) -> pa.RecordBatchReader:
        return pa.RecordBatchReader.from_batches(self.projected_schema, self.to_batches())


class Tables(Protocol):
    """All that one query may read."""

    # Whether the engine may answer with a summary. It never has to.
    takes_summary: bool
    # Once the engine sets it, rows come in one order whatever the columns, and more slowly.
    in_order: bool

    def named(self, name: str) -> LazyTable | None: ...

    def search(self, arguments: Sequence[object]) -> LazyTable:
        """The table `search(arguments)`."""


class Engine(ABC):
    """It runs one query at a time in a process of its own, which is killed to stop a query."""

    @abstractmethod
    def __init__(self, memory: int, spill: Path, threads: int) -> None:
        """Past `memory` bytes it spills into the folder `spill`. It touches no other file."""

    @abstractmethod
    def run(self, query: str, tables: Tables) -> contextlib.AbstractContextManager[Answer]:
        """Any exception is taken for a fault of the query, and shown to its author."""
