"""Rows that people add to a table, and that are no records: units on top, and totals below."""

import math
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from flowrt.sources import cells
from flowrt.sources.objects import BadRecord
from flowrt.sources.tables import Row, fold

_UNIT = re.compile(r"\D{1,12}(?:(?<=m)[23][)\]]?)?")
_TOTAL = re.compile(r"(?:(?:grand )?totals?|sum|summe|gesamt|totaal|totale):?")
# Cells may have been rounded for display.
_TOLERANCE = 1e-3


def starts_with_units(rows: list[list[Any]], tag_columns: Collection[int]) -> bool:
    """Whether the first row has only short words, such as `kg` or `$`, and only above numbers."""
    if len(rows) < 3 or len(rows[0]) < 2:
        return False
    # A series often starts with a row of missing values, which is a record.
    if all(str(cell).strip().lower() in cells.MISSING for _, cell in _filled(rows[0])):
        return False
    for number, cell in _filled(rows[0]):
        if number not in tag_columns or not (isinstance(cell, str) and _UNIT.fullmatch(cell)):
            return False
        below = cells.column(rows[1:], number)
        if not cells.is_numeric(below) or any(map(_UNIT.fullmatch, below)):
            return False
    return True


def without_totals(
    rows: Iterator[Row], sample: list[list[Any]], converters: Mapping[int, cells.Convert]
) -> Iterator[Row]:
    """`sample` holds the first of the rows below the header."""
    if not (last := next(rows, None)):
        return
    for row in rows:
        yield last
        last = row
    if isinstance(last[1], BadRecord) or not _is_total(last[1], sample, converters):
        yield last


def _is_total(
    row: list[Any], sample: list[list[Any]], converters: Mapping[int, cells.Convert]
) -> bool:
    """It says so, and the rest are its columns' sums. Those of a long table exceed the sample's."""
    (_, label), *figures = _filled(row)
    above = [each for each in sample if each is not row]
    if not (_TOTAL.fullmatch(fold(label)) and figures and len(above) > 1):
        return False
    for number, cell in figures:
        if not (convert := converters.get(number)) or (stated := _number(convert, cell)) is None:
            return False
        found = sum(_number(convert, each[number]) or 0 for each in above if number < len(each))
        is_beyond = len(above) == len(sample) and abs(stated) > abs(found) > 0
        if not (is_beyond or math.isclose(stated, found, rel_tol=_TOLERANCE)):
            return False
    return True


def _filled(row: list[Any]) -> list[tuple[int, Any]]:
    return [(number, cell) for number, cell in enumerate(row) if str(cell).strip()]


def _number(convert: cells.Convert, cell: Any) -> float | None:
    try:
        value = convert(cell) if str(cell).strip() else None
    except BadRecord:
        return None
    return value if type(value) in (int, float) else None
