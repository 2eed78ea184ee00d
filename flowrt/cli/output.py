"""Printing results. Text from documents is shown as text: never as markup or control codes."""

import base64
import re
import sys
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rich.console import Console
    from rich.table import Table

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def print_json(value: Any) -> None:
    """One line, written at once."""
    import orjson

    options = orjson.OPT_APPEND_NEWLINE | orjson.OPT_NON_STR_KEYS | orjson.OPT_SERIALIZE_NUMPY
    sys.stdout.buffer.write(orjson.dumps(value, default=_base64, option=options))


def _base64(value: bytes) -> str:
    return base64.b64encode(value).decode()


def console(stderr: bool = False) -> "Console":
    from rich.console import Console

    return Console(stderr=stderr, markup=False, highlight=False, emoji=False)


def plain(text: str) -> str:
    return _CONTROL.sub(" ", text)


def excerpt(text: str, length: int = 240) -> str:
    words = " ".join(plain(text[: length * 4]).split())
    return words if len(words) <= length else words[: length - 1] + "…"


def table(*headings: str, left: int = 1) -> "Table":
    """The first `left` columns hold text, and the rest numbers."""
    from rich import box
    from rich.table import Table

    made = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for index, heading in enumerate(headings):
        made.add_column(heading, justify="left" if index < left else "right", overflow="fold")
    return made
