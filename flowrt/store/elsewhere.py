"""Reaching the parts of a workspace that are on another host.

The ledger is on the gateway's host, and a pinned shard on its node. The gateway's process calls
the nodes. Every other process calls the gateway's, which passes on what is not its own.
"""

import contextlib
import functools
import importlib
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, Protocol, TypeVar, cast

from flowrt import codec
from flowrt.errors import FatalError, WorkspaceError, describe
from flowrt.store.database import Database
from flowrt.store.pins import Pins

P = ParamSpec("P")
T = TypeVar("T")


class Line(Protocol):
    name: str

    def call(self, question: bytes) -> bytes: ...


_functions: dict[str, Callable[..., Any]] = {}
# By what stands for the workspace on this host: the entries that belong here, and whom to ask.
_followed: dict[Path, tuple[Collection[str], Line]] = {}


def follow(workspace: Path, own: Collection[str], uplink: Line) -> None:
    _followed[workspace] = own, uplink


def _line_to(entry: Path) -> Line | None:
    """`entry` is a file or folder right inside a workspace. None if it belongs here."""
    if entry.exists():
        return None
    if entry.parent in _followed:
        own, uplink = _followed[entry.parent]
        return None if entry.name in own else uplink
    if (pins := Pins.of(entry.parent)) and (pin := pins.shards.get(entry.name)):
        from flowrt.cluster import keepers

        return keepers.line_to(entry.parent, pins, pin)
    return None


def is_elsewhere(entry: Path) -> bool:
    return _line_to(entry) is not None


def at_its_host(
    function: Callable[Concatenate[Path, P], T],
) -> Callable[Concatenate[Path, P], T]:
    """Run a function where its first argument, an entry of a workspace, is.

    The other arguments and the result are plain data, and a tuple may arrive as a list. After a
    lost connection it may run twice.
    """
    name = f"{function.__module__}:{function.__name__}"

    @functools.wraps(function)
    def routed(entry: Path, /, *arguments: P.args, **named: P.kwargs) -> T:
        if not (line := _line_to(entry)):
            return function(entry, *arguments, **named)
        failure, value = codec.loads(line.call(codec.dumps([name, entry.name, arguments, named])))
        if failure:
            kind = WorkspaceError if failure == WorkspaceError.exit_status else FatalError
            raise kind(value if entry.parent in _followed else f"on {line.name}: {value}")
        return cast(T, value)

    _functions[name] = routed
    return routed


def answerer(workspace: Path) -> Callable[[bytes], bytes]:
    def answer(question: bytes) -> bytes:
        try:
            name, entry, arguments, named = codec.loads(question)
            if not name.startswith("flowrt."):
                raise ValueError(f"{name} is no function of flowrt's")
            importlib.import_module(name.partition(":")[0])
            return codec.dumps(
                [0, _functions[name](_inside(workspace, entry), *arguments, **named)]
            )
        except Exception as error:
            return codec.dumps([getattr(error, "exit_status", 1), describe(error)])

    return answer


def _inside(folder: Path, name: str) -> Path:
    if "/" in name or name in ("", ".", ".."):
        raise ValueError(f"{name!r} is not in the workspace")
    return folder / name


def open_database(entry: Path, file: str = "", write: bool = False) -> Database:
    """The database that is an entry of a workspace, or a file in one. Writing needs it here."""
    if not write and is_elsewhere(entry):
        return _FarDatabase(entry, file)
    return Database(entry / file, write)


class _FarDatabase(Database):
    """Each statement sees a state of its own."""

    def __init__(self, entry: Path, file: str) -> None:
        self.path, self._entry, self._file = entry / file, entry, file

    def rows(self, sql: str, *parameters: Any) -> list[Any]:
        return list(map(tuple, _rows(self._entry, self._file, sql, parameters)))

    def stream(self, sql: str, *parameters: Any) -> Iterator[Any]:
        return iter(self.rows(sql, *parameters))

    @contextlib.contextmanager
    def transaction(self, write: bool = True) -> Iterator[Any]:
        assert not write
        yield None

    def close(self) -> None:
        """Nothing is held between statements."""


@at_its_host
def _rows(entry: Path, file: str, sql: str, parameters: Any) -> list[Any]:
    with contextlib.closing(Database(_inside(entry, file) if file else entry)) as db:
        return db.rows(sql, *parameters)
