"""Workers as threads of the calling process, where a debugger and monkeypatches reach them."""

import shutil
import socket
import threading

from flowrt.errors import describe
from flowrt.runtime.fork_client import address_in, private_folder
from flowrt.runtime.launcher import Exit, Launcher, Output
from flowrt.runtime.worker import Worker


class ThreadLauncher(Launcher):
    """A thread cannot be killed. It is given up, and leaves once its call returns."""

    def __init__(self) -> None:
        self._folder = private_folder()
        self.address = address_in(self._folder)
        self._bell, self._bell_pull = socket.socketpair()
        self._lock = threading.Lock()
        self._running: set[int] = set()
        self._news: list[Output | Exit] = []

    def fileno(self) -> int:
        return self._bell.fileno()

    def spawn(self, worker: int, pool: str, shard: int) -> None:
        self._running.add(worker)
        threading.Thread(target=self._run, args=[worker], name=pool, daemon=True).start()

    def _run(self, worker: int) -> None:
        try:
            Worker(self.address, worker, owns_process=False).run()
            self._end(worker, "returned")
        except BaseException as error:
            self._end(worker, f"ended with {describe(error)}")

    def kill(self, worker: int) -> None:
        self._end(worker, "was given up")

    def _end(self, worker: int, reason: str) -> None:
        with self._lock:
            if worker in self._running:
                self._running.remove(worker)
                if not self._news:
                    self._bell_pull.send(b"!")
                self._news.append(Exit(worker, reason))

    def poll(self) -> list[Output | Exit]:
        with self._lock:
            self._bell.recv(1)
            news, self._news = self._news, []
        return news

    def close(self) -> None:
        with self._lock:
            self._running.clear()
        self._bell.close()
        self._bell_pull.close()
        shutil.rmtree(self._folder, ignore_errors=True)
