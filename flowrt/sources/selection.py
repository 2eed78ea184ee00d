"""Which of an input's files are read, by what, and with which tags."""

import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Literal, NamedTuple

import xxhash

from flowrt.sources import formats
from flowrt.sources.inputs import Input
from flowrt.sources.patterns import Patterns
from flowrt.sources.places import Found, Passed
from flowrt.spec.model import FlowSpec

# Raising it has every file read again, by paid readers too. Do so if most files give other text.
READERS_VERSION = 2
# A stamp starts with a hash of the file's size and time, which a move keeps.
MOVE_BYTES = 6


class File(NamedTuple):
    """`reader` is the number of one of the flow's readers, if one takes this file."""

    id: str
    relative: str
    path: bytes
    size: int
    type: str
    holds: Literal["document", "records"]
    reader: int | None
    modified: float | None
    side_tags: dict[str, Any] | None
    # Equal stamps mean that reading the file again would change nothing.
    stamp: bytes

    def tags(self) -> dict[str, Any]:
        tags: dict[str, Any] = {"folders": self.relative.split("/")[:-1], "type": self.type}
        if self.modified is not None:
            tags["modified"] = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(self.modified))
        return tags


class Selection:
    def __init__(self, source: Input, flow: FlowSpec, shape: str, workspace: Path) -> None:
        self._source, self._workspace = source, str(workspace)
        spec = source.spec
        self._include, self._exclude = Patterns(spec.include), Patterns(spec.exclude)
        self._records = Patterns(spec.records)
        self._also_text = {formats.type_of(pattern) for pattern in spec.include}
        self._readers = [(Patterns([each.pattern]), each.executor) for each in flow.readers]
        self._media = flow.media_types
        selecting = {"source", "include", "exclude", "follow_links", "records", "prune"}
        pacing = {"needs", "concurrency", "preserve_order", "after_failure"}
        mapping = spec.model_dump(exclude=selecting | pacing | {"tags_from"})
        # Stored stamps depend on this spelling.
        self._settings = {
            "document": repr(repr([READERS_VERSION, shape, spec.collection, spec.encoding])),
            "records": repr(repr([READERS_VERSION, shape, mapping])),
        }

    def id_of(self, relative: str) -> str:
        prefix = self._source.prefix
        return f"{prefix.removesuffix('/')}/{relative}" if relative else prefix

    def files(
        self, side_tags: Callable[[str], dict[str, Any] | None], only: frozenset[str] = frozenset()
    ) -> Iterator[File | Passed]:
        side_table = os.fsencode(self._source.spec.tags_from or "")
        for found in self._source.place.files(self._enter, only):
            name = found.relative or self._source.place.name.partition("::")[0].rpartition("/")[2]
            if self._exclude.match(name):
                continue
            if isinstance(found, Passed):
                yield found
            elif found.path != side_table and (not self._include or self._include.match(name)):
                yield self._file(found, name, side_tags(name) if side_table else None)

    def admits(self, relative: str) -> bool:
        """Whether the patterns let a file at this path be read."""
        return not self._exclude.match(relative) and (
            not self._include or self._include.match(relative)
        )

    def _enter(self, relative: str, path: str) -> bool:
        return path != self._workspace and not self._exclude.match(relative)

    def _file(self, found: Found, name: str, side_tags: dict[str, Any] | None) -> File | Passed:
        type = formats.type_of(name)
        holds: Literal["document", "records"] = "document"
        reader = self._reader_of(name)
        if reader is None:
            if not self._is_readable(type):
                return Passed(found.relative, f".{type}" if type else "with no extension")
            is_direct = not self._source.place.is_folder
            if type in formats.RECORD_TYPES and (is_direct or self._records.match(name)):
                holds = "records"
        id = self.id_of(found.relative)
        by = reader is not None and self._readers[reader][1].fingerprint
        outside = f"{found.size} {found.modified}"
        rest = f"{found.state!r}, {id!r}, {found.relative!r}, {found.path!r}, {by!r}, {side_tags}"
        stamp = xxhash.xxh3_64_digest(outside.encode())[:MOVE_BYTES]
        stamp += xxhash.xxh3_64_digest(f"{outside} ({self._settings[holds]}, {rest})".encode())
        return File(
            id, found.relative, found.path, found.size, type, holds, reader, found.modified,
            side_tags, stamp,
        )  # fmt: skip

    def _reader_of(self, name: str) -> int | None:
        for number, (patterns, _) in enumerate(self._readers):
            if patterns.match(name):
                return number
        return None

    def _is_readable(self, type: str) -> bool:
        if mime_type := formats.MEDIA_TYPES.get(type):
            # A pod opens the file itself, so it must be local.
            return mime_type.startswith(self._media) and not self._source.place.url
        return type in formats.DOCUMENT_TYPES or type in self._also_text
