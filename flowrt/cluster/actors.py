"""What runs on a node. Neither actor reserves anything: each worker has a reservation."""

import os
import select
import socket
import threading
from collections.abc import Collection, Mapping
from importlib.metadata import version
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from flowrt.cluster import nodes
from flowrt.cluster.scratch import scratch_folder
from flowrt.errors import RunError
from flowrt.runtime.fork_server import Papers
from flowrt.runtime.launcher import Exit, LocalLauncher, Output
from flowrt.store import elsewhere
from flowrt.transport import calls
from flowrt.transport.curve import SILENCE_SECONDS, Ticket

# A host answers this often even if it has nothing to tell, so that silence means trouble.
NEWS_SECONDS = 0.4
VERSION = version("flowrt")


def start_on(node: str, cls: type, threads: int = 1) -> Any:
    strategy = NodeAffinitySchedulingStrategy(node, soft=False)
    actor: Any = ray.remote(cls)
    return actor.options(num_cpus=0, max_concurrency=threads, scheduling_strategy=strategy).remote()


def cause_of(error: Exception) -> str:
    """The line that matters of what Ray raised."""
    return str(getattr(error, "cause", None) or error).strip().splitlines()[-1]


def visible_gpus() -> str:
    return os.environ["CUDA_VISIBLE_DEVICES"]


def _check_fit(gateway_version: str, ticket: Ticket) -> None:
    if gateway_version != VERSION:
        raise RunError(f"it has flowrt {VERSION}, but the gateway has {gateway_version}")
    place = urlsplit(ticket.address)
    try:
        socket.create_connection((place.hostname, place.port or 0), SILENCE_SECONDS).close()
    except OSError as error:
        raise RunError(f"it cannot reach the gateway at {ticket.address}: {error}") from None


class Host:
    """The fork server of one flow on one node, so that a worker costs what it costs locally."""

    def open(self, gateway_version: str, ticket: Ticket, files: Mapping[str, bytes]) -> str:
        """Returns the folder under which the files now are."""
        _check_fit(gateway_version, ticket)
        self._lock = threading.Lock()
        scratch = scratch_folder()
        self._launcher = LocalLauncher(scratch)
        folder = f"{scratch}/files"
        for name, content in files.items():
            path = Path(folder + name)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)
        return folder

    def spawn(self, worker: int, papers: Papers) -> None:
        with self._lock:
            self._launcher.spawn_with(worker, papers)

    def kill(self, worker: int) -> None:
        with self._lock:
            self._launcher.kill(worker)

    def news(self, weighed: Collection[int]) -> tuple[list[Output | Exit], dict[int, int]]:
        """What has happened, and the memory of some workers."""
        poller = select.poll()
        poller.register(self._launcher.fileno(), select.POLLIN)
        has_news = poller.poll(NEWS_SECONDS * 1000)
        with self._lock:
            news = self._launcher.poll() if has_news else []
        return news, {worker: self._launcher.memory(worker) for worker in weighed}

    def close(self) -> None:
        with self._lock:
            self._launcher.close()


class Keeper:
    """Lets the gateway's host reach the shards in one folder of this node."""

    def open(self, gateway_version: str, folder: str, own: list[str], uplink: Ticket) -> Ticket:
        _check_fit(gateway_version, uplink)
        elsewhere.follow(Path(folder), own, calls.Line(uplink, "the gateway"))
        return calls.serve(elsewhere.answerer(Path(folder)), nodes.own_address())
