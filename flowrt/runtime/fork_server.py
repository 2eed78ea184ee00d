"""A small, clean process that forks workers, so that they share its imports.

Over its standard input, a socket, it takes `["spawn", worker, papers]` and `["kill", worker]`. It
answers `["started", worker, pid]`, `["output", worker, bytes]` and `["exited", worker, code]`.
When the socket closes, for whatever reason, it kills every worker and leaves.
"""

import contextlib
import ctypes
import faulthandler
import fcntl
import gc
import os
import selectors
import shutil
import signal
import socket
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgpack

from flowrt.runtime.worker import Worker
from flowrt.transport.curve import Ticket

_PR_SET_CHILD_SUBREAPER = 36
# How long threads that an executor left running may hold up its worker's exit.
_EXIT_SECONDS = 2


@dataclass(frozen=True)
class Papers:
    """What a worker needs on a cluster. It holds keys, so it is no argument and no variable."""

    # In place of the local gateway's address.
    ticket: Ticket | None = None
    # For an indexer of a pinned workspace: how to reach all of it but the entries in `own`.
    uplink: Ticket | None = None
    workspace: str = ""
    own: Sequence[str] = ()


@dataclass
class Child:
    worker: int
    pid: int
    output: int
    lifeline: int


class ForkServer:
    def __init__(self) -> None:
        self.control = socket.socket(fileno=os.dup(0))
        self.children: dict[int, Child] = {}
        self.selector = selectors.DefaultSelector()
        self.selector.register(self.control, selectors.EVENT_READ)
        self.wakeup = socket.socketpair()
        self.wakeup[1].setblocking(False)
        self.selector.register(self.wakeup[0], selectors.EVENT_READ)
        signal.set_wakeup_fd(self.wakeup[1].fileno())
        signal.signal(signal.SIGCHLD, lambda number, frame: None)
        # A service manager signals every process at once; stopping is the gateway's decision.
        signal.signal(signal.SIGTERM, lambda number, frame: None)
        if sys.platform == "linux":
            # Adopt the orphans of workers, so that even a daemon of theirs ends with the flow.
            ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1), 0, 0, 0)

    def serve(self) -> list[Any] | None:
        """Returns its number and papers in each forked child, and None once the gateway is gone."""
        orders = msgpack.Unpacker()
        with contextlib.suppress(ConnectionError):
            while True:
                for key, _ in self.selector.select():
                    if key.fileobj is self.wakeup[0]:
                        self.wakeup[0].recv(4096)
                        self._reap()
                    elif key.fileobj is not self.control:
                        if key.data.worker in self.children:
                            self._relay(key.data)
                    elif not (data := self.control.recv(65536)):
                        return None
                    else:
                        orders.feed(data)
                        for order, worker, *papers in orders:
                            if order == "spawn" and self._fork(worker):
                                return [worker, *papers]
                            if order == "kill" and worker in self.children:
                                _kill_family(self.children[worker].pid)
        return None

    def _tell(self, *message: object) -> None:
        self.control.sendall(msgpack.packb(message))

    def _fork(self, worker: int) -> bool:
        output, child_output = os.pipe()
        child_lifeline, lifeline = os.pipe()
        pid = os.fork()
        self.children[worker] = child = Child(worker, pid, output, lifeline)
        if pid == 0:
            self._become_worker(child_output, child_lifeline)
            return True
        os.close(child_output)
        os.close(child_lifeline)
        os.set_blocking(output, False)
        self.selector.register(output, selectors.EVENT_READ, child)
        self._tell("started", worker, pid)
        return False

    def _become_worker(self, output: int, lifeline: int) -> None:
        os.setpgid(0, 0)
        if sys.platform == "linux":
            # When this server dies, the pipe closes and the kernel kills the worker's whole
            # group. No Python has to run, so it works on a worker that is stuck in C code.
            fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpid())
            fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
            fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        for each in (self.selector, self.control, *self.wakeup):
            each.close()
        for child in self.children.values():
            os.close(child.output)
            os.close(child.lifeline)
        with open(os.devnull) as nothing:
            os.dup2(nothing.fileno(), 0)
        os.dup2(output, 1)
        os.dup2(output, 2)
        os.close(output)
        faulthandler.enable()

    def _relay(self, child: Child) -> None:
        try:
            data = os.read(child.output, 1 << 16)
        except BlockingIOError:
            return
        if data:
            self._tell("output", child.worker, data)
        elif child.output in self.selector.get_map():
            self.selector.unregister(child.output)

    def _reap(self) -> None:
        by_pid = {child.pid: child for child in self.children.values()}
        with contextlib.suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if child := by_pid.get(ended[0]):
                    self._bury(child, os.waitstatus_to_exitcode(ended[1]))

    def _bury(self, child: Child, code: int) -> None:
        _kill_group(child.pid)
        self._relay(child)
        del self.children[child.worker]
        with contextlib.suppress(KeyError):
            self.selector.unregister(child.output)
        os.close(child.output)
        os.close(child.lifeline)
        self._tell("exited", child.worker, code)

    def kill_all(self) -> None:
        for child in self.children.values():
            _kill_group(child.pid)
        # Until no child is left: each death may hand this process more orphans.
        with contextlib.suppress(ChildProcessError):
            while True:
                if not os.waitpid(-1, os.WNOHANG)[0]:
                    _kill_descendants(os.getpid())
                    os.wait()


def _kill_group(pid: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(pid, signal.SIGKILL)


def _kill_descendants(pid: int) -> None:
    import psutil

    with contextlib.suppress(psutil.Error):
        for process in psutil.Process(pid).children(recursive=True):
            with contextlib.suppress(psutil.Error):
                process.kill()


def _kill_family(pid: int) -> None:
    """Kill a worker, its group, and those of its descendants that have left the group."""
    _kill_descendants(pid)
    os.kill(pid, signal.SIGKILL)
    _kill_group(pid)


def _work(address: str, number: int, papers: list[Any]) -> None:
    ticket, uplink, workspace, own = papers
    if uplink:
        from flowrt.store import elsewhere
        from flowrt.transport.calls import Line

        elsewhere.follow(Path(workspace), own, Line(Ticket(*uplink), "the gateway"))
    Worker(Ticket(*ticket) if ticket else address, number).run()


def main(folder: str, address: str) -> None:
    # The collector would otherwise write to, and so copy, every page that workers share.
    gc.freeze()
    server = ForkServer()
    if forked := server.serve():
        try:
            _work(address, *forked)
        finally:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(_EXIT_SECONDS)
        return
    server.kill_all()
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(0)
