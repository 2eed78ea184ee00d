"""The gateway's side of a pinned workspace: lines to the nodes, and one on which they call."""

import contextlib
import threading
import time
from pathlib import Path
from typing import Any

from flowrt.cluster import nodes
from flowrt.errors import RunError, WorkspaceError
from flowrt.store import elsewhere
from flowrt.store.pins import Pin, Pins
from flowrt.transport import calls
from flowrt.transport.curve import Ticket

# How long the node of a pinned shard may be away before that is an error.
LOST_SHARD_SECONDS = 30
_START_SECONDS = 60

_lock = threading.Lock()
_uplinks: dict[Path, Ticket] = {}
_lines: dict[tuple[Path, str, str], "KeeperLine"] = {}


def uplink(workspace: Path) -> Ticket:
    """With it, other processes reach whatever this one can reach of the workspace."""
    with _lock:
        if workspace not in _uplinks:
            answer = elsewhere.answerer(workspace)
            _uplinks[workspace] = calls.serve(answer, nodes.own_address())
        return _uplinks[workspace]


def line_to(workspace: Path, pins: Pins, pin: Pin) -> "KeeperLine":
    workspace = workspace.resolve()
    key = workspace, pins.folder_of(pin), str(pin)
    if key not in _lines:
        pins.refuse_copy(workspace)
        nodes.connect(nodes.address_for(workspace, pins))
    with _lock:
        return _lines.setdefault(key, KeeperLine(workspace, pins, pin))


def lost(shards: list[str], pin: Pin) -> RunError:
    return RunError(
        f"the shard {' and '.join(shards)} is lost: {pin} is not in the Ray cluster, or does "
        "not answer. Bring that node back with its disk, or restore a snapshot."
    )


class KeeperLine:
    """Starts the node's keeper when it is first needed, and again after the node has been away."""

    def __init__(self, workspace: Path, pins: Pins, pin: Pin) -> None:
        self._workspace, self._pin, self._folder = workspace, pin, pins.folder_of(pin)
        self._shards = pins.beside(pin)
        self.name = str(pin)
        self._lock = threading.Lock()
        self._line: calls.Line | None = None
        # Ray ends an actor once its handle is dropped.
        self._actor: Any = None

    def call(self, question: bytes) -> bytes:
        line = None
        for _ in range(2):
            with self._lock:
                if self._line is line:
                    self._line = None
                line = self._line = self._line or self._start()
            with contextlib.suppress(calls.Unreachable):
                return line.call(question)
        raise lost(self._shards, self._pin)

    def _start(self) -> calls.Line:
        import ray

        from flowrt.cluster import actors

        # A node that was in use may be restarting, and Ray may list its old self for a while.
        patience, self._actor = LOST_SHARD_SECONDS if self._actor else 0, None
        while len(found := nodes.alive(self._pin.labels)) != 1 and patience:
            patience -= 1
            time.sleep(1)
        if not found:
            raise lost(self._shards, self._pin)
        if len(found) > 1:
            raise WorkspaceError(
                f"{self._shards[0]} is pinned to {self._pin}, but {len(found)} nodes have these "
                "labels. Pin a shard by labels that only one node has."
            )
        self._actor = actors.start_on(found[0].id, actors.Keeper)
        arguments = actors.VERSION, self._folder, self._shards, uplink(self._workspace)
        try:
            ticket = ray.get(self._actor.open.remote(*arguments), timeout=_START_SECONDS)
        except ray.exceptions.RayError as error:
            cause = actors.cause_of(error)
            raise RunError(f"{lost(self._shards, self._pin)} Ray says: {cause}") from None
        return calls.Line(ticket, self.name)
