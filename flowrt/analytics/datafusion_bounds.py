"""How large the integers in one of DataFusion's plans can get, told without running its steps.

Most columns are far from overflow. One look at each shows that, where a search for a row that
overflows would repeat the query's joins, sorts and conditions.
"""

import math
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import datafusion
import pyarrow as pa
from datafusion import DataFrame, LogicalPlan, functions

from flowrt.analytics.datafusion_expressions import is_call, operands_of, operator_of, type_in
from flowrt.analytics.datafusion_plans import kind_of, values_of, variant_of
from flowrt.analytics.fields import quoted

# No query gets through more rows than this.
_MOST_ROWS = 2.0**40
_MEASURED = {"TableScan", "Values"}
_COUNTS = "count", "row_number", "rank", "dense_rank"
_CHOICES = "abs", "coalesce", "nullif", "greatest", "least", "min", "max", "lag", "lead"


class Bounds:
    """Those of one step, whose inputs have been checked. A bound that is unknown is infinite."""

    def __init__(
        self, plan: LogicalPlan, inputs: Sequence["Bounds"], run: Callable[[LogicalPlan], DataFrame]
    ) -> None:
        self._plan, self._inputs, self._run = plan, inputs, run
        self._kind = kind_of(variant_of(plan))
        self._columns: dict[str, float] = {}

    def fits(self, value: Any, rows: DataFrame, kind: pa.DataType) -> bool:
        """Whether an integer that this step computes from `rows` is sure to fit its type."""
        is_signed, bits = bool(pa.types.is_signed_integer(kind)), int(kind.bit_width)
        # With a margin for what floats round away.
        return is_signed and self._of(value, rows) < 0.999 * 2.0 ** (bits - 1)

    def _of(self, value: Any, rows: DataFrame) -> float:
        kind, operands, symbol = value.variant_name(), operands_of(value), operator_of(value)
        sizes = (self._of(each, rows) for each in operands)
        if kind == "Literal":
            constant = value.python_value().as_py() or 0
            return float(abs(constant)) if isinstance(constant, int) else math.inf
        if kind == "Column":
            return self._of_inputs(value.to_variant().name())
        if kind == "Cast" and pa.types.is_integer(before := type_in(rows, operands[0])):
            # A narrow type needs no closer look.
            return next(sizes) if before.bit_width == 64 else 2.0**before.bit_width
        if kind == "Case":
            return max(self._of(each, rows) for each in (*operands[1::2], operands[-1]))
        if kind in ("Alias", "Negative") or symbol in ("/", "%"):
            return next(sizes)
        if symbol in ("+", "-"):
            return sum(sizes)
        # At least 1, as nothing times infinity is not a number.
        if symbol == "*":
            return math.prod(max(each, 1) for each in sizes)
        if is_call(value, "sum"):
            return max(next(sizes), 1) * self._rows_in
        if is_call(value, *_COUNTS):
            return self._rows_in
        return max(sizes) if is_call(value, *_CHOICES) else math.inf

    def _of_inputs(self, name: str) -> float:
        """Of any column so named, whatever its table."""
        found = (each._of_column(name) for each in self._inputs if name in each._names)
        return max(found, default=math.inf)

    def _of_column(self, name: str) -> float:
        if name not in self._columns:
            self._columns[name] = self._traced(name)
        return self._columns[name]

    def _traced(self, name: str) -> float:
        schema = self._rows.schema()
        places = schema.get_all_field_indices(name)
        # What a measure holds depends on the columns that are scanned with it.
        if name.startswith("#") or not all(pa.types.is_integer(schema.types[n]) for n in places):
            return math.inf
        if self._kind in _MEASURED and len(places) == 1:
            size = functions.abs(datafusion.col(quoted(name)).cast(pa.float64()))
            return (
                self._rows.aggregate([], [functions.max(size)]).to_arrow_table()[0][0].as_py() or 0
            )
        if self._kind == "Union":
            return max(each._of_column(each._names[n]) for each in self._inputs for n in places)
        if self._passes_values:
            return self._of_inputs(name)
        values = values_of(variant_of(self._plan))
        kept = len(self._inputs[0]._names) if self._kind == "WindowExpr" else 0
        if not self._is_plain or kept + len(values) != len(schema):
            return math.inf
        return max(
            self._of_inputs(name) if n < kept else self._of(values[n - kept], self._inputs[0]._rows)
            for n in places
        )

    @cached_property
    def _rows(self) -> DataFrame:
        return self._run(self._plan)

    @cached_property
    def _names(self) -> list[str]:
        return list(self._rows.schema().names)

    @property
    def _passes_values(self) -> bool:
        """A LIMIT that stops early does too, but a look at the tables behind it would not stop."""
        reads_all = self._kind == "Limit" and self._inputs[0]._kind in ("Sort", "Aggregate")
        return reads_all or self._kind in ("Filter", "Sort", "Join", "SubqueryAlias")

    @property
    def _is_plain(self) -> bool:
        """Whether it computes its columns, and at most one row for each that it is given."""
        kinds = (each.variant_name() for each in values_of(variant_of(self._plan)))
        return (
            self._kind in ("Projection", "Aggregate", "WindowExpr") and "GroupingSet" not in kinds
        )

    @cached_property
    def _rows_in(self) -> float:
        return min(math.prod(each._rows_out + 1 for each in self._inputs), _MOST_ROWS)

    @cached_property
    def _rows_out(self) -> float:
        if self._kind in _MEASURED:
            return self._rows.count()
        adds_none = self._passes_values or self._is_plain or self._kind == "Union"
        return self._rows_in if adds_none else _MOST_ROWS
