"""The parts of one of DataFusion's expressions, and the rows for which each part counts."""

import operator
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import pyarrow as pa
from datafusion import Expr, functions

# As a plan prints it.
ARITHMETIC = re.compile(r" [-+*] |\(- ")

_OPERATORS = {"+": operator.add, "-": operator.sub, "*": operator.mul}
_LEAVES = ("Column", "Literal", "ScalarSubquery", "InSubquery", "Exists", "SetComparison")
# The Python API hides FILTER, OVER, ORDER BY and grouping sets. These are the ways to all the
# operands of such expressions, by the numbers of the fields in DataFusion's protocol buffers.
_FIELDS = {
    "WindowFunction": [(18, 4), (18, 5), (18, 6, 1), (18, 13)],
    "AggregateFunction": [(19, 2), (19, 3), (19, 4, 1)],
    "GroupingSet": [(22, 1, 1), (23, 1), (24, 1)],
}


class Place(NamedTuple):
    """An expression within another. It counts only for the rows that pass its guards."""

    of: Any
    guards: tuple[Expr, ...]
    takes_null_as_false: bool

    def guarded(self, number: Expr) -> Expr:
        """Null for other rows, where it might raise. A CASE of booleans would be tried on all."""
        for guard in reversed(self.guards):
            number = functions.when(guard, number).end()
        return number


def places_in(
    value: Any, guards: tuple[Expr, ...] = (), is_condition: bool = False, in_formula: bool = False
) -> Iterator[Place]:
    """Of a formula made of +, - and *, only the whole is a place."""
    if not (in_formula and is_arithmetic(value)):
        yield Place(value, guards, is_condition)
    operands = _operands(value)
    if value.variant_name() == "Case":
        for test, result in zip(operands[::2], operands[1::2]):
            yield from places_in(test, guards, is_condition=True)
            yield from places_in(result, (*guards, Expr(test)), is_condition)
            guards = (*guards, _is_not(True, test))
        for otherwise in operands[len(operands) // 2 * 2 :]:
            yield from places_in(otherwise, guards, is_condition)
    elif operator_of(value) in ("AND", "OR"):
        left, right = operands
        # One side can settle the matter, but only the left one is sure to have been checked.
        settling = operator_of(value) == "OR"
        is_plain = right.variant_name() in ("IsNull", "IsNotNull")
        after = [_is_not(settling, right)] if is_plain else []
        yield from places_in(left, (*guards, *after), is_condition)
        yield from places_in(right, (*guards, _is_not(settling, left)), is_condition)
    else:
        for each in operands:
            yield from places_in(each, guards, in_formula=is_arithmetic(value))


def conjuncts(condition: Any) -> list[Any]:
    if operator_of(condition) != "AND":
        return [condition]
    return [each for side in _operands(condition) for each in conjuncts(side)]


def is_arithmetic(value: Any) -> bool:
    return operator_of(value) in _OPERATORS or value.variant_name() == "Negative"


def as_floats(value: Any) -> Expr:
    if not is_arithmetic(value):
        return Expr(value).cast(pa.float64())
    *left, right = map(as_floats, _operands(value))
    found: Expr = _OPERATORS[operator_of(value)](left[0], right) if left else right * -1.0
    return found


def is_small(term: Any) -> bool:
    """Whether a sum of it cannot overflow: it is a count, or a choice of small constants."""
    if term.variant_name() == "Case":
        operands = _operands(term)
        return all(map(is_small, [*operands[1::2], operands[-1]]))
    return bool(re.fullmatch(r"Int64\(-?\d{1,6}\)|\w+\.#count:.*", name_of(term)))


def name_of(value: Any) -> str:
    return str(value.canonical_name())


def operator_of(value: Any) -> str:
    return str(value.to_variant().op()) if value.variant_name() == "BinaryExpr" else ""


def _is_not(truth: bool, condition: Any) -> Expr:
    return functions.coalesce(Expr(condition) != truth, Expr.literal(True))


def _operands(value: Any) -> list[Any]:
    kind = value.variant_name()
    # A subquery cannot be serialised.
    if kind in _FIELDS and ARITHMETIC.search(text := name_of(value)) and "<subquery>" not in text:
        data = Expr(value).to_bytes()
        return [Expr.from_bytes(part).expr for way in _FIELDS[kind] for part in _parts(data, way)]
    if kind == "Alias":
        return [value.to_variant().expr()]
    return [] if kind in (*_LEAVES, "GroupingSet") else list(value.rex_call_operands())


def _parts(message: bytes, way: Sequence[int]) -> list[bytes]:
    from google.protobuf import empty_pb2, unknown_fields  # type: ignore[import-untyped]

    if not way:
        return [message]
    fields = unknown_fields.UnknownFieldSet(empty_pb2.Empty.FromString(message))
    return [part for f in fields if f.field_number == way[0] for part in _parts(f.data, way[1:])]
