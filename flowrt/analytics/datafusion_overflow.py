"""Looks for a row whose integers DataFusion would wrap around, unless bounds rule that out."""

import operator
from collections.abc import Sequence
from functools import reduce
from typing import Any, NamedTuple

import pyarrow as pa
from datafusion import DataFrame, Expr, functions

from flowrt.analytics.datafusion_bounds import Bounds
from flowrt.analytics.datafusion_expressions import (
    Place,
    as_floats,
    as_written,
    is_arithmetic,
    is_small,
    name_of,
    type_in,
)
from flowrt.analytics.datafusion_plans import WrongAnswerError, has_rows

_WIDER = "Cast an operand: CAST(... AS DECIMAL(38, 0)) is exact; CAST(... AS DOUBLE) goes further."
_SIGNED = "That type has no negative numbers, so write CAST(... AS BIGINT) around each operand."


class Overflow(NamedTuple):
    """One that may happen. `test` is true of the rows where it does."""

    test: Expr
    value: Any
    kind: pa.DataType


def overflows(rows: DataFrame, places: Sequence[Place], bounds: Bounds) -> list[Overflow]:
    """A result that has wrapped is off from that in floats by the whole range of its type."""
    known: dict[str, bool] = {}

    def can_wrap(value: Any) -> bool:
        if value is None or not is_arithmetic(value):
            return False
        if (name := name_of(value)) not in known:
            kinds = (type_in(rows, each) for each in value.rex_call_operands())
            known[name] = all(map(pa.types.is_integer, kinds))
        return known[name]

    found = []
    # What wraps within a formula, and leaves its result right, does no harm.
    for place in (each for each in places if can_wrap(each.of) and not can_wrap(each.parent)):
        if not bounds.fits(place.of, rows, kind := type_in(rows, place.of)):
            error = functions.abs(Expr(place.of).cast(pa.float64()) - as_floats(place.of, can_wrap))
            test = place.guarded(error) > 2.0 ** (kind.bit_width - 1)
            found.append(Overflow(test, place.of, kind))
    return found


def check_arithmetic(rows: DataFrame, places: Sequence[Place], bounds: Bounds) -> None:
    suspects = overflows(rows, places, bounds)
    # One pass clears them all.
    tests = [each.test for each in suspects]
    if len(tests) > 1 and not has_rows(rows.filter(reduce(operator.or_, tests))):
        return
    for test, value, kind in suspects:
        if has_rows(rows.filter(test)):
            # Ranks and the lengths of lists are unsigned.
            fix = _WIDER if pa.types.is_signed_integer(kind) else _SIGNED
            raise WrongAnswerError(f"`{as_written(value)}` overflows its type, {kind}. {fix}")


def check_sum(rows: DataFrame, place: Place, bounds: Bounds) -> None:
    """No sum of some of the terms is larger than that of all their magnitudes."""
    if pa.types.is_integer(kind := type_in(rows, term := place.of)) and not is_small(term):
        if bounds.fits(place.parent, rows, pa.int64()):
            return
        most, wider = 2.0**63, "DECIMAL(38, 0)"
    elif pa.types.is_decimal(kind) and kind.precision > 28:
        most, wider = 10.0 ** (38 - kind.scale), "DOUBLE"
    else:
        return
    total = functions.sum(place.guarded(functions.abs(Expr(term).cast(pa.float64()))))
    # With a margin for what floats round away.
    if (rows.aggregate([], [total]).to_arrow_table()[0][0].as_py() or 0) > 0.999 * most:
        raise WrongAnswerError(
            f"the sum of `{as_written(term)}` may overflow its type, {kind}. "
            f"Use sum(CAST(... AS {wider}))."
        )
