"""Starting and stopping workers. The gateway sees only the Launcher interface."""

import contextlib
import inspect
import os
import pkgutil
import signal
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import astuple
from typing import NamedTuple

import msgpack
import zmq

from flowrt.errors import UsageError
from flowrt.routing import events as ev
from flowrt.runtime import fork_client
from flowrt.runtime.fork_client import ForkClient
from flowrt.runtime.fork_server import Papers
from flowrt.runtime.worker import Setup
from flowrt.transport.sockets import CUT_OFF

LAUNCHER_VARIABLE = "FLOWRT_LAUNCHER"
_CLOSE_SECONDS = 5


class Output(NamedTuple):
    worker: int
    data: bytes


class Exit(NamedTuple):
    worker: int
    reason: str
    # Its host or its connection was lost, so neither its pod nor its documents are to blame.
    blameless: bool = False


News = Output | Exit | ev.Unplaced | ev.Alive | ev.Halt


class Launcher(ABC):
    """Runs `Worker(address, worker).run()` somewhere for each `spawn`. No call may block."""

    # Where the gateway listens.
    address: str

    @abstractmethod
    def spawn(self, worker: int, pool: str, shard: int) -> None: ...

    @abstractmethod
    def kill(self, worker: int) -> None: ...

    @abstractmethod
    def fileno(self) -> int:
        """A descriptor that is readable when `poll` has news."""

    @abstractmethod
    def poll(self) -> Sequence[News]:
        """What workers have printed, and one Exit for each that has ended, however it did."""

    @abstractmethod
    def close(self) -> None:
        """End every worker."""

    def memory(self, worker: int) -> int:
        """A worker's resident bytes, for `memory_limit`. 0 if they are not known."""
        return 0

    def attach(self, router: zmq.Socket[bytes]) -> None:
        """Called once with the gateway's socket, which may have to listen on more addresses."""
        return

    def adapt(self, worker: int, setup: Setup) -> Setup:
        """A worker's setup, as it must read on the worker's host."""
        return setup


MakeLauncher = Callable[[], Launcher]


def named_launcher() -> MakeLauncher | None:
    """The class that the environment names, as `package.module:Class`."""
    if not (name := os.environ.get(LAUNCHER_VARIABLE)):
        return None
    fix = "Name a subclass of flowrt.runtime.launcher.Launcher, as `package.module:Class`."
    try:
        found = pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise UsageError(f"{LAUNCHER_VARIABLE} is `{name}`: {error}. {fix}") from None
    if not (isinstance(found, type) and issubclass(found, Launcher)) or inspect.isabstract(found):
        raise UsageError(f"{LAUNCHER_VARIABLE} is `{name}`, which is no complete launcher. {fix}")
    return found


class LocalLauncher(Launcher):
    """Workers are children of a fork server, never of the gateway."""

    def __init__(self, folder: str | None = None) -> None:
        self._server = ForkClient(folder) if folder else fork_client.take()
        self.address = fork_client.address_in(self._server.folder)
        self._news = msgpack.Unpacker()
        self._pids: dict[int, int | None] = {}
        self._has_spawned = False

    def fileno(self) -> int:
        return self._server.control.fileno()

    def spawn(self, worker: int, pool: str, shard: int) -> None:
        self.spawn_with(worker, Papers())

    def spawn_with(self, worker: int, papers: Papers) -> None:
        self._pids[worker] = None
        self._has_spawned = True
        self._order("spawn", worker, astuple(papers))

    def kill(self, worker: int) -> None:
        self._order("kill", worker)

    def _order(self, *order: object) -> None:
        # If the server is gone, `poll` reports it.
        with contextlib.suppress(ConnectionError):
            self._server.control.sendall(msgpack.packb(order))

    def poll(self) -> list[Output | Exit]:
        try:
            data = self._server.control.recv(1 << 16)
        except ConnectionError:
            data = b""
        if not data:
            return self._restart_server()
        self._news.feed(data)
        news: list[Output | Exit] = []
        for kind, worker, detail in self._news:
            if kind == "started":
                self._pids[worker] = detail
            elif kind == "output":
                news.append(Output(worker, detail))
            else:
                del self._pids[worker]
                news.append(Exit(worker, _ending(detail)))
        return news

    def _restart_server(self) -> list[Output | Exit]:
        reason = f"was lost when the fork server {_ending(self._server.hang_up(_CLOSE_SECONDS))}"
        lost, self._pids = self._pids, {}
        self._server, self._news = ForkClient(self._server.folder), msgpack.Unpacker()
        return [Exit(worker, reason, blameless=True) for worker in lost]

    def memory(self, worker: int) -> int:
        """Its children count too."""
        import psutil

        if not (pid := self._pids.get(worker)):
            return 0
        try:
            process = psutil.Process(pid)
            return sum(each.memory_info().rss for each in [process, *process.children(True)])
        except psutil.Error:
            return 0

    def close(self) -> None:
        self._server.close(_CLOSE_SECONDS if self._has_spawned else 0)


def _ending(code: int) -> str:
    if code == CUT_OFF:
        return f"exited with status {code}, as it does when its connection to the gateway ends"
    if code >= 0:
        return f"exited with status {code}"
    hint = " (out of memory?)" if -code == signal.SIGKILL else ""
    return f"was killed by signal {-code}, {signal.strsignal(-code)}{hint}"
