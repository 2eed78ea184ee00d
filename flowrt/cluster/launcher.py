"""Workers on a Ray cluster.

Ray places each worker, as a placement group of one bundle that holds its resources. The node's
Host then forks it. Workers with no seat are children of a local fork server, as without Ray.
"""

import asyncio
import contextlib
import logging
import selectors
import socket
import threading
from collections import Counter, deque
from collections.abc import Coroutine, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import ray
import zmq
from ray.exceptions import RayError
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from flowrt.cluster import actors, keepers, nodes
from flowrt.cluster.hosts import Hosts, NodeHost
from flowrt.cluster.luggage import Luggage
from flowrt.cluster.placing import Seat, seat_of
from flowrt.errors import RunError
from flowrt.routing import events as ev
from flowrt.runtime.binding import Binding
from flowrt.runtime.fork_server import Papers
from flowrt.runtime.launcher import Exit, Launcher, LocalLauncher, News, Output
from flowrt.runtime.worker import Setup
from flowrt.transport import curve

log = logging.getLogger("flowrt")

_CLOSE_SECONDS = 10


@dataclass
class _Remote:
    pool: str
    shard: int
    seat: Seat
    # The flow may run without it: it is a replacement, or one of `replicas: auto`.
    is_optional: bool
    # At first only the node that Ray is asked to prefer.
    node: nodes.Node | None = None
    host: NodeHost | None = None
    gpus: str | None = None
    is_killed: asyncio.Event = field(default_factory=asyncio.Event)


