"""Printing results. Text from documents is shown as text: never as markup or control codes."""

import contextlib
import re
import sys
import threading
from collections.abc import Iterable
from itertools import islice
from typing import TYPE_CHECKING, Any

import click

if TYPE_CHECKING:
    from rich.console import Console
    from rich.table import Table

# Exit statuses, besides those of errors.
SOME_FAILED, INTERRUPTED = 3, 130

# Set by the first Ctrl-C, after which a run still waits for its documents in flight.
stopping = threading.Event()

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_LINES_AT_ONCE = 64


def print_json(value: Any) -> None:
    print_json_lines([value])


def print_json_lines(values: Iterable[Any]) -> None:
    """Several to a write, which counts where standard output has no buffer."""
    from flowrt.json_text import to_json

    lines = map(to_json, values)
    while some := list(islice(lines, _LINES_AT_ONCE)):
        sys.stdout.buffer.write(b"\n".join([*some, b""]))


def note(message: str) -> None:
    """For whatever is no result. Work goes on if nobody reads it."""
    with contextlib.suppress(BrokenPipeError):
        click.echo(plain(message), err=True)


def spelled(value: Any) -> str:
    """A tag's value: text as it is, and anything else as in a filter."""
    from flowrt.json_text import to_json

    return value if isinstance(value, str) else to_json(value).decode()


def tag_list(tags: dict[str, Any]) -> str:
    return ", ".join(f"{name}: {spelled(value)}" for name, value in tags.items())


def console(stderr: bool = False) -> "Console":
    from rich.console import Console

    class Screen(Console):
        def on_broken_pipe(self) -> None:
            """rich would exit with status 1, whatever the command has done."""
            self.quiet = True

    return Screen(stderr=stderr, markup=False, highlight=False, emoji=False)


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
