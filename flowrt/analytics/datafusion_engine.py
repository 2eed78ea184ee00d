"""Apache DataFusion, the default engine."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import datafusion
import pyarrow as pa
import pyarrow.compute as pc
from datafusion import DataFrame, Expr, LogicalPlan, functions
from datafusion.catalog import SchemaProvider, Table
from datafusion.expr import SortExpr

from flowrt.analytics.engine import READ_ONLY, Engine, LazyTable, Tables
from flowrt.analytics.fields import Measure

_VOLATILE = ("random(", "rand(", "uuid(")
_ALL_ROWS = 1 << 62
_ZERO = datafusion.lit(0)


class _MistranslatedError(Exception):
    pass


class _NotOnShardsError(Exception):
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
        return self.tables.named(name) is not None

    def __init__(self, context: datafusion.SessionContext) -> None:
        self._context = context

    def table(self, name: str) -> Table | None:
        table = self.tables.named(name)
        return None if table is None else self._provided(table)

    def search(self, *arguments: Any) -> Table:
        return self._provided(self.tables.search([a.python_value().as_py() for a in arguments]))

    def _provided(self, table: LazyTable) -> Table:
        table.check = self._check
        if self.shields:
            return Table(self._context.read_table(table).limit(_ALL_ROWS))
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
        self._context, self._finisher = context, _ = [
            datafusion.SessionContext(datafusion.SessionConfig(settings | more), runtime)
            for more in ({}, {"datafusion.optimizer.max_passes": "1"})
        ]
        self._schema = _Schema(context)
        context.catalog().register_schema("public", self._schema)
        context.register_udtf(datafusion.udtf(self._schema.search, "search"))
        options = datafusion.SQLOptions().with_allow_ddl(False).with_allow_dml(False)
        self._read_only = options.with_allow_statements(False)

    @contextlib.contextmanager
    def run(self, query: str, tables: Tables) -> Iterator[pa.RecordBatchReader]:
        schema = self._schema
        schema.tables, schema.shields, schema.mistranslated = tables, False, False
        try:
            frame = self._planned(query)
            with contextlib.suppress(_NotOnShardsError):
                frame = self._on_shards(frame)
            stream = frame.execute_stream()
        except Exception:
            if not schema.mistranslated:
                raise
            schema.shields = True
            frame = self._planned(query)
            stream = frame.execute_stream()
        yield pa.RecordBatchReader.from_batches(frame.schema(), (b.to_pyarrow() for b in stream))

    def _planned(self, query: str) -> DataFrame:
        try:
            return self._context.sql_with_options(query, self._read_only)
        except Exception as error:
            if any(f"{kind} not supported" in str(error) for kind in ("DDL", "DML", "Statement")):
                raise ValueError(READ_ONLY) from None
            raise

    def _on_shards(self, frame: DataFrame) -> DataFrame:
        """The same query, with its innermost aggregates computed from measures."""
        steps, plan = [], frame.logical_plan()
        while len(inputs := plan.inputs()) == 1:
            steps.append(_variant(plan))
            plan = inputs[0]
        kinds = [type(step).__name__ for step in steps]
        if "Aggregate" not in kinds or type(scan := _variant(plan)).__name__ != "TableScan":
            raise _NotOnShardsError
        at = len(kinds) - 1 - kinds[::-1].index("Aggregate")
        aggregate, below = steps[at], steps[at + 1 :]
        table = self._schema.tables.named(scan.table_name())
        if table is None or not set(kinds[at + 1 :]) <= {"Filter", "SubqueryAlias"}:
            raise _NotOnShardsError
        keys = aggregate.group_by_exprs()
        per_row = [*keys, *(step.predicate() for step in below if hasattr(step, "predicate"))]
        if any(name in each.canonical_name() for each in per_row for name in _VOLATILE):
            raise _NotOnShardsError
        calls = {each.schema_name(): _measures(each, table) for each in aggregate.aggregate_exprs()}
        measures = list(dict.fromkeys(each for parts in calls.values() for each in parts))
        if not measures:
            raise _NotOnShardsError
        try:
            new = self._finisher.read_table(table.with_measures(measures)).alias(scan.table_name())
            for step in reversed(below):
                new = _applied(step, new)
            new = _finished(new, keys, calls, measures)
            for step in reversed(steps[:at]):
                new = _applied(step, new)
        except Exception:
            raise _NotOnShardsError from None
        if (new.schema().names, new.schema().types) != (frame.schema().names, frame.schema().types):
            raise _NotOnShardsError
        return new


def _variant(plan: LogicalPlan) -> Any:
    try:
        return plan.to_variant()
    except Exception:
        # Not every kind of step has a Python class.
        raise _NotOnShardsError from None


def _measures(call: Any, table: LazyTable) -> list[Measure]:
    if call.variant_name() != "AggregateFunction":
        raise _NotOnShardsError
    function, arguments = call.to_variant().aggregate_type(), call.to_variant().args()
    # DISTINCT, FILTER and ORDER BY would show in the name.
    if len(arguments) != 1 or call.schema_name() != f"{function}({arguments[0].schema_name()})":
        raise _NotOnShardsError
    found = None
    if arguments[0].variant_name() == "Column":
        found = table.measures_for(function, arguments[0].to_variant().name())
    elif arguments[0].schema_name() == "Int64(1)":
        found = table.measures_for(function, None)
    if found is None:
        raise _NotOnShardsError
    return found


def _column(name: str) -> Expr:
    return datafusion.col('"{}"'.format(name.replace('"', '""')))


def _finished(
    frame: DataFrame, keys: list[Any], calls: dict[str, list[Measure]], measures: list[Measure]
) -> DataFrame:
    types, totals = frame.schema(), []
    for measure in measures:
        value = _column(measure.name)
        if measure.operation == "sum" and types.field(measure.name).type == pa.int64():
            # DataFusion's own sum of integers wraps around. The cast back refuses instead.
            value = value.cast(pa.decimal128(20, 0))
        combine = {"min": functions.min, "max": functions.max}.get(measure.operation, functions.sum)
        totals.append(combine(value).alias(measure.name))
    frame = frame.aggregate(list(map(Expr, keys)), totals)
    for name, (first, *rest) in calls.items():
        value = _column(first.name)
        if rest:
            value = value / _column(rest[0].name)
        elif first.operation == "count":
            value = functions.coalesce(value, _ZERO)
        elif first.operation == "sum":
            value = value.cast(types.field(first.name).type)
        frame = frame.with_column(name, value)
    return frame


def _applied(step: Any, frame: DataFrame) -> DataFrame:
    match type(step).__name__:
        case "Projection":
            return frame.select(*map(Expr, step.projections()))
        case "Filter":
            return frame.filter(Expr(step.predicate()))
        case "SubqueryAlias":
            return frame.alias(step.alias())
        case "Sort" if step.get_fetch_val() is None:
            orders = step.sort_exprs()
            return frame.sort(
                *(SortExpr(Expr(o.expr()), o.ascending(), o.nulls_first()) for o in orders)
            )
        case "Limit":
            fetch, skip = (e and e.python_value().as_py() for e in (step.fetch(), step.skip()))
            return frame.limit(_ALL_ROWS if fetch is None else fetch, skip or 0)
    raise _NotOnShardsError
