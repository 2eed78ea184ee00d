"""A live workspace as it stands at one commit, read while its writer goes on."""

import contextlib
import logging
import os
import sqlite3
import stat
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from urllib.parse import unquote_to_bytes, urlsplit

import xxhash

from flowrt import codec
from flowrt.document import Key, owner
from flowrt.errors import WorkspaceError
from flowrt.snapshots.tables import Slice
from flowrt.store.catalog import Catalog
from flowrt.store.ledger import Entry
from flowrt.store.manifest import Manifest
from flowrt.store.shard import Chunk, Record, chunk_range

log = logging.getLogger("flowrt")

# A slice ends at either. It is the unit of work and of memory for every command.
SLICE_ROWS, SLICE_BYTES = 8192, 8 << 20
# SQLite holds no value of 1 GB.
MAX_MEDIA_BYTES = 900_000_000
_WARNINGS_SHOWN = 10

_RECORD = "SELECT position, tags, uri, mime_type, text, media FROM records WHERE version = ?"
_CHUNKS = "SELECT id, tags, digest, vector, text, x'' FROM chunks WHERE rowid BETWEEN ? AND ?"


class Capture(Catalog):
    """`books` is a private copy of the ledger, which vanishes with the process."""

    def __init__(self, workspace: Path) -> None:
        # The catalog's pin comes first, and also spares every version published after it.
        super().__init__(workspace)
        self.books = self.enter_context(contextlib.closing(sqlite3.connect("")))
        self.ledger.db.connection.backup(self.books)
        # The writer notes an encoder before it publishes any of its vectors.
        self.manifest.encoders = Manifest.read(workspace).encoders
        self.stamp = self.ledger.db.stamp
        # By problem, the media files that could not be taken as they were indexed.
        self.media_problems: Counter[str] = Counter()

    def slices(self, stores: Sequence[str], where: str = "true") -> Iterator[Slice]:
        """In the order of writing. The last one may be empty."""
        made, size = Slice([], {name: [] for name in stores}), 0
        for row in self.books.execute(f"SELECT * FROM documents WHERE {where} ORDER BY version"):
            if len(made.entries) >= SLICE_ROWS or size >= SLICE_BYTES:
                yield made
                made, size = Slice([], {name: [] for name in stores}), 0
            key, entry = row[:2], Entry(*row[2:])
            made.entries.append((key, entry))
            for name in stores if entry.version else ():
                made.records[name].append(record := self._record(name, key, entry.version))
                size += len(record.tags) + len(record.text) + len(record.media or b"")
                size += sum(len(c.tags) + len(c.text) + len(c.vector or b"") for c in record.chunks)
        yield made

    def _record(self, store: str, key: Key, version: int) -> Record:
        shards = self.stores[store]
        db = shards[owner(key, len(shards))].db
        if not (rows := db.rows(_RECORD, version)):
            raise WorkspaceError(f"{db.path} lacks {key[1]!r}. `flowrt verify` tells more.")
        position, *fields = rows[0]
        if self.manifest.stores[store].holds == "chunks":
            chunks = list(map(Chunk._make, db.rows(_CHUNKS, *chunk_range(position, position))))
            return Record(version, *key, chunks, *fields)
        return self._with_file(Record(version, *key, (), *fields))

    def _with_file(self, record: Record) -> Record:
        """A text's file is not needed again, but an image's or a video's is."""
        is_media = record.mime_type.startswith(("image/", "video/", "audio/"))
        if not (
            record.uri.startswith("file:") and (is_media or not record.text + record.mime_type)
        ):
            return record
        blob, *rest = codec.loads(record.media) if record.media else (None, None)
        if blob is not None:
            return record
        path = Path(os.fsdecode(unquote_to_bytes(urlsplit(record.uri).path)))
        try:
            found = path.stat()
            if not stat.S_ISREG(found.st_mode) or found.st_size > MAX_MEDIA_BYTES:
                raise OSError(0, f"It is no regular file of at most {MAX_MEDIA_BYTES // 10**6} MB")
            blob = path.read_bytes()
        except OSError as error:
            self._warn("missing", f"{str(path)!r} is left out: {error.strerror}")
            return record
        checksum = xxhash.xxh3_128_hexdigest(blob)
        if codec.loads(record.tags).get("checksum", checksum) != checksum:
            self._warn("changed", f"{str(path)!r} has changed since it was indexed")
        return record._replace(media=codec.dumps([blob, *rest]))

    def _warn(self, problem: str, message: str) -> None:
        self.media_problems[problem] += 1
        if self.media_problems.total() <= _WARNINGS_SHOWN:
            log.warning("warning: %s", message)
