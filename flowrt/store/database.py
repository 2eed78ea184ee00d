"""SQLite, set up the one way that every file in a workspace uses it."""

import contextlib
import os
import sqlite3
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from flowrt.errors import FatalError, WorkspaceError
from flowrt.store import read_only

RESTORE = "Restore the whole workspace from a copy, or index into a new one."
MAKE_ROOM = "Make room on the disk, and run this command again."

# Under SQLite's limit on bound parameters.
_MOST_VALUES = 32_000 if sqlite3.sqlite_version_info >= (3, 32) else 900


class Database:
    """One connection. Failures of the disk or the file become errors that name the file."""

    def __init__(self, path: Path, write: bool = False) -> None:
        self.path = path
        if not path.is_file():
            raise WorkspaceError(f"{path} is missing. {RESTORE}")
        self._frozen = None if write else read_only.freeze_unless_writable(path.parent, path.name)
        with _named_errors(self.path):
            self.connection = _connect(path, read_only.sqlite_mode(path) if self._frozen else "rw")
            # FULL syncs the log at each commit; with less, a power cut can undo a commit.
            self.connection.execute("PRAGMA synchronous=FULL" if write else "PRAGMA query_only=1")
            self.connection.execute("PRAGMA fullfsync=1")
            if write:
                # A statement of many rows keeps a journal of its own, by default in a file.
                self.connection.execute("PRAGMA temp_store=MEMORY")
                # Only some builds of SQLite overwrite a deleted row unasked.
                self.connection.execute("PRAGMA secure_delete=ON")
            self.connection.execute("PRAGMA journal_size_limit=16777216")

    @staticmethod
    def create(path: Path, schema: str) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        with _named_errors(path), contextlib.closing(_connect(path, "rwc")) as connection:
            connection.executescript(
                "PRAGMA page_size=8192; PRAGMA auto_vacuum=INCREMENTAL; PRAGMA journal_mode=WAL;"
                f"BEGIN; {schema}; COMMIT;"
            )
        sync(path.parent)

    def rows(self, sql: str, *parameters: Any) -> list[Any]:
        try:
            return self.connection.execute(sql, parameters).fetchall()
        except sqlite3.DatabaseError as error:
            raise _named(self.path, error) from error

    def value(self, sql: str, *parameters: Any) -> Any:
        rows = self.rows(sql, *parameters)
        return rows[0][0] if rows else None

    def rows_in(self, sql: str, values: Sequence[Any], *parameters: Any) -> list[Any]:
        """Run a query whose `IN ({})` or `VALUES {}` takes any number of values.

        Those of `parameters` come first in it. `VALUES` may list a value more than once.
        """
        found: list[Any] = []
        for start, rows, room in _statements(len(values), _MOST_VALUES // 4):
            group = [*values[start : start + rows], *[values[start]] * (room - rows)]
            found += self.rows(sql.format(",".join(["(?)"] * room)), *parameters, *group)
        return found

    def insert(
        self, into: str, columns: Sequence[Sequence[Any]], at_once: int, may_be_large: bool = False
    ) -> None:
        """Run `INSERT INTO table`, or the like, for the rows of some columns, in a transaction.

        Binding a value costs more than storing it, so a column of equal values is bound once.
        A cached statement keeps its last values, so those that `may_be_large` are unbound again.
        """
        if not (size := len(columns[0])):
            return
        terms, constants = [], []
        varied: list[Sequence[Any]] = []
        are_constant = [each[0] == each[-1] and each.count(each[0]) == size for each in columns]
        # The rows need at least one column.
        are_constant[0] &= not all(are_constant)
        for values, is_constant in zip(columns, are_constant):
            if is_constant:
                terms.append("?")
                constants.append(values[0])
            else:
                # The sqlite3 module binds bytes on a slow path, and a bytearray quickly.
                is_binary = type(values[0]) is bytes and None not in values
                varied.append(list(map(bytearray, values)) if is_binary else values)
                terms.append(f"column{len(varied)}")
        width, used = len(varied), {}
        for start, rows, room in _statements(size, min(at_once, _MOST_VALUES // width)):
            cells: list[Any] = [0] * (room * width)
            for n, values in enumerate(varied):
                cells[n : rows * width : width] = values[start : start + rows]
            marks = ",".join([f"({','.join('?' * width)})"] * room)
            sql = f"{into} SELECT {','.join(terms)} FROM (VALUES {marks}) LIMIT ?"
            self.connection.execute(sql, [*constants, *cells, rows])
            used[sql] = len(constants) + len(cells) + 1
        for sql, count in used.items() if may_be_large else ():
            self.connection.execute(sql, [0] * count)

    def stream(self, sql: str, *parameters: Any) -> Iterator[Any]:
        with _named_errors(self.path):
            yield from self.connection.execute(sql, parameters)

    @contextlib.contextmanager
    def transaction(self, write: bool = True) -> Iterator[sqlite3.Connection]:
        with _named_errors(self.path):
            self.connection.execute("BEGIN IMMEDIATE" if write else "BEGIN")
            try:
                yield self.connection
                self.connection.commit()
            finally:
                self.connection.rollback()

    def shrink(self) -> None:
        """Give free pages back to the file system."""
        with _named_errors(self.path):
            self.connection.executescript("PRAGMA incremental_vacuum")

    @property
    def stamp(self) -> int:
        """A number in the file's header that says where the file belongs, or 0."""
        return int(self.value("PRAGMA application_id"))

    @stamp.setter
    def stamp(self, number: int) -> None:
        self.rows(f"PRAGMA application_id={number:d}")

    def close(self) -> None:
        self.connection.close()
        if self._frozen:
            self._frozen.close()


def _statements(size: int, most: int) -> Iterator[tuple[int, int, int]]:
    """Where each statement's rows start, how many they are, and how many it has room for.

    Statements are padded to a few sizes, so that each is prepared only once.
    """
    step = 1 << most.bit_length() - 1
    for start in range(0, size, step):
        rows = min(step, size - start)
        grain = 1 << max(0, rows.bit_length() - 3)
        yield start, rows, rows + -rows % grain


@contextlib.contextmanager
def _named_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except sqlite3.DatabaseError as error:
        raise _named(path, error) from error


def _named(path: Path, error: sqlite3.DatabaseError) -> Exception:
    name = getattr(error, "sqlite_errorname", "")
    garbled = str(error).startswith(("no such table", "Could not decode"))
    if garbled or name.startswith(("SQLITE_CORRUPT", "SQLITE_NOTADB")):
        return WorkspaceError(f"{path} is damaged: {str(error)[:200]}. {RESTORE}")
    if name.startswith(("SQLITE_FULL", "SQLITE_IOERR_WRITE", "SQLITE_IOERR_SHM")):
        return FatalError(f"{path}: {error}. {MAKE_ROOM}")
    if isinstance(error, sqlite3.OperationalError):
        return FatalError(f"{path}: {error}")
    return ValueError(str(error))


def _connect(path: Path, mode: str) -> sqlite3.Connection:
    uri = f"{path.absolute().as_uri()}?mode={mode}"
    return sqlite3.connect(uri, 30, isolation_level=None, check_same_thread=False, uri=True)


def sync(path: Path) -> None:
    """Flush a file, or a folder's entries, to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
