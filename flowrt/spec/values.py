"""The kinds of value that the keys of a flow file take, each with its check."""

import codecs
import re
import string
from collections.abc import Callable
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, ByteSize, Field

_MIN_MEMORY = 1 << 20


def no_boolean_as_number(value: object, validate: Callable[[object], Any]) -> Any:
    """pydantic would take `replicas: yes` for 1."""
    checked = validate(value)
    if isinstance(value, bool) and isinstance(checked, int | float) and checked is not value:
        raise ValueError("it should be a number")
    return checked


def _matching(pattern: str, advice: str) -> AfterValidator:
    def check(text: str) -> str:
        if not re.fullmatch(pattern, text):
            raise ValueError(advice)
        return text

    return AfterValidator(check)


def _as_list(value: object) -> object:
    return value if isinstance(value, list | tuple | set | frozenset) else [value]


def _encoding(name: str) -> str:
    try:
        "".encode(name)
    except LookupError:
        raise ValueError("no encoding has that name; try utf-8, cp1251 or shift_jis") from None
    return codecs.lookup(name).name


def _template(text: str) -> str:
    for _, name, style, conversion in string.Formatter().parse(text):
        if name == "" or style or conversion:
            raise ValueError("write each field as {name}, and a brace itself twice")
    return text


def _cards(count: float) -> float:
    if count and (count < 0.01 or (count > 1 and count % 1)):
        raise ValueError("give a whole number, or a share from 0.01 to 1")
    return count


def _memory(size: ByteSize) -> ByteSize:
    if size < _MIN_MEMORY:
        raise ValueError("that is a number of bytes; add a unit, as in 500MB")
    return size


Names = Annotated[list[str], BeforeValidator(_as_list, json_schema_input_type=list[str] | str)]
Size = Annotated[ByteSize, Field(gt=0)]
Memory = Annotated[ByteSize, AfterValidator(_memory)]
Cards = Annotated[float, Field(ge=0), AfterValidator(_cards)]
Encoding = Annotated[str, AfterValidator(_encoding)]
Template = Annotated[str, AfterValidator(_template)]
Uses = str | dict[str, Any]
AfterFailure = Literal["try", "skip"]

_Polling = Literal["ANY", "ALL", "ALL_ASYNC"]
Polling = Annotated[
    _Polling,
    BeforeValidator(
        lambda value: value.upper() if isinstance(value, str) else value,
        json_schema_input_type=_Polling | Literal["any", "all", "all_async"],
    ),
]

_NAME_ADVICE = "letters, digits and underscores, and do not start with a digit"
PodName = Annotated[str, _matching(r"[A-Za-z_]\w*", f"use only {_NAME_ADVICE}")]
TableName = Annotated[str, _matching(r"[a-z_][a-z0-9_]*", f"use only lower-case {_NAME_ADVICE}")]
Delimiter = Annotated[
    str, _matching(r"(?s).", r'give one character; a tab is "\t", in those quotes')
]
RemotePath = Annotated[
    str, _matching(r"/.*", "give an absolute path, since it is on another machine")
]
ColumnType = Annotated[
    str,
    _matching(
        r"string|number|boolean|date|.*%.*",
        "use string, number, boolean, date, or a date format such as %d/%m/%Y",
    ),
]
Environment = dict[
    Annotated[str, _matching(r"[^=\0]+", "write each variable as `NAME: value`")],
    Annotated[
        str,
        BeforeValidator(lambda value: "" if value is None else value),
        _matching(r"[^\0]*", "the environment cannot hold a null character"),
    ],
]

_Label = Annotated[
    str,
    _matching(
        r"[A-Za-z0-9]([\w./-]*[A-Za-z0-9])?",
        "a label is letters and digits, with `-`, `_`, `.` or `/` between them",
    ),
]
_Labels = Annotated[dict[_Label, _Label], Field(min_length=1)]
LabelSets = Annotated[
    list[_Labels],
    Field(min_length=1),
    BeforeValidator(_as_list, json_schema_input_type=list[_Labels] | _Labels),
]
