"""The parts of one of DataFusion's expressions, and the rows for which each part counts."""

import operator
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import pyarrow as pa
from datafusion import DataFrame, Expr, functions

# As a plan prints it.
ARITHMETIC = re.compile(r" [-+*] |\(- ")

_OPERATORS = {"+": operator.add, "-": operator.sub, "*": operator.mul}
_LEAVES = {"Column", "OuterReferenceColumn", "Literal", "GroupingSet"}
_LEAVES |= {"ScalarSubquery", "InSubquery", "Exists", "SetComparison"}
# The Python API hides FILTER, OVER, ORDER BY and grouping sets. These are the ways to them, by the
# numbers of the fields in DataFusion's protocol buffers.
_FILTERS = {"WindowFunction": [(18, 13)], "AggregateFunction": [(19, 3)]}
_KEYS = {
    "WindowFunction": [(18, 5), (18, 6, 1)],
    "AggregateFunction": [(19, 4, 1)],
    "GroupingSet": [(22, 1, 1), (23, 1), (24, 1)],
}


class Place(NamedTuple):
    """An expression within another. It counts only for the rows that pass its guards."""

    of: Any
    parent: Any = None
    guards: tuple[Expr, ...] = ()
    takes_null_as_false: bool = False

    def guarded(self, number: Expr) -> Expr:
        """Null for other rows, where it might raise. A CASE of booleans would be tried on all."""
        for guard in reversed(self.guards):
            number = functions.when(guard, number).end()
        return number


def places_in(place: Place) -> Iterator[Place]:
    yield place
    for each in _inner(place):
        yield from places_in(each)


def _inner(place: Place) -> Iterator[Place]:
    value, _, guards, is_condition = place
    operands = operands_of(value)
    if value.variant_name() == "Case":
        for test, result in zip(operands[::2], operands[1::2]):
            yield Place(test, value, guards, True)
            yield Place(result, value, (*guards, Expr(test)), is_condition)
            guards = (*guards, _is_not(True, test))
        for otherwise in operands[len(operands) // 2 * 2 :]:
            yield Place(otherwise, value, guards, is_condition)
    elif operator_of(value) in ("AND", "OR"):
        # One side can settle the matter, but only the left one is sure to have been checked.
        (left, right), settling = operands, operator_of(value) == "OR"
        after = [_is_not(settling, right)] * (right.variant_name() in ("IsNull", "IsNotNull"))
        yield Place(left, value, (*guards, *after), is_condition)
        yield Place(right, value, (*guards, _is_not(settling, left)), is_condition)
    elif is_call(value, "coalesce", "nvl"):
        for each in operands:
            yield Place(each, value, guards)
            guards = (*guards, Expr(each).is_null())
    else:
        filters = _hidden(value, _FILTERS)
        yield from (Place(each, value, guards, True) for each in filters)
        yield from (Place(each, value, guards) for each in _hidden(value, _KEYS))
        yield from (Place(each, value, (*guards, *map(Expr, filters))) for each in operands)


def conjuncts(condition: Any) -> list[Any]:
    if operator_of(condition) != "AND":
        return [condition]
    return [each for side in operands_of(condition) for each in conjuncts(side)]


def is_arithmetic(value: Any) -> bool:
    return operator_of(value) in _OPERATORS or value.variant_name() == "Negative"


def is_call(value: Any, *names: str) -> bool:
    return value.variant_name().endswith("Function") and name_of(value).partition("(")[0] in names


def as_floats(value: Any, can_wrap: Callable[[Any], bool]) -> Expr:
    if not can_wrap(value):
        return Expr(value).cast(pa.float64())
    *left, right = (as_floats(each, can_wrap) for each in operands_of(value))
    found: Expr = _OPERATORS[operator_of(value)](left[0], right) if left else right * -1.0
    return found


def is_small(term: Any) -> bool:
    """Whether a sum of it cannot overflow: it is a count, or a choice of small constants."""
    if term.variant_name() == "Case":
        operands = operands_of(term)
        return all(map(is_small, [*operands[1::2], operands[-1]]))
    return bool(re.fullmatch(r"Int64\(-?\d{1,6}\)|\w+\.#count:.*", name_of(term)))


def name_of(value: Any) -> str:
    return str(value.canonical_name())


def as_written(value: Any) -> str:
    return re.sub(r"\b(?:U?Int|Float)\d+\((-?[\d.]+)\)", r"\1", value.schema_name())


def operator_of(value: Any) -> str:
    return str(value.to_variant().op()) if value.variant_name() == "BinaryExpr" else ""


def type_in(rows: DataFrame, value: Any) -> pa.DataType:
    return rows.select(Expr(value)).schema().types[0]


def _is_not(truth: bool, condition: Any) -> Expr:
    return functions.coalesce(Expr(condition) != truth, Expr.literal(True))


def operands_of(value: Any) -> list[Any]:
    if (kind := value.variant_name()) == "Alias":
        return [value.to_variant().expr()]
    return [] if kind in _LEAVES else list(value.rex_call_operands())


def _hidden(value: Any, ways: dict[str, Any]) -> list[Any]:
    # A subquery cannot be serialised.
    if (kind := value.variant_name()) not in ways or "<subquery>" in name_of(value):
        return []
    data = Expr(value).to_bytes()
    return [Expr.from_bytes(part).expr for way in ways[kind] for part in _parts(data, way)]


def _parts(message: bytes, way: Sequence[int]) -> list[bytes]:
    from google.protobuf import empty_pb2, unknown_fields  # type: ignore[import-untyped]

    if not way:
        return [message]
    fields = unknown_fields.UnknownFieldSet(empty_pb2.Empty.FromString(message))
    return [part for f in fields if f.field_number == way[0] for part in _parts(f.data, way[1:])]
