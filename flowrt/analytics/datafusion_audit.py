"""Refuses a query that DataFusion would answer wrongly in silence.

It has no setting against these faults: integers wrap around, a subquery's IN is false where it
should be null, and EXCEPT ALL and INTERSECT ALL do not count repeats. Nor can a plan be changed
from Python. So for each place in a plan that is at risk, a probe looks for a row that would go
wrong, and a query whose rows are harmless runs as it is.
"""

import re
from itertools import filterfalse
from typing import Any

import datafusion
import pyarrow as pa
from datafusion import DataFrame, Expr, LogicalPlan, SessionContext, functions

from flowrt.analytics.datafusion_bounds import Bounds
from flowrt.analytics.datafusion_expressions import (
    ARITHMETIC,
    Place,
    as_written,
    conjuncts,
    is_call,
    name_of,
    operator_of,
    places_in,
)
from flowrt.analytics.datafusion_overflow import check_arithmetic, check_sum, overflows
from flowrt.analytics.datafusion_plans import (
    ALL_ROWS,
    UnsuitedError,
    WrongAnswerError,
    applied,
    has_rows,
    kind_of,
    values_of,
    variant_of,
    window_of,
)
from flowrt.analytics.engine import Tables
from flowrt.analytics.fields import quoted

# These would fold a constant that has wrapped, or move an expression from where it was written.
UNWANTED_RULES = (
    "simplify_expressions",
    "extract_equijoin_predicate",
    "eliminate_cross_join",
    "push_down_filter",
    "single_distinct_aggregation_to_group_by",
    "common_sub_expression_eliminate",
    "extract_leaf_expressions",
    "push_down_leaf_projections",
    "optimize_projections",
)
_AT_RISK = re.compile(rf"{ARITHMETIC.pattern}|\bsum\(|<subquery>|Left(Semi|Anti) Join")
_UNSORTED_LIMIT = re.compile(r"Limit: .*\n *(?! |Sort:)")
# Above these, it matters which rows a LIMIT gets, or a condition needs more than a look at them.
_NOT_ANY_ROWS = r"Sort:|Mark Join|<subquery>|RecursiveQuery"
_NULL_AND_IN = (
    "DataFusion gets nulls wrong in this negated `{} IN (SELECT ...)`. For the rows that "
    "have no match, write NOT EXISTS (SELECT 1 FROM ... WHERE a = b). For SQL's own rule, by "
    "which a null lets no row pass, write <> ALL (SELECT ...) in place of NOT IN."
)
_REPEATS = (
    "DataFusion miscounts repeated rows under EXCEPT ALL and INTERSECT ALL. Leave out ALL, or "
    "number the repeats on both sides with row_number() OVER (PARTITION BY ...)."
)
_UNCHECKED = (
    "DataFusion's integers may overflow unseen after `{}` within a recursion. Move that step out "
    "of the recursion, or use the engine duckdb."
)


