"""What the ledger remembers of inputs and their files."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from flowrt.document import Key
from flowrt.sources.inputs import Input
from flowrt.sources.places import without_secrets
from flowrt.sources.selection import MOVE_BYTES, File
from flowrt.spec.schema import InputSpec
from flowrt.store.ledger import Ledger

# What ends a stored URL whose query was left out.
LOST_QUERY = "?…"
# The second term lets SQLite use the partial index.
_OF_INPUT = "input = ? AND input != ''"
_STAMPED = f"{_OF_INPUT} AND stamp = ?"
_HELD = {
    "documents": "SELECT collection, id, input, stamp, file, version > 0, 0 FROM documents",
    "failures": "SELECT collection, id, input, stamp, file, 0, payload IS NULL FROM failures",
}


class Held(NamedTuple):
    """A document or a dead letter. `file` is empty unless it is a record's."""

    collection: str
    id: str
    input: str
    stamp: bytes
    file: str
    is_live: bool
    is_unread: bool


class History:
    def __init__(self, ledger: Ledger) -> None:
        self.ledger, self._db = ledger, ledger.db

    def unchanged_records(self, source: Input, file: File) -> tuple[int, int] | None:
        """The rows and known failures of a record file, if all that it gave is still in place."""
        sql = "SELECT rows, documents, known FROM record_files WHERE input=? AND file=? AND stamp=?"
        for rows, *counts in self._db.rows(sql, source.name, file.id, file.stamp):
            if self._counts(source, file) == (*counts, 0):
                return rows, counts[1]
        return None

    def _counts(self, source: Input, file: File) -> tuple[int, int, int]:
        """The documents, permanent failures and other failures that carry a file's stamp."""
        sql = f"SELECT count(*) FROM documents WHERE {_STAMPED}"
        documents = self._db.value(sql, source.name, file.stamp)
        sql = f"SELECT count(*), total(permanent) FROM failures WHERE {_STAMPED}"
        failures, known = self._db.rows(sql, source.name, file.stamp)[0]
        return documents, int(known), failures - int(known)

    def keys_from(self, source: Input, file: File) -> Iterator[Key]:
        for table in _HELD:
            sql = f"SELECT collection, id FROM {table} WHERE {_STAMPED}"
            yield from self._db.stream(sql, source.name, file.stamp)

    def has_read(self, source: Input) -> bool:
        sql = "SELECT 1 FROM {} WHERE " + _OF_INPUT + " LIMIT 1"
        return any(self._db.value(sql.format(table), source.name) for table in _HELD)

    def was_in_place(self, source: Input, file: File) -> bool:
        """Whether a record file of this size and time was read from this very path."""
        low = file.stamp[:MOVE_BYTES]
        sql = f"SELECT 1 FROM documents WHERE {_OF_INPUT} AND file = ? AND stamp BETWEEN ? AND ?"
        return bool(self._db.value(f"{sql} LIMIT 1", source.name, file.id, low, low + b"\xff" * 16))

    def count_live(self, source: Input) -> int:
        sql = f"SELECT count(*) FROM documents WHERE {_OF_INPUT} AND version > 0"
        return int(self._db.value(sql, source.name))

    def keys_of(self, source: Input) -> Iterator[Key]:
        return self._db.stream(
            f"SELECT collection, id FROM documents WHERE {_OF_INPUT}", source.name
        )

    def documents(self, keys: list[Key]) -> Iterator[Held]:
        for key, each in self.ledger.entries(keys).items():
            yield Held(*key, each.input, each.stamp, each.file, each.version > 0, False)

    def dead_letters(self, source: Input) -> Iterator[Held]:
        sql = f"{_HELD['failures']} WHERE {_OF_INPUT}"
        return map(Held._make, self._db.stream(sql, source.name))

    def held_by_others_below(self, source: Input) -> Iterator[Held]:
        """Files of this folder that were last read as part of an input above or below it."""
        folder = source.prefix.rstrip("/")
        where = (
            "collection = ? AND id > ? AND id < ? AND input != ? AND input LIKE '/%' AND file=''"
        )
        bounds = source.spec.collection, folder + "/", folder + "0", source.name
        for select in _HELD.values():
            yield from map(Held._make, self._db.stream(f"{select} WHERE {where}", *bounds))

    def note_inputs(self, sources: Iterable[Input]) -> None:
        with self._db.transaction() as db:
            for source in sources:
                side_table = source.spec.tags_from and without_secrets(source.spec.tags_from)
                had_query = "?" in source.place.url and "?" not in source.place.address
                address = source.place.address + LOST_QUERY * had_query
                located = {"source": address, "tags_from": side_table}
                settings = source.spec.model_copy(update=located).model_dump_json()
                db.execute("REPLACE INTO inputs VALUES (?,?)", (source.name, settings))

    def spec_of(self, name: str) -> InputSpec | None:
        settings = self._db.value("SELECT settings FROM inputs WHERE name = ?", name)
        return InputSpec.model_validate_json(settings) if settings else None

    def note_records(self, files: Iterator[tuple[Input, File, int]]) -> None:
        """Call it once every row of these files has been published."""
        with self._db.transaction() as db:
            for source, file, rows in files:
                documents, known, others = self._counts(source, file)
                stamp = b"" if others else file.stamp
                row = source.name, file.id, stamp, rows, documents, known
                db.execute("REPLACE INTO record_files VALUES (?,?,?,?,?,?)", row)
