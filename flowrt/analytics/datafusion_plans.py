"""Finds in DataFusion's plan the aggregates that shards can compute."""

from typing import Any, NamedTuple, Self

import datafusion
import pyarrow as pa
import pyarrow.compute as pc
from datafusion import DataFrame, Expr, LogicalPlan, SessionContext, functions
from datafusion.expr import SortExpr

from flowrt.analytics import wire
from flowrt.analytics.datafusion_expressions import ARITHMETIC, name_of
from flowrt.analytics.engine import LazyTable, Tables
from flowrt.analytics.fields import Measure, quoted
from flowrt.analytics.summary import Order, Summary, Term

ALL_ROWS = 1 << 62

_VOLATILE = ("random(", "rand(", "uuid(")
# A summary is kept for later queries, so its condition must not depend on when it was planned.
_CLOCKS = ("now(", "today(", "current_")
_SCAN = {"DatasetExec", "CooperativeExec"}
_ZERO = datafusion.lit(0)


class UnsuitedError(Exception):
    pass


class WrongAnswerError(Exception):
    pass


class Grouping(NamedTuple):
    """A plan that is a chain of steps, innermost first, which aggregates a table of documents."""

    name: str
    table: LazyTable
    before: list[Any]
    keys: list[Any]
    calls: dict[str, list[Measure]]
    after: list[Any]

    @classmethod
    def of(cls, frame: DataFrame, tables: Tables) -> Self:
        steps: list[Any] = []
        plan = frame.logical_plan()
        while len(inputs := plan.inputs()) == 1:
            steps.insert(0, variant_of(plan))
            plan = inputs[0]
        kinds = list(map(kind_of, steps))
        if "Aggregate" not in kinds or kind_of(scan := variant_of(plan)) != "TableScan":
            raise UnsuitedError
        at, table = kinds.index("Aggregate"), tables.named(scan.table_name())
        if table is None or not set(kinds[:at]) <= {"Filter", "SubqueryAlias"}:
            raise UnsuitedError
        keys, calls = steps[at].group_by_exprs(), steps[at].aggregate_exprs()
        found = {each.schema_name(): _measures(each, table) for each in calls}
        grouping = cls(scan.table_name(), table, steps[:at], keys, found, steps[at + 1 :])
        if not calls or _mention([*keys, *grouping.conditions], _VOLATILE):
            raise UnsuitedError
        return grouping

    @property
    def conditions(self) -> list[Any]:
        return [step.predicate() for step in self.before if kind_of(step) == "Filter"]

    @property
    def measures(self) -> list[Measure]:
        return list(dict.fromkeys(each for parts in self.calls.values() for each in parts))

    def summary(self, context: SessionContext) -> Summary:
        if any(each.variant_name() != "Column" for each in self.keys):
            raise UnsuitedError
        keys = [each.to_variant().name() for each in self.keys]
        if any(pa.types.is_list(self.table.schema.field(key).type) for key in keys):
            raise UnsuitedError
        terms: dict[str, Term] = {each.schema_name(): [key] for each, key in zip(self.keys, keys)}
        terms |= {name: [each.name for each in parts] for name, parts in self.calls.items()}
        summary = Summary(self.name, list(dict.fromkeys(keys)), self.measures, [])
        for step in self.after:
            is_whole = summary.limit is None and not summary.offset
            if kind_of(step) == "Projection":
                terms = {each.schema_name(): _term(each, terms) for each in step.projections()}
            elif kind_of(step) == "Sort" and is_whole and step.get_fetch_val() is None:
                order = [
                    Order(_term(each.expr(), terms), not each.ascending(), each.nulls_first())
                    for each in step.sort_exprs()
                ]
                summary = summary._replace(order=order)
            elif kind_of(step) == "Limit" and is_whole:
                limit, offset = window_of(step)
                summary = summary._replace(limit=limit, offset=offset)
            else:
                raise UnsuitedError
        return summary._replace(outputs=list(terms.values()), where=self._where(context))

    def _where(self, context: SessionContext) -> bytes | None:
        """The conditions as DataFusion itself hands them to a table, if it keeps none back."""
        if not self.conditions:
            return None
        if any(ARITHMETIC.search(name_of(each)) for each in self.conditions):
            # It would be folded into a constant, which might wrap around unseen.
            raise UnsuitedError
        seen: list[pc.Expression] = []
        table = self.table.with_measures([])
        table.checks = [*table.checks, seen.append]
        plan = self._filtered(context, table).execution_plan().display_indent()
        # What it keeps back becomes a step of its own: a filter or, for a subquery, a join.
        only_scans = {line.split()[0].rstrip(":") for line in plan.splitlines()} <= _SCAN
        if len(seen) != 1 or not only_scans or _mention(self.conditions, _CLOCKS):
            raise UnsuitedError
        return wire.pack_condition(seen[0])

    def _filtered(self, context: SessionContext, table: LazyTable) -> DataFrame:
        frame = context.read_table(table).alias(self.name)
        for step in self.before:
            frame = applied(step, frame)
        return frame

    def from_measures(self, context: SessionContext) -> DataFrame:
        """The same query, with its aggregates finished by the engine."""
        frame = self._filtered(context, self.table.with_measures(self.measures))
        types, totals = frame.schema(), []
        for measure in self.measures:
            value = _column(measure.name)
            if measure.operation == "sum" and types.field(measure.name).type == pa.int64():
                # DataFusion's own sum of integers wraps around. The cast back refuses instead.
                value = value.cast(pa.decimal128(20, 0))
            totals.append(getattr(functions, measure.merged_by)(value).alias(measure.name))
        frame = frame.aggregate(list(map(Expr, self.keys)), totals)
        for name, (first, *rest) in self.calls.items():
            value = _column(first.name)
            if rest:
                value = value / _column(rest[0].name)
            elif first.operation == "count":
                value = functions.coalesce(value, _ZERO)
            elif first.operation == "sum":
                value = value.cast(types.field(first.name).type)
            frame = frame.with_column(name, value)
        for step in self.after:
            frame = applied(step, frame)
        return frame


