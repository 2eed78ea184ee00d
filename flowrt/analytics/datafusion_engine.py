"""Apache DataFusion, the default engine."""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import datafusion
import pyarrow as pa
import pyarrow.compute as pc
from datafusion import DataFrame
from datafusion.catalog import SchemaProvider, Table

from flowrt.analytics.datafusion_audit import UNWANTED_RULES, Audit
from flowrt.analytics.datafusion_plans import ALL_ROWS, Grouping
from flowrt.analytics.engine import READ_ONLY, Answer, Engine, LazyTable, Tables
from flowrt.analytics.fields import quoted


class _MistranslatedError(Exception):
    pass


class _Schema(SchemaProvider):
    """Opens a table only when the query names it."""

    tables: Tables
    # Keeps conditions in the engine: none is pushed through a limit.
    shields = False
    mistranslated = False
    # If set, columns go by their lower case, and this gathers their real names.
    spellings: dict[str, str] | None = None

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
        if not self.shields and self.spellings is None:
            return Table(table)
        frame = self._context.read_table(table)
        if self.spellings is not None:
            names = table.schema.names
            self.spellings |= {name.lower(): name for name in names}
            frame = frame.select(*(datafusion.col(quoted(n)).alias(n.lower()) for n in names))
        return Table(frame.limit(ALL_ROWS) if self.shields else frame)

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
            # A merge holds several batches, and their rows may be long.
            "datafusion.execution.batch_size": str(min(memory >> 19, 8192)),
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
        no_pass = {"datafusion.optimizer.max_passes": "0"}
        joins = {"datafusion.optimizer.enable_physical_uncorrelated_scalar_subquery": "false"}
        self._finisher, self._typer, self._joiner, *self._contexts = [
            datafusion.SessionContext(datafusion.SessionConfig(settings | more), runtime)
            for more in (one_pass, no_pass, joins, {}, as_spelled)
        ]
        for rule in UNWANTED_RULES:
            self._joiner.remove_optimizer_rule(rule)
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
        except Exception as error:
            # A constant, as from `n = NULL`, becomes an Arrow scalar, which has no AND or OR.
            if not (schema.mistranslated or re.search(r"pyarrow\.lib\.\w*Scalar", str(error))):
                raise
            schema.shields = True
            answer = self._reader(self._planned(query))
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
        return self._reader(frame)

    def _planned(self, query: str) -> DataFrame:
        """A bare name finds a column with capitals too, which DataFusion alone does not allow."""
        folding, spelling = self._contexts
        self._schema.spellings = None
        try:
            return folding.sql_with_options(query, self._read_only)
        except Exception as error:
            if any(f"{kind} not supported" in str(error) for kind in ("DDL", "DML", "Statement")):
                raise ValueError(READ_ONLY) from None
            if "No field named" not in str(error):
                raise
            # Only with the names as they are spelled can shards aggregate.
            with contextlib.suppress(Exception):
                return spelling.sql_with_options(query, self._read_only)
        self._schema.spellings = spellings = dict[str, str]()
        frame = folding.sql_with_options(query, self._read_only)
        for name in set(frame.schema().names) & spellings.keys():
            frame = frame.with_column_renamed(quoted(name), spellings[name])
        return frame

    def _reader(self, frame: DataFrame) -> pa.RecordBatchReader:
        Audit(self._contexts[0], self._typer, self._joiner, self._schema.tables).check(frame)
        batches = (batch.to_pyarrow() for batch in frame.execute_stream())
        return pa.RecordBatchReader.from_batches(frame.schema(), batches)
