"""JSON Lines from standard input or a named pipe, as they arrive."""

import os
import select
import sys
from collections.abc import Iterator
from contextlib import nullcontext
from time import monotonic
from typing import TYPE_CHECKING

from flowrt.errors import UsageError
from flowrt.sources.formats import MAX_RECORD_CHARACTERS
from flowrt.sources.places import Feed, printable

if TYPE_CHECKING:
    from flowrt.sources.intake import Flowing, Intake

_BLOCK = 1 << 20
# After this much waiting, the lines at hand are sent on.
_PAUSE_SECONDS = 0.05


class Pipe(Feed):
    def __init__(self, path: str | None = None) -> None:
        self._path, self.address = path, path or "-"
        self.name = self.root_name = printable(os.path.abspath(path)) if path else "stdin"

    def writes(self, intake: "Intake") -> "Flowing":
        with open(self._path, "rb") if self._path else nullcontext(sys.stdin.buffer) as pipe:
            yield from intake.json_lines(_lines_as_they_come(pipe.fileno()))


def _lines_as_they_come(descriptor: int) -> Iterator[list[bytes | None] | None]:
    """Runs of whole lines, with None for one that is too long; and None before a wait."""
    unfinished, is_skipping, is_first, waited = bytearray(), False, True, 0.0
    while True:
        started = monotonic()
        if not select.select([descriptor], [], [], max(0.0, _PAUSE_SECONDS - waited))[0]:
            yield None
            started, waited = monotonic(), 0.0
            select.select([descriptor], [], [])
        waited += monotonic() - started
        if not (block := os.read(descriptor, _BLOCK)):
            break
        if is_first and block.startswith((b"\xff\xfe", b"\xfe\xff", b"\x1f\x8b")):
            raise UsageError("piped input must be JSON Lines in UTF-8; name the file instead")
        is_first = False
        *ends, rest = block.split(b"\n")
        if ends:
            lines: list[bytes | None] = [None if is_skipping else bytes(unfinished + ends[0])]
            yield [*lines, *ends[1:]]
            unfinished, is_skipping = bytearray(), False
        unfinished += rest
        if len(unfinished) > MAX_RECORD_CHARACTERS:
            unfinished, is_skipping = bytearray(), True
    if unfinished or is_skipping:
        yield [None if is_skipping else bytes(unfinished)]