class RayLauncher(Launcher):
    """Ray is called only in a thread of its own, so the gateway never waits for the cluster."""

    def __init__(self, binding: Binding) -> None:
        self._binding = binding
        pods = [pod for pod in binding.pods.values() if seat_of(pod, 0, binding.pins)]
        self._luggage = Luggage(pod.executor.recipe for pod in pods if pod.executor)
        self._local = LocalLauncher()
        self.address = self._local.address
        self._remotes: dict[int, _Remote] = {}
        self._spawned: Counter[tuple[str, int]] = Counter()
        self._news: deque[News] = deque()
        self._bell, self._bell_pull = socket.socketpair()
        self._bell_pull.setblocking(False)
        self._selector = selectors.DefaultSelector()
        self._selector.register(self._bell, selectors.EVENT_READ)
        self._selector.register(self._local.fileno(), selectors.EVENT_READ)
        self._tasks: set[asyncio.Task[None]] = set()
        self._loop = asyncio.new_event_loop()
        # Calls are left behind when a node goes or the flow closes, and their errors are no news.
        self._loop.set_exception_handler(_unless_from_ray)
        self._thread = threading.Thread(target=self._loop.run_forever, name="flowrt-ray")
        self._thread.daemon = True
        self._thread.start()

    def attach(self, router: zmq.Socket[bytes]) -> None:
        self._ticket = curve.listen(router, nodes.own_address())
        self._hosts = Hosts(self._ticket, self._luggage.files, self._tell)

    def fileno(self) -> int:
        return self._selector.fileno()  # type: ignore[attr-defined, no-any-return, unused-ignore]

    def spawn(self, worker: int, pool: str, shard: int) -> None:
        pod = self._binding.pods.get(pool)
        if pod and (seat := seat_of(pod, shard, self._binding.pins)):
            self._spawned[pool, shard] += 1
            is_successor = self._spawned[pool, shard] > self._binding.pools[pool].replicas
            is_optional = is_successor or pod.options.replicas == "auto"
            remote = self._remotes[worker] = _Remote(pool, shard, seat, is_optional)
            self._loop.call_soon_threadsafe(self._begin, self._see_through(worker, remote))
        else:
            self._local.spawn_with(worker, self._papers(pool, None))

    def _papers(self, pool: str, seat: Seat | None) -> Papers:
        ticket, pins = self._ticket if seat else None, self._binding.pins
        if not (pins and any(pod.name == pool for pod in self._binding.indexers)):
            return Papers(ticket)
        own = pins.beside(seat.pin) if seat and seat.pin else []
        return Papers(ticket, keepers.uplink(self._binding.workspace), self._workspace(seat), own)

    def _workspace(self, seat: Seat | None) -> str:
        pins = self._binding.pins
        return str(
            pins.folder_of(seat.pin) if pins and seat and seat.pin else self._binding.workspace
        )

    def adapt(self, worker: int, setup: Setup) -> Setup:
        remote = self._remotes.get(worker)
        if not (remote and remote.node and remote.host):
            return setup
        context = setup.context | {
            "threads": min(setup.context["threads"], remote.node.cores),
            "workspace": self._workspace(remote.seat),
        }
        # A card that Ray has not given to this worker may be somebody else's.
        cards = {"CUDA_VISIBLE_DEVICES": remote.gpus or ""}
        env = setup.env | cards if remote.gpus else cards | setup.env
        return self._luggage.unpacked(replace(setup, context=context, env=env), remote.host.folder)

    def kill(self, worker: int) -> None:
        if remote := self._remotes.get(worker):
            self._loop.call_soon_threadsafe(remote.is_killed.set)
        else:
            self._local.kill(worker)

    def memory(self, worker: int) -> int:
        if remote := self._remotes.get(worker):
            return remote.host.memory.setdefault(worker, 0) if remote.host else 0
        return self._local.memory(worker)

    def poll(self) -> list[News]:
        news: list[News] = []
        for key, _ in self._selector.select(0):
            if key.fileobj is self._bell:
                self._bell.recv(1 << 16)
                while self._news:
                    news.append(self._news.popleft())
            else:
                # The fork server may be replaced, and its descriptor with it.
                self._selector.unregister(key.fd)
                news += self._local.poll()
                self._selector.register(self._local.fileno(), selectors.EVENT_READ)
        for each in news:
            if isinstance(each, Exit):
                self._remotes.pop(each.worker, None)
        return news

    def close(self) -> None:
        with contextlib.suppress(TimeoutError):
            asyncio.run_coroutine_threadsafe(self._wind_up(), self._loop).result(_CLOSE_SECONDS)
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join(_CLOSE_SECONDS)
        if not self._thread.is_alive():
            self._loop.close()
        for each in (self._local, self._selector, self._bell, self._bell_pull):
            each.close()

    # The rest runs in the launcher's thread.

    def _tell(self, news: News) -> None:
        self._news.append(news)
        with contextlib.suppress(OSError):
            self._bell_pull.send(b"!")

    def _begin(self, work: Coroutine[None, None, None]) -> None:
        self._tasks.add(task := self._loop.create_task(work))
        task.add_done_callback(self._tasks.discard)

    async def _wind_up(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, self._hosts.close(), return_exceptions=True)

    async def _see_through(self, worker: int, remote: _Remote) -> None:
        ending = Exit(worker, "was given up")
        with contextlib.ExitStack() as reservation:
            starting = asyncio.ensure_future(self._find_host(worker, remote, reservation))
            killed = asyncio.ensure_future(remote.is_killed.wait())
            try:
                await asyncio.wait([starting, killed], return_when=asyncio.FIRST_COMPLETED)
                if not killed.done():
                    host = remote.host = starting.result()
                    ending = await host.run(worker, self._papers(remote.pool, remote.seat), killed)
            except RayError as error:
                place = remote.node.address if remote.node else "its node"
                ending = Exit(worker, f"cannot run on {place}: {actors.cause_of(error)}")
            except RunError as error:
                self._tell(ev.Halt(error))
            except Exception as error:
                log.exception("the Ray launcher failed")
                self._tell(ev.Halt(RunError(f"the Ray launcher failed: {error!r}")))
            finally:
                starting.cancel()
                killed.cancel()
                self._tell(ending)

    async def _find_host(
        self, worker: int, remote: _Remote, reservation: contextlib.ExitStack
    ) -> NodeHost:
        group = await self._reserve(worker, remote, reservation)
        place = ray.util.placement_group_table(group)["bundles_to_node_id"][0]
        remote.node = self._hosts.node(place)
        log.info("%s: a worker goes to %s", remote.pool, remote.node.address)
        if gpus := remote.seat.bundle.get("GPU"):
            # Only something that runs in the bundle learns which cards it holds.
            strategy = PlacementGroupSchedulingStrategy(group, 0)
            ask: Any = ray.remote(actors.visible_gpus)
            remote.gpus = await ask.options(
                num_cpus=0, num_gpus=gpus, scheduling_strategy=strategy
            ).remote()
        return await self._hosts.on(remote.node)

    async def _reserve(
        self, worker: int, remote: _Remote, reservation: contextlib.ExitStack
    ) -> PlacementGroup:
        """Waits for as long as it takes, since a cluster may grow. `timeout_ready` ends that."""
        seat, seconds, away = remote.seat, 0, 0
        while True:
            reservation.close()
            silent = set(self._hosts.silent)
            remote.node = self._least_busy(remote)
            selector = dict(seat.labels)
            if silent:
                selector.setdefault(nodes.NODE_ID, f"!in({','.join(silent)})")
            group: PlacementGroup = ray.util.placement_group(
                [dict(seat.bundle)],
                "STRICT_PACK",
                bundle_label_selector=[selector],
                _soft_target_node_id=remote.node.id if remote.node else None,
            )
            reservation.callback(ray.util.remove_placement_group, group)
            ready = asyncio.wrap_future(group.ready().future())
            reservation.callback(ready.cancel)
            while silent == self._hosts.silent:
                if (await asyncio.wait([ready], timeout=1))[0]:
                    return group
                if (seconds := seconds + 1) == 1:
                    self._tell(Output(worker, _waiting_for(seat).encode()))
                if remote.is_optional:
                    self._tell(ev.Unplaced(worker))
                away = 0 if self._hosts.answering(seat.labels) else away + 1
                if seat.pin and away >= keepers.LOST_SHARD_SECONDS:
                    raise keepers.lost([f"{remote.pool}-{remote.shard}"], seat.pin)

    def _least_busy(self, remote: _Remote) -> nodes.Node | None:
        """Left alone, Ray puts small reservations on the largest node until it is like the rest."""
        others = [each for each in list(self._remotes.values()) if each is not remote]
        taken = Counter(each.node.id for each in others if each.node and each.pool == remote.pool)
        fitting = [
            node
            for node in self._hosts.answering(remote.seat.labels)
            if node.room_for(remote.seat.bundle)
        ]
        return min(fitting, key=lambda node: (taken[node.id] + 0.5) / node.cores, default=None)


def _unless_from_ray(loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
    if not isinstance(context.get("exception"), RayError):
        loop.default_exception_handler(context)


def _waiting_for(seat: Seat) -> str:
    def spelled(amounts: Mapping[str, float]) -> str:
        found = {name: amounts.get(name, 0) for name in seat.bundle}
        return ", ".join(
            f"{amount / 1e6:,.0f} MB of memory" if name == "memory" else f"{amount:g} {name}"
            for name, amount in found.items()
        )

    labelled = f" with the labels {dict(seat.labels)}" if seat.labels else ""
    totals = [spelled(node.resources) for node in nodes.alive(seat.labels)]
    have = "; ".join(f"{count} with {kind}" for kind, count in Counter(totals).items())
    return (
        f"waiting for Ray to give {spelled(seat.bundle)} on a node{labelled}. "
        f"Such nodes, busy or not: {have or 'none'}.\n"
    )
