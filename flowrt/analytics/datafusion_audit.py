"""Refuses a query that DataFusion would answer wrongly in silence.

It has no setting against these faults: integers wrap around, a subquery's IN is false where it
should be null, and EXCEPT ALL and INTERSECT ALL do not count repeats. Nor can a plan be changed
from Python. So for each place in a plan that is at risk, a probe looks for a row that would go
wrong, and a query whose rows are harmless runs as it is.
"""

import operator
import re
from collections.abc import Sequence
from functools import reduce
from typing import Any

import datafusion
import pyarrow as pa
from datafusion import DataFrame, Expr, LogicalPlan, SessionContext, functions

from flowrt.analytics.datafusion_expressions import (
    ARITHMETIC,
    Place,
    as_floats,
    conjuncts,
    is_arithmetic,
    is_call,
    is_small,
    name_of,
    operator_of,
    places_in,
)
from flowrt.analytics.datafusion_plans import ALL_ROWS, UnsuitedError, applied, kind_of, variant_of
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


class WrongAnswerError(Exception):
    pass


class Audit:
    """`runner` runs the probes. `typer` has no rule to optimise, and `joiner` no unwanted one."""

    def __init__(
        self, runner: SessionContext, typer: SessionContext, joiner: SessionContext
    ) -> None:
        self._runner, self._typer, self._joiner = runner, typer, joiner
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
            self._visit(joined, joined)

    def _visit(self, plan: LogicalPlan, parent: LogicalPlan) -> None:
        step, inputs, outer = variant_of(plan), plan.inputs(), self._recursions
        if (kind := kind_of(step)) == "RecursiveQuery":
            # Without its LIMIT, it may never end.
            whole = parent if kind_of(variant_of(parent)) == "Limit" else plan
            self._recursions = outer | {step.name(): self._rows(whole).alias(step.name())}
        for each in inputs:
            self._visit(each, plan)
        if kind == "Join":
            self._check_join(plan, step)
        elif kind == "Filter" and self._is_at_risk(step.predicate()):
            self._check_conditions(self._rows(inputs[0]), conjuncts(step.predicate()))
        elif values := list(filter(self._is_at_risk, _values_of(step))):
            rows = self._rows(inputs[0]) if inputs else self._runner.sql("SELECT 1")
            # Past a limit, a probe's condition cannot overtake those of the query.
            self._check_values(rows.limit(ALL_ROWS), values, holds_subqueries=kind != "Projection")
        self._recursions = outer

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

    def _check_join(self, plan: LogicalPlan, step: Any) -> None:
        left, right = plan.inputs()
        how, conditions = str(step.join_type()), _conditions_of(step)
        if step.null_equals_null():
            is_distinct = re.match(r"(SubqueryAlias: .*\s+)?Aggregate:", left.display_indent())
            if not is_distinct:
                self._check_repeats(self._rows(left), [Expr(key) for key, _ in step.on()])
            return
        if any(map(self._is_at_risk, conditions)):
            pairs = self._rows(left).join_on(self._rows(right))
            self._check_conditions(pairs, conditions)
            if any("<subquery>" in name_of(each) for each in conditions):
                self.check(pairs.filter(*map(Expr, conditions)))
        if how not in ("LeftMark", "LeftAnti") or not (sides := self._sides_of_in(conditions)):
            return
        if how == "LeftMark":
            self._marks[f"{name_of(sides[1]).partition('.')[0]}.mark"] = *sides, right
            return
        # Its join that minds nulls is right only for a column and a subquery that stands alone.
        # For a constant, it takes another condition's column for the one that IN tests.
        stands_alone, kinds = (
            len(conditions) == 1,
            [p.of.variant_name() for p in places_in(Place(sides[0]))],
        )
        if not stands_alone and "Column" not in kinds:
            raise WrongAnswerError(_NULL_AND_IN.format(_as_written(sides[0])))
        if not (stands_alone and kinds == ["Column"] and plan.display().endswith("null_aware")):
            self._check_nulls(self._rows(left), *sides, right)

    def _sides_of_in(self, conditions: list[Any]) -> tuple[Any, Any] | None:
        if not conditions or operator_of(conditions[0]) != "=":
            return None
        value, member = conditions[0].rex_call_operands()
        written = rf"{re.escape(name_of(value))} (NOT )?IN \(<subquery>"
        return (value, member) if re.search(written, self._written) else None

    def _check_nulls(self, rows: DataFrame, value: Any, member: Any, members: LogicalPlan) -> None:
        if not _has_rows(self._rows(members).filter(Expr(member).is_null())):
            rows = rows.filter(Expr(value).is_null())
        if _has_rows(rows):
            raise WrongAnswerError(_NULL_AND_IN.format(_as_written(value)))

    def _check_repeats(self, rows: DataFrame, keys: list[Expr]) -> None:
        counts = rows.aggregate(keys, [functions.count_star().alias("#rows")])
        if _has_rows(counts.filter(datafusion.col('"#rows"') > 1)):
            raise WrongAnswerError(_REPEATS)

    def _check_conditions(self, rows: DataFrame, conditions: list[Any]) -> None:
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
                self._check_arithmetic(rows, some)
            for place in places:
                if not place.takes_null_as_false and (sides := self._marks.get(name_of(place.of))):
                    has_no_match = place.guarded(Expr(place.of).cast(pa.int8())) == 0
                    self._check_nulls(rows.filter(has_no_match), *sides)
            rows = rows.filter(Expr(condition))

    def _check_values(self, rows: DataFrame, values: list[Any], holds_subqueries: bool) -> None:
        places = [place for value in values for place in places_in(Place(value))]
        for place in places:
            if holds_subqueries and place.of.variant_name() == "ScalarSubquery":
                self.check(rows.select(Expr(place.of)))
        self._check_arithmetic(rows, places)
        for place in places:
            is_in_sum = place.parent is not None and is_call(place.parent, "sum")
            if is_in_sum and name_of(place.of) == name_of(place.parent.rex_call_operands()[0]):
                self._check_sum(rows, place)

    def _check_arithmetic(self, rows: DataFrame, places: Sequence[Place]) -> None:
        """A result that has wrapped is off from that in floats by the whole range of its type."""
        known: dict[str, bool] = {}

        def can_wrap(value: Any) -> bool:
            if value is None or not is_arithmetic(value):
                return False
            if (name := name_of(value)) not in known:
                kinds = (_type(rows, each) for each in value.rex_call_operands())
                known[name] = all(map(pa.types.is_integer, kinds))
            return known[name]

        suspects = []
        # What wraps within a formula, and leaves its result right, does no harm.
        for place in (each for each in places if can_wrap(each.of) and not can_wrap(each.parent)):
            kind = _type(rows, place.of)
            error = functions.abs(Expr(place.of).cast(pa.float64()) - as_floats(place.of, can_wrap))
            suspects.append((place.guarded(error) > 2.0 ** (kind.bit_width - 1), place.of, kind))
        # One pass clears them all.
        probes = [wraps for wraps, _, _ in suspects]
        if len(probes) > 1 and not _has_rows(rows.filter(reduce(operator.or_, probes))):
            return
        for wraps, value, kind in suspects:
            if _has_rows(rows.filter(wraps)):
                raise WrongAnswerError(
                    f"`{_as_written(value)}` overflows its type, {kind}. Cast an operand: "
                    "CAST(... AS DECIMAL(38, 0)) stays exact, and CAST(... AS DOUBLE) goes further."
                )

    def _check_sum(self, rows: DataFrame, place: Place) -> None:
        """No sum of some of the terms is larger than that of all their magnitudes."""
        if pa.types.is_integer(kind := _type(rows, term := place.of)) and not is_small(term):
            most, wider = 2.0**63, "DECIMAL(38, 0)"
        elif pa.types.is_decimal(kind) and kind.precision > 28:
            most, wider = 10.0 ** (38 - kind.scale), "DOUBLE"
        else:
            return
        total = functions.sum(place.guarded(functions.abs(Expr(term).cast(pa.float64()))))
        # With a margin for what floats round away.
        if (rows.aggregate([], [total]).to_arrow_table()[0][0].as_py() or 0) > 0.999 * most:
            raise WrongAnswerError(
                f"the sum of `{_as_written(term)}` may overflow its type, {kind}. "
                f"Use sum(CAST(... AS {wider}))."
            )


def _values_of(step: Any) -> list[Any]:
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


def _conditions_of(join: Any) -> list[Any]:
    keys = [(Expr(left) == Expr(right)).expr for left, right in join.on()]
    return keys if join.filter() is None else [*keys, *conjuncts(join.filter())]


def _type(rows: DataFrame, value: Any) -> pa.DataType:
    return rows.select(Expr(value)).schema().types[0]


def _has_rows(frame: DataFrame) -> bool:
    return bool(frame.limit(1).count())


def _as_written(value: Any) -> str:
    return re.sub(r"\b(?:U?Int|Float)\d+\((-?[\d.]+)\)", r"\1", value.schema_name())
