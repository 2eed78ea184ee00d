"""Apache DataFusion, the default engine."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import datafusion
import pyarrow as pa
import pyarrow.compute as pc
from datafusion import DataFrame
from datafusion.catalog import SchemaProvider, Table

from flowrt.analytics.datafusion_plans import ALL_ROWS, Grouping
from flowrt.analytics.engine import READ_ONLY, Answer, Engine, LazyTable, Tables


class _MistranslatedError(Exception):
    pass


class _Schema(SchemaProvider):
    """Opens a table only when the query names it."""

    tables: Tables
    # Keeps conditions in the engine: none is pushed through a limit.
    shields = False
    mistranslated = False

    def table_names(self) -> set[str]:
        return set()

    def table_exist(self, name: str) -> bool:
        return self.tables.named(name.lower()) is not None

    def __init__(self, context: datafusion.SessionContext) -> None:
        self._context = context

    def table(self, name: str) -> Table | None:
        table = self.tables.named(name.lower())
        return None if table is None else self._provided(table)

    def search(self, *arguments: Any) -> Table:
        return self._provided(self.tables.search([a.python_value().as_py() for a in arguments]))

    def _provided(self, table: LazyTable) -> Table:
        table.checks = [self._check]
        if self.shields:
            return Table(self._context.read_table(table).limit(ALL_ROWS))
        return Table(table)

    def _check(self, condition: pc.Expression) -> None:
        """DataFusion's translation to Arrow makes `NULL NOT IN (...)` true, and misplaces NaN."""
        text = str(condition)
        if " nan" in text or ("is_in(" in text and ("invert(" in text or "is_null(" in text)):
            self.mistranslated = True
            raise _MistranslatedError


class DataFusionEngine(Engine):
    def __init__(self, memory: int, spill: Path, threads: int) -> None:
        settings = {
            # More partitions cost small queries milliseconds, and share out the memory.
            "datafusion.execution.target_partitions": "1",
            "datafusion.execution.sort_spill_reservation_bytes": str(min(memory // 8, 10 << 20)),
            # Merging batches before a spill needs room that a full pool does not have.
            "datafusion.execution.sort_in_place_threshold_bytes": str(1 << 32),
            "datafusion.sql_parser.map_string_types_to_utf8view": "false",
            "datafusion.sql_parser.default_null_ordering": "nulls_last",
        }
        # The pool counts only what sorts, groupings and joins hold.
        runtime = datafusion.RuntimeEnvBuilder().with_fair_spill_pool(memory * 3 // 4)
        runtime = runtime.with_disk_manager_specified(spill)
        # A plan that only finishes the shards' groups is a plain chain, so one pass optimises it.
        one_pass = {"datafusion.optimizer.max_passes": "1"}
        as_spelled = {"datafusion.sql_parser.enable_ident_normalization": "false"}
        self._finisher, *self._contexts = [
            datafusion.SessionContext(datafusion.SessionConfig(settings | more), runtime)
            for more in (one_pass, {}, as_spelled)
        ]
        self._schema = _Schema(self._contexts[0])
        for context in self._contexts:
            context.catalog().register_schema("public", self._schema)
            context.register_udtf(datafusion.udtf(self._schema.search, "search"))
        options = datafusion.SQLOptions().with_allow_ddl(False).with_allow_dml(False)
        self._read_only = options.with_allow_statements(False)

    @contextlib.contextmanager
    def run(self, query: str, tables: Tables) -> Iterator[Answer]:
        schema = self._schema
        schema.tables, schema.shields, schema.mistranslated = tables, False, False
        try:
            answer = self._started(self._planned(query), tables)
        except Exception:
            if not schema.mistranslated:
                raise
            schema.shields = True
            answer = _reader(self._planned(query))
        yield answer

    def _started(self, frame: DataFrame, tables: Tables) -> Answer:
        # Whatever goes wrong with a changed plan, the plan as it was written has the last word.
        with contextlib.suppress(Exception):
            grouping, schema = Grouping.of(frame, tables), frame.schema()
            with contextlib.suppress(Exception):
                if tables.takes_summary:
                    return grouping.summary(self._finisher), schema
            moved = grouping.from_measures(self._finisher)
            if (moved.schema().names, moved.schema().types) == (schema.names, schema.types):
                frame = moved
        return _reader(frame)

    def _planned(self, query: str) -> DataFrame:
        """A bare name stands for its lower case or, if that finds no column, for itself."""
        folding, spelling = self._contexts
        try:
            return folding.sql_with_options(query, self._read_only)
        except Exception as error:
            if any(f"{kind} not supported" in str(error) for kind in ("DDL", "DML", "Statement")):
                raise ValueError(READ_ONLY) from None
            if "No field named" in str(error) and query != query.lower():
                return spelling.sql_with_options(query, self._read_only)
            raise


def _reader(frame: DataFrame) -> pa.RecordBatchReader:
    batches = (batch.to_pyarrow() for batch in frame.execute_stream())
    return pa.RecordBatchReader.from_batches(frame.schema(), batches)
