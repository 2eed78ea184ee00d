"""This process's one connection to Ray, and the nodes that it finds there."""

import contextlib
import importlib.util
import logging
import os
import secrets
import signal
import socket
import threading
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from flowrt import extras
from flowrt.cluster.scratch import scratch_folder
from flowrt.errors import RunError, UsageError
from flowrt.spec.model import RAY_VARIABLE
from flowrt.store.manifest import Manifest
from flowrt.store.pins import Pins
from flowrt.store.trust import is_trusted

LOCAL = "local"
NODE_ID = "ray.io/node-id"

_CONNECT_SECONDS = 10
# Ray's least. No document passes through its object store.
_OBJECT_STORE_BYTES = 80 << 20

_lock = threading.Lock()
_address: str | None = None


@dataclass(frozen=True)
class Node:
    id: str
    address: str
    labels: Mapping[str, str]
    resources: Mapping[str, float]

    @property
    def cores(self) -> int:
        return max(1, int(self.resources.get("CPU", 0)))

    def room_for(self, bundle: Mapping[str, float]) -> int:
        """How many such bundles it holds when it is idle. A node with no CPU wants no work."""
        if not self.resources.get("CPU"):
            return 0
        return min(int(self.resources.get(name, 0) / bundle[name] + 1e-9) for name in bundle)


def alive(labels: Mapping[str, str] | None = None) -> list[Node]:
    """The nodes that have all of these labels."""
    import ray

    return [
        Node(each["NodeID"], each["NodeManagerAddress"], each["Labels"], each["Resources"])
        for each in ray.nodes()  # type: ignore[no-untyped-call]
        if each["Alive"] and (labels or {}).items() <= each["Labels"].items()
    ]


def own_address() -> str:
    """By which other nodes reach this host."""
    import ray

    return str(ray.util.get_node_ip_address())  # type: ignore[no-untyped-call]


def address_for(workspace: Path, pins: Pins | None) -> str:
    """Of a pinned workspace's cluster, which may have another by now than its manifest has."""
    if named := _address or os.environ.get(RAY_VARIABLE):
        return named
    if pins is None or pins.ray == LOCAL:
        return LOCAL
    if not is_trusted(Manifest.read(workspace).author):
        raise UsageError(
            f"{workspace} comes from another user, and its Ray cluster could run any code here. "
            f"If you trust {pins.ray}, set {RAY_VARIABLE} to it."
        )
    return pins.ray


def connect(address: str) -> None:
    """The connection, like a private cluster, lasts until this process ends."""
    global _address
    with _lock:
        if _address not in (None, address):
            raise UsageError(
                f"this process uses the Ray at {_address}, so it cannot also use {address}"
            )
        if not importlib.util.find_spec("ray"):
            raise UsageError(f"running on Ray {extras.needs('ray')}")
        import ray

        if not ray.is_initialized():
            with _own_signals():
                _start_private() if address == LOCAL else _join(address)
        elif address == LOCAL and not _address:
            raise UsageError("this process is connected to a Ray already; name it as `auto`")
        _address = address


def _init(address: str, **options: Any) -> None:
    import ray

    # Ray would print its notices, such as a node's death, in the middle of standard output.
    ray._private.worker._worker_logs_enabled = False
    ray.init(address, log_to_driver=False, logging_level=logging.ERROR, **options)


def _join(address: str) -> None:
    try:
        if address != "auto":
            # Ray itself would try for minutes.
            socket.create_connection(_host_and_port(address), _CONNECT_SECONDS).close()
        _init(address)
    except (OSError, RuntimeError) as error:
        raise RunError(
            f"cannot join the Ray cluster at {address}: {error}. Run flowrt on one of its nodes."
        ) from error


def _host_and_port(address: str) -> tuple[str, int]:
    with contextlib.suppress(ValueError):
        parts = urlsplit(f"//{address}")
        if parts.hostname and parts.port and not parts.path:
            return parts.hostname, parts.port
    raise UsageError(
        f"{address!r} is no Ray address. Give the head's HOST:PORT, `auto` or `{LOCAL}`; "
        "flowrt runs on a node, and not through a ray:// client."
    )


def _start_private() -> None:
    from unittest.mock import patch

    from ray._private import node, ray_constants

    # Given a loopback address, Ray swaps in the public one, unless it is told to stand alone.
    ray_constants.ENABLE_RAY_CLUSTER = False
    os.environ.update(
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
        RAY_USAGE_STATS_ENABLED="0",
        RAY_AUTH_MODE="token",
        RAY_AUTH_TOKEN=secrets.token_hex(32),
        RAY_enable_worker_prestart="0",
    )
    # Not under TMPDIR, because Ray's socket paths leave little room.
    folder = scratch_folder("/tmp")
    # With the dashboard and usage reports off, the dashboard's process would still start, and
    # ask cloud metadata services where it runs. No option leaves it, or the autoscaler, out.
    with patch.object(node.Node, "start_api_server"), patch.object(node.Node, "start_monitor"):
        _init(
            LOCAL,
            include_dashboard=False,
            object_store_memory=_OBJECT_STORE_BYTES,
            _temp_dir=folder,
        )


@contextlib.contextmanager
def _own_signals() -> Iterator[None]:
    """Ray would exit at once on SIGTERM, where flowrt lets work in flight finish."""
    handler = signal.getsignal(signal.SIGTERM)
    try:
        yield
    finally:
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)