class Audit:
    """`runner` runs the probes. `typer` has no rule to optimise, and `joiner` no unwanted one."""

    def __init__(
        self, runner: SessionContext, typer: SessionContext, joiner: SessionContext, tables: Tables
    ) -> None:
        self._runner, self._typer, self._joiner = runner, typer, joiner
        self._tables = tables
        # A join does not say whether it was written as IN or as EXISTS. This plan does.
        self._written = ""
        # By name: all the rows of a recursive table, which stand in for those of each round.
        self._recursions: dict[str, DataFrame] = {}
        # By the name of the column that says if a row has a match: an IN's two sides.
        self._marks: dict[str, tuple[Any, Any, LogicalPlan]] = {}

    def check(self, frame: DataFrame) -> None:
        if _AT_RISK.search((plan := frame.logical_plan()).display_indent()):
            typed, joined = (
                context.create_dataframe_from_logical_plan(plan).optimized_logical_plan()
                for context in (self._typer, self._joiner)
            )
            self._written += typed.display_indent()
            # The probes must get the same first rows as the query, which reads other columns.
            self._tables.in_order |= bool(_UNSORTED_LIMIT.search(joined.display_indent()))
            self._visit(joined, joined)

    def _visit(self, plan: LogicalPlan, parent: LogicalPlan) -> Bounds:
        step, inputs, outer = variant_of(plan), plan.inputs(), self._recursions
        if (kind := kind_of(step)) == "RecursiveQuery":
            # Without its LIMIT, it may never end.
            whole = parent if kind_of(variant_of(parent)) == "Limit" else plan
            self._recursions = outer | {step.name(): self._rows(whole).alias(step.name())}
        bounds = Bounds(plan, [self._visit(each, plan) for each in inputs], self._rows)
        if kind == "Join":
            self._check_join(plan, parent, bounds)
        elif kind == "Filter":
            if self._is_at_risk(step.predicate()) and not self._fills_limit(plan, parent):
                self._check_conditions(self._rows(inputs[0]), _conditions_of(step), bounds)
        elif values := list(filter(self._is_at_risk, values_of(step))):
            rows = self._rows(inputs[0]) if inputs else self._runner.sql("SELECT 1")
            # Past a limit, a probe's condition cannot overtake those of the query.
            self._check_values(rows.limit(ALL_ROWS), values, bounds, kind != "Projection")
        self._recursions = outer
        return bounds

    def _fills_limit(self, plan: LogicalPlan, parent: LogicalPlan) -> bool:
        """Whether a LIMIT that takes any rows gets enough that rightly meet the conditions."""
        limit, text = variant_of(parent), plan.display_indent()
        if kind_of(limit) != "Limit" or self._recursions or re.search(_NOT_ANY_ROWS, text):
            return False
        try:
            count = min(sum(window_of(limit)), ALL_ROWS)
        except UnsuitedError:
            return False
        rows, conditions = self._rows(plan).limit(count), _conditions_of(variant_of(plan))
        places = [place for each in conditions for place in places_in(Place(each))]
        # With no inputs, bounds read no table, which would take longer than the query.
        suspects = overflows(rows, places, Bounds(plan, [], self._rows))
        harmless = (functions.coalesce(~each.test, datafusion.lit(True)) for each in suspects)
        return not suspects or rows.filter(*harmless).count() == count

    def _is_at_risk(self, value: Any) -> bool:
        text = name_of(value)
        return bool(_AT_RISK.search(text)) or any(mark in text for mark in self._marks)

    def _rows(self, plan: LogicalPlan) -> DataFrame:
        """A step within a recursion cannot run alone, so it is made anew."""
        if not any(
            f"TableScan: {name}\n" in f"{plan.display_indent()}\n" for name in self._recursions
        ):
            return self._runner.create_dataframe_from_logical_plan(plan)
        if (kind := kind_of(step := variant_of(plan))) == "TableScan":
            return self._recursions[step.table_name()]
        rows, *others = map(self._rows, plan.inputs())
        if kind == "Join" and "Mark" not in str(step.join_type()):
            how: Any = re.sub("^left(?=.)", "", str(step.join_type()).lower())
            return rows.join_on(others[0], *map(Expr, _conditions_of(step)), how=how)
        if kind == "Unnest":
            for name in (each for each in rows.schema().names if each.startswith("__unnest")):
                element = f"{name.removesuffix(')')},depth=1)"
                rows = rows.unnest_columns(name).with_column_renamed(quoted(name), element)
            return rows
        try:
            return applied(step, rows)
        except UnsuitedError:
            raise WrongAnswerError(_UNCHECKED.format(plan.display()[:100])) from None

    def _check_join(self, plan: LogicalPlan, parent: LogicalPlan, bounds: Bounds) -> None:
        (left, right), step = plan.inputs(), variant_of(plan)
        how, conditions = str(step.join_type()), _conditions_of(step)
        if step.null_equals_null():
            is_distinct = re.match(r"(SubqueryAlias: .*\s+)?Aggregate:", left.display_indent())
            if not is_distinct:
                self._check_repeats(self._rows(left), self._rows(right), step.on())
            return
        if any(map(self._is_at_risk, conditions)):
            if how == "Inner" and self._fills_limit(plan, parent):
                return
            pairs = self._rows(left).join_on(self._rows(right))
            # The query never tries the pairs that its WHERE rules out.
            is_narrowed = how == "Inner" and kind_of(after := variant_of(parent)) == "Filter"
            where = filterfalse(self._is_at_risk, _conditions_of(after) if is_narrowed else [])
            self._check_conditions(pairs, [*conditions, *where], bounds)
            if any("<subquery>" in name_of(each) for each in conditions):
                self.check(pairs.filter(*map(Expr, conditions)))
        if how not in ("LeftMark", "LeftAnti") or not (sides := self._sides_of_in(conditions)):
            return
        if how == "LeftMark":
            self._marks[f"{name_of(sides[1]).partition('.')[0]}.mark"] = *sides, right
        elif not _minds_nulls(self._rows(plan)) or len(conditions) > 1:
            self._check_nulls(self._rows(left), *sides, right)
            if not _columns_in([sides[0]]):
                # For a constant, it takes another condition's column for the one that IN tests.
                pairs = self._rows(left).join_on(self._rows(right))
                if any(has_rows(pairs.filter(c.is_null())) for c in _columns_in(conditions[1:])):
                    raise WrongAnswerError(_NULL_AND_IN.format(as_written(sides[0])))

    def _sides_of_in(self, conditions: list[Any]) -> tuple[Any, Any] | None:
        if not conditions or operator_of(conditions[0]) != "=":
            return None
        value, member = conditions[0].rex_call_operands()
        written = rf"{re.escape(name_of(value))} (NOT )?IN \(<subquery>"
        return (value, member) if re.search(written, self._written) else None

    def _check_nulls(self, rows: DataFrame, value: Any, member: Any, members: LogicalPlan) -> None:
        if not has_rows(self._rows(members).filter(Expr(member).is_null())):
            rows = rows.filter(Expr(value).is_null())
        if has_rows(rows):
            raise WrongAnswerError(_NULL_AND_IN.format(as_written(value)))

    def _check_repeats(self, left: DataFrame, right: DataFrame, keys: list[Any]) -> None:
        """One match settles all the repeats of a row, which is right if the right has as many."""
        names, side = [f"key{n}" for n in range(len(keys))], datafusion.col("side")
        left, right = (
            rows.select(*(Expr(key[at]).alias(name) for key, name in zip(keys, names)), sign)
            for at, rows in enumerate([left, right])
            for sign in [datafusion.lit(1 - 2 * at).alias("side")]
        )
        totals = [functions.sum(side).alias("surplus"), functions.min(side).alias("side")]
        groups = left.union(right).aggregate(names, totals)
        if has_rows(groups.filter(datafusion.col("surplus") > 0, side < 0)):
            raise WrongAnswerError(_REPEATS)

    def _check_conditions(self, rows: DataFrame, conditions: list[Any], bounds: Bounds) -> None:
        """Each meets the rows that pass those before it, and those that are not at risk."""
        # An equality keeps a later probe from trying every pair of two tables.
        for condition in sorted(
            conditions, key=lambda c: (self._is_at_risk(c), operator_of(c) != "=")
        ):
            if "<subquery>" in name_of(condition):
                continue
            places = list(places_in(Place(condition, takes_null_as_false=True)))
            # Apart, the sides of an equality each need the rows of just one table.
            for some in zip(places) if operator_of(condition) == "=" else [places]:
                check_arithmetic(rows, some, bounds)
            for place in places:
                if not place.takes_null_as_false and (sides := self._marks.get(name_of(place.of))):
                    has_no_match = place.guarded(Expr(place.of).cast(pa.int8())) == 0
                    self._check_nulls(rows.filter(has_no_match), *sides)
            rows = rows.filter(Expr(condition))

    def _check_values(
        self, rows: DataFrame, values: list[Any], bounds: Bounds, holds_subqueries: bool
    ) -> None:
        places = [place for value in values for place in places_in(Place(value))]
        for place in places:
            if holds_subqueries and place.of.variant_name() == "ScalarSubquery":
                self.check(rows.select(Expr(place.of)))
        check_arithmetic(rows, places, bounds)
        for place in places:
            is_in_sum = place.parent is not None and is_call(place.parent, "sum")
            if is_in_sum and name_of(place.of) == name_of(place.parent.rex_call_operands()[0]):
                check_sum(rows, place, bounds)


def _conditions_of(step: Any) -> list[Any]:
    if kind_of(step) == "Filter":
        return conjuncts(step.predicate())
    keys = [(Expr(left) == Expr(right)).expr for left, right in step.on()]
    return keys if step.filter() is None else [*keys, *conjuncts(step.filter())]


def _columns_in(values: list[Any]) -> list[Expr]:
    places = (place for value in values for place in places_in(Place(value)))
    return [Expr(place.of) for place in places if place.of.variant_name() == "Column"]


def _minds_nulls(anti_join: DataFrame) -> bool:
    """It does so only by a key, and a value that folds into a constant is none."""
    found = re.search("LeftAnti Join: .*", anti_join.optimized_logical_plan().display_indent())
    return bool(found and re.search(" = .* null_aware$", found[0]) and "Filter:" not in found[0])
