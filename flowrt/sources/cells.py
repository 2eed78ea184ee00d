"""From what a cell says to the number, date or truth value that it means."""

import contextlib
import math
import re
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from datetime import datetime
from functools import lru_cache, partial
from typing import Any

from flowrt.errors import UsageError
from flowrt.sources.objects import BadRecord

Convert = Callable[[Any], Any]

_CODE = re.compile(r"0\d+|\+\d{7,}")
_DIGIT = re.compile(r"\d")
# A number as Python writes it.
_PLAIN = re.compile(r"-?(?:0|[1-9]\d{0,17})(\.\d+)?", re.ASCII)
_NUMBERS = {
    mark: re.compile(
        rf"[-+−]?(?:0|[1-9]\d{{0,17}}|[1-9]\d{{0,2}}(?:[{group}'’ \xa0\u202f]\d{{3}}){{1,5}}|"
        rf"(?=[{mark}]\d))(?:[{mark}]\d+(?:[eE]\d+)?)?(?:[eE][-+]\d+)?",
        re.ASCII,
    )
    for mark, group in (".,", ",.")
}
_ANY_NUMBER = re.compile("|".join(each.pattern for each in _NUMBERS.values()), re.ASCII)
_ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d(?:[T ]\d\d:\d\d.*)?")
_LOOKS_DATED = re.compile(r"\d{1,4}[-/. ]+\w+[-/., ]+\d{1,4}|[A-Za-z]{3,9} \d{1,2},? \d{4}")
_DAYS = (
    *("%d/%m/%Y", "%m/%d/%Y", "%d/%m/%y", "%m/%d/%y", "%d-%m-%Y", "%m-%d-%Y", "%d.%m.%Y"),
    *("%Y/%m/%d", "%Y-%m-%d", "%d %b %Y", "%d %B %Y", "%d-%b-%Y", "%d-%b-%y"),
    *("%b %d, %Y", "%B %d, %Y"),
)
_TIMES = ("", " %H:%M", " %H:%M:%S", " %I:%M %p", " %I:%M:%S %p")
_ACCOUNTING = re.compile(r"\((.+)\)|(.*\d)-")
_CURRENCY = re.compile(r"(?:^|(?<=^[-+(]))([$€£¥₹]) ?|[ \xa0]?([$€£¥₹])$")
_ERRORS = frozenset({"#N/A", "#DIV/0!", "#VALUE!", "#REF!", "#NUM!", "#NAME?"})
MISSING = frozenset({"n/a", "na", "nan", "null", "-", *map(str.lower, _ERRORS)})
_BOOLEANS = {"true": True, "false": False}
_DECLARED_BOOLEANS = _BOOLEANS | {"yes": True, "no": False, "1": True, "0": False}


def texts(values: Iterable[Any]) -> list[str]:
    """The distinct ones. A 0 stands for a workbook's own numbers, which show no decimal mark."""
    each = (v.strip() if type(v) is str else "0" for v in values if type(v) in (str, int, float))
    return list(filter(None, dict.fromkeys(each)))


def column(rows: Iterable[list[Any]], index: int) -> list[str]:
    return texts(row[index] for row in rows if index < len(row))


def _bare(text: str) -> str:
    """An amount as a plain number: `($1.50)` is `-1.50`."""
    if len(text) > 40 or (text.isascii() and text[0].isdigit() and text[-1].isdigit()):
        return text
    text = _CURRENCY.sub("", text)
    if max(text, default="") >= "\uff01":
        text = unicodedata.normalize("NFKC", text)
    negative = _ACCOUNTING.fullmatch(text)
    return f"-{negative[1] or negative[2]}" if negative else text


def decimal_marks(values: Iterable[str]) -> set[str]:
    """The marks that some numbers show. `1,234` alone shows none, and `1,5` does."""
    shown = set()
    for value in (_bare(each) for each in values if not each.isdigit()):
        fitting = [mark for mark, number in _NUMBERS.items() if number.fullmatch(value)]
        if len(fitting) == 1:
            shown.update(fitting)
    return shown


def is_numeric(values: Sequence[str]) -> bool:
    """Whether all of a column's figures are amounts of one kind. `1,2` beside `1,2,3` is none."""
    figures = [each for each in values if _DIGIT.search(each, 0, 30) and each not in _ERRORS]
    if not figures or not all(map(_ANY_NUMBER.fullmatch, map(_bare, figures))):
        return False
    signs = (found[0].strip() for each in figures for found in _CURRENCY.finditer(each))
    return len(set(signs)) <= 1


