"""The gateway's side of each node's Host: its news, and what follows when it falls silent."""

import asyncio
import logging
from collections.abc import Callable, Mapping
from time import monotonic
from typing import Any

import ray
from ray.exceptions import ActorDiedError, OutOfMemoryError, RayError

from flowrt.cluster import actors, nodes
from flowrt.routing import events as ev
from flowrt.runtime.fork_server import Papers
from flowrt.runtime.launcher import Exit, News
from flowrt.transport.curve import Ticket

log = logging.getLogger("flowrt")

# Ray takes up to a minute to call a node dead. Its workers are replaced after this long.
LOST_HOST_SECONDS = 10
_CLOSE_SECONDS = 5
_NODE_LIST_SECONDS = 1.0


def _awaitable(call: Any) -> asyncio.Future[Any]:
    return asyncio.wrap_future(call.future())


class NodeHost:
    def __init__(self, node: nodes.Node, tell: Callable[[News], None]) -> None:
        self.node, self._tell = node, tell
        self.actor = actors.start_on(node.id, actors.Host, threads=2)
        self.folder = ""
        # Of the workers that the gateway has asked about.
        self.memory: dict[int, int] = {}
        self._endings: dict[int, asyncio.Future[Exit]] = {}
        self._loss: str | None = None
        # As opposed to the actor alone.
        self.is_node_lost = False

    async def run(self, worker: int, papers: Papers, killed: asyncio.Future[Any]) -> Exit:
        if self._loss:
            return Exit(worker, self._loss, blameless=True)
        ending = self._endings[worker] = asyncio.Future[Exit]()
        try:
            for step in (_awaitable(self.actor.spawn.remote(worker, papers)), killed):
                await asyncio.wait([step, ending], return_when=asyncio.FIRST_COMPLETED)
            if not ending.done():
                self.actor.kill.remote(worker)
            return await ending
        finally:
            self._endings.pop(worker, None)
            self.memory.pop(worker, None)

    async def listen(self) -> asyncio.Future[Any]:
        """Passes news on until the host is lost. Returns the call that it did not answer."""
        while True:
            call = _awaitable(self.actor.news.remote(list(self.memory)))
            # Counted in turns, so that a pause of this process is no silence.
            for silent in range(1, LOST_HOST_SECONDS + 1):
                if (await asyncio.wait([call], timeout=1))[0]:
                    break
                # Silence is no executor's fault, so no document may time out for it. TCP backs
                # off, so a reply may take as long again once the link is back.
                for worker in self._endings:
                    self._tell(ev.Alive(worker, silent + 1.0))
            if not call.done() or call.exception():
                self._give_up(call.exception() if call.done() else None)
                return call
            news, memory = call.result()
            self.memory.update({worker: memory[worker] for worker in memory.keys() & self._endings})
            for each in news:
                if isinstance(each, Exit) and each.worker in self._endings:
                    self._endings.pop(each.worker).set_result(each)
                elif each.worker in self._endings:
                    self._tell(each)

    def _give_up(self, error: BaseException | None) -> None:
        self._loss = f"was lost with the node {self.node.address}"
        if isinstance(error, ActorDiedError | OutOfMemoryError) and nodes.alive(
            {nodes.NODE_ID: self.node.id}
        ):
            # Ray kills the Host when its node runs out of memory, which a document can cause.
            self._loss = f"was lost when Ray's actor on {self.node.address} died (out of memory?)"
            log.warning("Ray says of %s: %s", self.node.address, str(error).strip()[:1000])
        else:
            self.is_node_lost = True
        if self._endings and self.is_node_lost:
            log.warning(
                "the node %s does not answer; its workers start anew elsewhere", self.node.address
            )
        while self._endings:
            worker, ending = self._endings.popitem()
            ending.set_result(Exit(worker, self._loss, self.is_node_lost))

    async def close(self) -> None:
        await asyncio.wait([_awaitable(self.actor.close.remote())], timeout=_CLOSE_SECONDS)
        ray.kill(self.actor)


class Hosts:
    def __init__(
        self, ticket: Ticket, files: Mapping[str, bytes], tell: Callable[[News], None]
    ) -> None:
        self._ticket, self._files, self._tell = ticket, files, tell
        # Nodes that Ray may still count on, and that no new worker should go to.
        self.silent: set[str] = set()
        self._openings: dict[str, asyncio.Future[NodeHost]] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._known: dict[str, nodes.Node] = {}
        self._alive: list[nodes.Node] = []
        self._listed = -_NODE_LIST_SECONDS

    def _list(self) -> None:
        self._alive, self._listed = nodes.alive(), monotonic()
        self._known |= {node.id: node for node in self._alive}

    def answering(self, labels: Mapping[str, str]) -> list[nodes.Node]:
        if monotonic() - self._listed > _NODE_LIST_SECONDS:
            self._list()
        found = (node for node in self._alive if labels.items() <= node.labels.items())
        return [node for node in found if node.id not in self.silent]

    def node(self, id: str) -> nodes.Node:
        if id not in self._known:
            self._list()
        if id not in self._known:
            raise RayError("it has left the cluster")
        return self._known[id]

    async def on(self, node: nodes.Node) -> NodeHost:
        if node.id not in self._openings:
            opening = self._openings[node.id] = asyncio.get_running_loop().create_future()
            self._tasks.add(task := asyncio.create_task(self._keep(node, opening)))
            task.add_done_callback(self._tasks.discard)
        return await asyncio.shield(self._openings[node.id])

    async def _keep(self, node: nodes.Node, opening: asyncio.Future[NodeHost]) -> None:
        host = NodeHost(node, self._tell)
        try:
            try:
                opened = host.actor.open.remote(actors.VERSION, self._ticket, self._files)
                host.folder = await _awaitable(opened)
                opening.set_result(host)
                unanswered = await host.listen()
            finally:
                del self._openings[node.id]
            if not host.is_node_lost:
                return
            self.silent.add(node.id)
            try:
                await unanswered
            except RayError:
                # Time for Ray to notice that the node is gone.
                await asyncio.sleep(LOST_HOST_SECONDS)
            self.silent.discard(node.id)
        except RayError as error:
            opening.set_exception(error)
        finally:
            if node.id in self.silent or not host.folder:
                ray.kill(host.actor)
            else:
                await host.close()

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