def kind_of(step: Any) -> str:
    return type(step).__name__


def variant_of(plan: LogicalPlan) -> Any:
    try:
        return plan.to_variant()
    except Exception:
        # Not every kind of step has a Python class.
        return None


def values_of(step: Any) -> list[Any]:
    match kind_of(step):
        case "Projection":
            return [*step.projections()]
        case "Aggregate":
            return [*step.group_by_exprs(), *step.aggregate_exprs()]
        case "WindowExpr":
            return [*step.get_window_expr()]
        case "Sort":
            return [each.expr() for each in step.sort_exprs()]
        case "Values":
            return [value for row in step.values() for value in row]
    return []


def has_rows(frame: DataFrame) -> bool:
    return bool(frame.limit(1).count())


def _mention(expressions: list[Any], names: tuple[str, ...]) -> bool:
    return any(name in name_of(each) for each in expressions for name in names)


def _measures(call: Any, table: LazyTable) -> list[Measure]:
    if call.variant_name() != "AggregateFunction":
        raise UnsuitedError
    function, arguments = call.to_variant().aggregate_type(), call.to_variant().args()
    # DISTINCT, FILTER and ORDER BY would show in the name.
    if len(arguments) != 1 or call.schema_name() != f"{function}({arguments[0].schema_name()})":
        raise UnsuitedError
    found = None
    if arguments[0].variant_name() == "Column":
        found = table.measures_for(function, arguments[0].to_variant().name())
    elif arguments[0].schema_name() == "Int64(1)":
        found = table.measures_for(function, None)
    if found is None:
        raise UnsuitedError
    return found


def _term(expression: Any, terms: dict[str, Term]) -> Term:
    while expression.variant_name() == "Alias":
        expression = expression.to_variant().expr()
    if expression.variant_name() != "Column" or expression.schema_name() not in terms:
        raise UnsuitedError
    return terms[expression.schema_name()]


def _column(name: str) -> Expr:
    return datafusion.col(quoted(name))


def window_of(step: Any) -> tuple[int, int]:
    limit, offset = (each and each.python_value().as_py() for each in (step.fetch(), step.skip()))
    window = ALL_ROWS if limit is None else limit, offset or 0
    if not all(type(each) is int and each >= 0 for each in window):
        raise UnsuitedError
    return window


def applied(step: Any, frame: DataFrame) -> DataFrame:
    match kind_of(step):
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
        case "Aggregate":
            keys, calls = step.group_by_exprs(), step.aggregate_exprs()
            return frame.aggregate(list(map(Expr, keys)), list(map(Expr, calls)))
        case "Limit":
            return frame.limit(*window_of(step))
    raise UnsuitedError