def converter(name: str, declared: str | None, values: Sequence[str], mark: str | None) -> Convert:
    """How to read one column, given its first values and its decimal mark, if that is known."""
    if declared == "string":
        return str
    if declared == "number":
        return partial(_declared, name, "a number", partial(_declared_number, name, mark))
    if declared == "boolean":
        return partial(
            _declared, name, "true or false", lambda v: _DECLARED_BOOLEANS.get(v.lower())
        )
    if declared and declared != "date":
        return partial(_declared, name, f"a date like {declared}", partial(_date, declared))
    day = _day_format(name, values)
    if declared:
        return partial(_declared, name, "a date", partial(_any_date, day))
    if any(_CODE.fullmatch(value) for value in values):
        return lambda cell: cell.strip() if isinstance(cell, str) else cell
    return partial(_guess, name, mark, is_numeric(values), day)


def _declared(name: str, kind: str, read: Callable[[str], Any], cell: Any) -> Any:
    if not isinstance(cell, str | int):
        return cell
    if (value := read(str(cell).strip())) is None:
        raise BadRecord(f"`{name}` is {str(cell)[:50]!r}, which is not {kind}")
    return value


def _declared_number(name: str, mark: str | None, text: str) -> float | None:
    return _number(name, mark, re.sub(r"^0+(?=\d)", "", _bare(text)))


def _guess(name: str, mark: str | None, numeric: bool, day: str | None, cell: Any) -> Any:
    if not isinstance(cell, str):
        return cell
    text = cell.strip()
    if len(text) > 40:
        return text
    if (plain := _PLAIN.fullmatch(text)) and (mark == "." or not plain[1]):
        return float(text) if plain[1] else int(text)
    if text[:1].isalpha() and not numeric and not day:
        return _BOOLEANS.get(text.lower(), text)
    return _spelled(name, mark, numeric, day, text)


@lru_cache(1 << 14)
def _spelled(name: str, mark: str | None, numeric: bool, day: str | None, text: str) -> Any:
    is_plain = mark == "." and "," not in text and " " not in text
    if (numeric or is_plain) and not _CODE.fullmatch(text):
        number = _number(name, mark, _bare(text) if numeric else text)
        if number is not None or (numeric and text.lower() in MISSING):
            return number
    return _any_date(day, text) or _BOOLEANS.get(text.lower(), text)


def _number(name: str, mark: str | None, text: str) -> float | None:
    readings = set[float]()
    for each in mark or _NUMBERS:
        if _NUMBERS[each].fullmatch(text):
            plain = re.sub(rf"[^-\deE{each}]", "", text.replace("−", "-")).replace(each, ".")
            readings.add(int(plain) if plain.lstrip("-").isdigit() else float(plain))
    if len(readings) > 1:
        raise BadRecord(
            f"`{name}` is {text!r}, which may be {min(readings)} or {max(readings)}. "
            "Name the decimal mark with --decimal."
        )
    return next(filter(math.isfinite, readings), None)


def _day_format(name: str, values: Sequence[str]) -> str | None:
    dated = [each for each in dict.fromkeys(values) if len(each) <= 40 and _LOOKS_DATED.match(each)]
    dated = [each for each in dated if not _ISO_DATE.fullmatch(each)]
    fitting = [day for day in _DAYS if dated and all(_any_date(day, each) for each in dated)]
    for value in dated if len(fitting) > 1 else ():
        if _any_date(fitting[0], value) != _any_date(fitting[1], value):
            raise UsageError(
                f"`{name}` has dates such as {value!r}, with the day or the month first. Say "
                f"which with --type '{name}={fitting[0]}' or --type '{name}={fitting[1]}'."
            )
    return fitting[0] if fitting else None


def _any_date(day: str | None, text: str) -> str | None:
    if _ISO_DATE.fullmatch(text):
        with contextlib.suppress(ValueError):
            moment = datetime.fromisoformat(text)
            return text if len(text) == 10 or text[10] == "T" else moment.isoformat()
    return _date(day, text) if day else None


@lru_cache(4096)
def _date(day: str, text: str) -> str | None:
    """In ISO 8601, which sorts as time does."""
    for time in _TIMES if ":" in text and ":" not in day else ("",):
        with contextlib.suppress(ValueError, re.error):
            moment = datetime.strptime(text, day + time)
            return (moment if re.search("%[HI]", day + time) else moment.date()).isoformat()
    return None
