"""Starting and stopping workers. The gateway sees only the Launcher interface."""

import contextlib
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import astuple
from typing import NamedTuple, Protocol

import msgpack
import zmq

from flowrt.routing import events as ev
from flowrt.runtime.fork_server import Papers
from flowrt.runtime.worker import Setup
from flowrt.store import forks
from flowrt.transport.sockets import CUT_OFF


class Output(NamedTuple):
    worker: int
    data: bytes


class Exit(NamedTuple):
    worker: int
    reason: str
    # Its host or its connection was lost, so neither its pod nor its documents are to blame.
    blameless: bool = False


News = Output | Exit | ev.Unplaced | ev.Alive | ev.Halt


class Launcher(Protocol):
    # Where the gateway listens, and a descriptor that is readable when `poll` has news.
    address: str

    def fileno(self) -> int: ...
    def spawn(self, worker: int, pool: str, shard: int) -> None: ...
    def kill(self, worker: int) -> None: ...
    def poll(self) -> Sequence[News]: ...
    def memory(self, worker: int) -> int: ...
    def close(self) -> None: ...

    def attach(self, router: zmq.Socket[bytes]) -> None:
        """Called once with the gateway's socket, which may have to listen on more addresses."""
        return

    def adapt(self, worker: int, setup: Setup) -> Setup:
        """A worker's setup, as it must read on the worker's host."""
        return setup


def private_folder() -> str:
    # A socket's path holds about 100 bytes, which a deep TMPDIR can exceed.
    chosen = os.path.abspath(os.environ.get("TMPDIR") or "/tmp")
    # Naming the parent spares tempfile's trial write, which a full disk refuses.
    for parent in (chosen, "/tmp"):
        if len(os.fsencode(parent)) < 60:
            with contextlib.suppress(OSError):
                return tempfile.mkdtemp(prefix="flowrt-", dir=parent)
    return tempfile.mkdtemp(prefix="flowrt-", dir="/dev/shm")


_BOOT = "import sys; from flowrt.runtime.fork_server import main; main(*sys.argv[1:])"


class LocalLauncher(Launcher):
    """Workers are children of a fork server, never of the gateway."""

    def __init__(self, folder: str | None = None) -> None:
        self._folder = folder or private_folder()
        self.address = f"ipc://{self._folder}/gateway"
        self._pids: dict[int, int | None] = {}
        self._has_spawned = False
        self._start_server()

    def _start_server(self) -> None:
        self._control, theirs = socket.socketpair()
        forks.keep_private(self._control.fileno())
        self._news = msgpack.Unpacker()
        with theirs:
            self._server = subprocess.Popen(
                [sys.executable, "-P", "-u", "-c", _BOOT, self._folder, self.address],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                # One BLAS thread makes forking safe. A session of its own keeps Ctrl-C away.
                env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},
                start_new_session=True,
            )

    def fileno(self) -> int:
        return self._control.fileno()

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
            self._control.sendall(msgpack.packb(order))

    def poll(self) -> list[Output | Exit]:
        try:
            data = self._control.recv(1 << 16)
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
        self._hang_up()
        reason = f"was lost when the fork server {_ending(self._server.wait())}"
        lost, self._pids = self._pids, {}
        self._start_server()
        return [Exit(worker, reason, blameless=True) for worker in lost]

    def memory(self, worker: int) -> int:
        """The resident bytes of a worker and its children."""
        import psutil

        if not (pid := self._pids.get(worker)):
            return 0
        try:
            process = psutil.Process(pid)
            return sum(each.memory_info().rss for each in [process, *process.children(True)])
        except psutil.Error:
            return 0

    def _hang_up(self) -> None:
        forks.release(self._control.fileno())
        self._control.close()

    def close(self) -> None:
        self._hang_up()
        try:
            self._server.wait(5 if self._has_spawned else 0)
        except subprocess.TimeoutExpired:
            self._server.kill()
            self._server.wait()
        shutil.rmtree(self._folder, ignore_errors=True)


def _ending(code: int) -> str:
    if code == CUT_OFF:
        return f"exited with status {code}, as it does when its connection to the gateway ends"
    if code >= 0:
        return f"exited with status {code}"
    hint = " (out of memory?)" if -code == signal.SIGKILL else ""
    return f"was killed by signal {-code}, {signal.strsignal(-code)}{hint}"
