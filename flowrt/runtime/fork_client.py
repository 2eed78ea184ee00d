"""The gateway's end of a fork server. It imports little, so that a server can be started first."""

import contextlib
import os
import shutil
import socket
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from flowrt.store import forks

_BOOT = "import sys; from flowrt.runtime.fork_server import main; main(*sys.argv[1:])"
_THIS_THREAD = Path("/proc/thread-self")
# The lines of its `status` that a child inherits.
_INHERITED = ("Umask", "Uid", "Gid", "Groups", "Cap", "NoNewPrivs", "Seccomp", "Cpus_allowed")


def private_folder() -> str:
    # A socket's path holds about 100 bytes, which a deep TMPDIR can exceed.
    chosen = os.path.abspath(os.environ.get("TMPDIR") or "/tmp")
    # Naming the parent spares tempfile's trial write, which a full disk refuses.
    for parent in (chosen, "/tmp"):
        if len(os.fsencode(parent)) < 60:
            with contextlib.suppress(OSError):
                return tempfile.mkdtemp(prefix="flowrt-", dir=parent)
    return tempfile.mkdtemp(prefix="flowrt-", dir="/dev/shm")


def address_in(folder: str) -> str:
    return f"ipc://{folder}/gateway"


class ForkClient:
    """Starts a fork server, whose workers will look for the gateway in `folder`."""

    def __init__(self, folder: str) -> None:
        self.folder, self.inherited = folder, _inheritance()
        self.control, theirs = socket.socketpair()
        forks.keep_private(self.control.fileno())
        with theirs:
            self._server = subprocess.Popen(
                [sys.executable, "-P", "-u", "-c", _BOOT, folder, address_in(folder)],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                # One BLAS thread makes forking safe. A session of its own keeps Ctrl-C away.
                env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},
                start_new_session=True,
            )

    def hang_up(self, patience: float) -> int:
        """The server then ends its workers, and is killed if it takes longer. Gives its status."""
        forks.release(self.control.fileno())
        self.control.close()
        try:
            return self._server.wait(patience)
        except subprocess.TimeoutExpired:
            # If this process has given up root since, the server leaves once it sees the hang-up.
            with contextlib.suppress(PermissionError):
                self._server.kill()
            return self._server.wait()

    def close(self, patience: float = 0) -> None:
        self.hang_up(patience)
        shutil.rmtree(self.folder, ignore_errors=True)


def _inheritance() -> object:
    """What a server takes from this process and passes on. If unknown, it equals nothing."""
    try:
        status, *rules = ((_THIS_THREAD / n).read_bytes() for n in ("status", "limits", "cgroup"))
        places = [(_THIS_THREAD / n).stat() for n in ("cwd", "root", "fd/2", "ns/mnt", "ns/net")]
    except OSError:
        return object()
    rights = [line for line in os.fsdecode(status).splitlines() if line.startswith(_INHERITED)]
    return dict(os.environ), os.nice(0), rights, rules, [(p.st_dev, p.st_ino) for p in places]


_started_early: list[ForkClient] = []
os.register_at_fork(after_in_child=_started_early.clear)


def start_early() -> Callable[[], None]:
    """Start the next flow's fork server now, so that it imports while this process does.

    Returns a function that ends it, unless a flow has taken it by then.
    """
    if _started_early:
        return lambda: None
    _started_early.append(client := ForkClient(private_folder()))

    def discard() -> None:
        with contextlib.suppress(ValueError):
            _started_early.remove(client)
            client.close()

    return discard


def take() -> ForkClient:
    """The server that was started early, if a new one would be no different."""
    with contextlib.suppress(IndexError):
        client = _started_early.pop()
        if client.inherited == _inheritance() and os.path.isdir(client.folder):
            return client
        client.close()
    return ForkClient(private_folder())
