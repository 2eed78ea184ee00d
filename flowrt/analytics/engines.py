"""Engine processes, kept warm between queries, and killed when a query must stop."""

import contextlib
import importlib.util
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from typing import Any

import psutil

from flowrt import codec, extras
from flowrt.errors import FlowrtError, RunError, UsageError
from flowrt.runtime.cores import usable_cores
from flowrt.spec.schema import SQL_ENGINES, SqlOptions

# What an engine's process may hold beyond `memory`: its code, and batches on their way.
MEMORY_SLACK = 384 << 20
_WATCH_SECONDS = 0.02
# An engine's thread needs about this much memory to spill rather than fail.
_THREAD_BYTES = 128 << 20


class QueryError(UsageError):
    """A query is wrong, or needs more than its limits allow."""


class TimeLimitError(RunError):
    """A query has run out of time."""


class MissingEngineError(UsageError):
    """The extra that holds the engine is not installed."""


class EngineProcess:
    def __init__(self, options: SqlOptions) -> None:
        cls, extra = SQL_ENGINES[options.engine]
        if importlib.util.find_spec(options.engine) is None:
            raise MissingEngineError(f"SQL {extras.needs(extra)}")
        self.memory = int(options.memory)
        self._spill = tempfile.TemporaryDirectory(prefix="flowrt-sql-", ignore_cleanup_errors=True)
        threads = max(1, min(usable_cores(), self.memory // _THREAD_BYTES))
        mine, theirs = socket.socketpair()
        arguments = theirs.fileno(), cls, self.memory, self._spill.name, threads
        with theirs:
            self._process = psutil.Popen(
                [sys.executable, "-Pm", "flowrt.analytics.engine_process", *map(str, arguments)],
                # It ends when this pipe closes, as it does if the parent is killed.
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        self._connection = Connection(mine.detach())
        # Why it was killed.
        self.error: FlowrtError | None = None

    def send(self, data: bytes) -> None:
        with self._or_its_end():
            self._connection.send_bytes(data)

    def receive(self) -> Any:
        with self._or_its_end():
            return codec.loads(self._connection.recv_bytes())

    @contextlib.contextmanager
    def _or_its_end(self) -> Iterator[None]:
        try:
            yield
        except (EOFError, OSError):
            status = self._process.wait()
            raise self.error or QueryError(
                f"the engine ended with status {int(status or 0)} while it ran this query, which "
                "may be nested too deeply"
            ) from None

    @property
    def is_alive(self) -> bool:
        return self.error is None and self._process.poll() is None

    @property
    def resident_bytes(self) -> int:
        with contextlib.suppress(psutil.Error):
            return int(self._process.memory_info().rss)
        return 0

    def kill(self, error: FlowrtError) -> None:
        self.error = self.error or error
        with contextlib.suppress(psutil.Error):
            self._process.kill()

    def close(self) -> None:
        self.kill(RunError("the flow has closed"))
        self._process.wait()
        self._process.stdin.close()
        self._connection.close()
        self._spill.cleanup()


class Engines:
    """One thread watches the time and memory of every running query."""

    def __init__(self, options: SqlOptions) -> None:
        self._options = options
        self._idle: list[EngineProcess] = []
        self._running: dict[EngineProcess, Callable[[], None]] = {}
        self._changed = threading.Condition()
        self._is_closed = self._is_watching = False

    def take(self, check: Callable[[], None]) -> EngineProcess:
        """The process is killed once `check` raises."""
        with self._changed:
            if self._is_closed:
                raise UsageError("this flow is not running; use it in a `with` block")
            while self._idle and not self._idle[-1].is_alive:
                self._idle.pop().close()
            process = self._idle.pop() if self._idle else EngineProcess(self._options)
            self._running[process] = check
            if not self._is_watching:
                self._is_watching = True
                threading.Thread(target=self._watch, name="flowrt-sql", daemon=True).start()
        return process

    def give_back(self, process: EngineProcess, is_between_queries: bool) -> None:
        with self._changed:
            del self._running[process]
            has_room = not self._is_closed and len(self._idle) < self._options.concurrency
            # An engine does not return what a large query took.
            if is_between_queries and has_room and process.resident_bytes < MEMORY_SLACK:
                self._idle.append(process)
                return
        process.close()

    def _watch(self) -> None:
        with self._changed:
            while self._running:
                for process, check in self._running.items():
                    try:
                        check()
                        if process.resident_bytes > process.memory + MEMORY_SLACK:
                            raise QueryError(too_large(process.memory))
                    except FlowrtError as error:
                        process.kill(error)
                self._changed.wait(_WATCH_SECONDS)
            self._is_watching = False

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
            for process in self._running:
                process.kill(RunError("the flow has closed"))
            while self._idle:
                self._idle.pop().close()


def too_large(memory: int) -> str:
    return (
        f"the query needs more than its {memory >> 20} MiB of memory, in a step that cannot spill "
        "to disk. Raise `memory`, or select less. A large join spills only with the engine duckdb."
    )
