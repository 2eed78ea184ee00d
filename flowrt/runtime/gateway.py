"""The gateway loop: it feeds the routing core, and carries out what the core asks."""

import contextlib
import logging
import socket
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from queue import Empty, SimpleQueue
from time import monotonic
from typing import Any

import zmq
import zmq.backend

from flowrt.document import Outcome
from flowrt.errors import FlowrtError, RunError, WorkspaceError
from flowrt.remote.pace import Schedule
from flowrt.routing import events as ev
from flowrt.routing.core import Core
from flowrt.routing.plan import Pool
from flowrt.routing.request import Request
from flowrt.runtime.launcher import Exit, Launcher, Output
from flowrt.runtime.worker import Setup
from flowrt.runtime.worker_logs import WorkerLog
from flowrt.transport import frames
from flowrt.transport.sockets import GatewayEnd, Message

log = logging.getLogger("flowrt")

TICK_SECONDS = 0.02
_TICK_MS = round(TICK_SECONDS * 1000)
MEMORY_CHECK_SECONDS = 0.1
# A longer gap between events means that nothing could run: the machine was paused, or the log
# was blocked. The rest of it counts against no deadline.
MAX_GAP_SECONDS = 1.0
# How long executors get for `close()`.
CLOSE_SECONDS = 10.0

# zmq.Poller without its Python wrapper, which costs as much as the call.
_poll: Any = zmq.backend.zmq_poll
_READABLE = int(zmq.POLLIN)


@dataclass(frozen=True)
class Deployment:
    pool: Pool
    setup: Setup
    memory_limit: int | None = None


class Gateway:
    """Runs in a thread of its own. Its public methods may be called from any other.

    `on_embedding` hears once of each pod that gives documents their vectors, before they move
    on, and may raise to stop the flow.
    """

    def __init__(
        self,
        deployments: Mapping[str, Deployment],
        launcher: Launcher,
        byte_budget: int,
        on_embedding: Callable[[str], None],
    ) -> None:
        pools = [each.pool for each in deployments.values()]
        self.core = Core(pools, byte_budget, lambda worker: self._logs[worker].finish())
        self._deployments = deployments
        self._launcher = launcher
        self._on_embedding = on_embedding
        self._embedders: set[str] = set()
        self._budgets: dict[tuple[str, str], Schedule] = defaultdict(Schedule)
        self._end = GatewayEnd(launcher.address)
        launcher.attach(self._end.socket)
        self._inbox: deque[ev.Event] = deque()
        self._orders: deque[ev.Instruction] = deque()
        self._yielding: deque[SimpleQueue[None]] = deque()
        self._bell, self._bell_pull = socket.socketpair()
        self._bell_pull.setblocking(False)
        self._lock = threading.Lock()
        self._rung = self._stopping = self._stopped = False
        self._changed = threading.Condition()
        self._logs: dict[int, WorkerLog] = {}
        self._next_tick = self._next_memory_check = self._close_deadline = 0.0
        self._last_event, self._paused_seconds = monotonic(), 0.0
        self._watch()
        self._thread = threading.Thread(target=self._run, name="flowrt-gateway", daemon=True)
        self._thread.start()

    def submit(self, request: Request) -> None:
        """`request.on_finish` is called exactly once, usually in the gateway's thread."""
        if not self._post(ev.Submit(request)):
            request.error = self.core.error
            request.on_finish(request)

    def submit_and_yield(self, request: Request) -> None:
        """Submit, then leave the interpreter to the gateway until it has nothing to do.

        Each socket call lets go of the interpreter lock, and a busy caller then keeps it for
        milliseconds, while workers wait for their next task.
        """
        idle: SimpleQueue[None] = SimpleQueue()
        self._yielding.append(idle)
        self.submit(request)
        with contextlib.suppress(Empty):
            idle.get(timeout=TICK_SECONDS / 2)

    def cancel(self, request: Request) -> None:
        self._post(ev.Cancel(request))

    def start(self, pools: Sequence[str]) -> None:
        """Start some pools' workers ahead of their first request."""
        self._post(ev.Start(pools))

    def is_ready(self, pools: Sequence[str]) -> bool:
        stats = self.core.stats
        return not self.core.error and all(stats[n].ready == stats[n].workers for n in pools)

    def wait_ready(self, pools: Sequence[str]) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self.core.error or self.is_ready(pools))
        if self.core.error:
            raise self.core.error

    def close(self) -> None:
        """Idle workers close their executors. Busy ones are killed."""
        self._close_deadline = monotonic() + CLOSE_SECONDS
        self._stopping = True
        self._post(ev.Halt(RunError("the flow is closed")))
        try:
            self._thread.join()
        except KeyboardInterrupt:
            self._close_deadline = 0.0
            self._thread.join()
            raise

    def _post(self, event: ev.Event) -> bool:
        with self._lock:
            if self._stopped:
                return False
            self._inbox.append(event)
            if not self._rung:
                self._rung = True
                self._bell_pull.send(b"!")
        return True

    def _run(self) -> None:
        try:
            while not self._stopping:
                while self._yielding and not _poll(self._sources, 0):
                    self._yielding.popleft().put(None)
                self._turn(_TICK_MS if self.core.needs_ticks else -1)
            self._handle(ev.Halt(RunError("the flow is closed")))
            self._stop_workers()
        except Exception as error:
            log.exception("the gateway failed")
            self._orders = deque(order for order in self._orders if type(order) is ev.Finish)
            self._handle(ev.Halt(RunError(f"the gateway failed: {error!r}")))
        finally:
            with self._lock:
                self._stopped = True
            while self._inbox:
                self._handle(self._inbox.popleft())
            for each in (self._launcher, self._end, self._bell, self._bell_pull):
                each.close()

    def _watch(self) -> None:
        # The socket comes first, since the others' handlers may take its messages.
        sources = self._end.socket, self._bell.fileno(), self._launcher.fileno()
        self._sources = [(source, _READABLE) for source in sources]

    def _turn(self, timeout_ms: int) -> None:
        for source, _ in _poll(self._sources, timeout_ms):
            if source is self._end.socket:
                self._on_message(*self._end.receive())
            elif source == self._bell.fileno():
                self._bell.recv(16)
                self._rung = False
                while self._inbox:
                    self._handle(self._inbox.popleft())
            else:
                self._on_launcher_news()
        if (now := monotonic()) >= self._next_tick:
            self._next_tick = now + TICK_SECONDS
            # Replies that wait unread, say after a pause of this process, are not late.
            self._receive()
            self._handle(ev.Tick())
            if now >= self._next_memory_check:
                self._next_memory_check = now + MEMORY_CHECK_SECONDS
                self._check_memory()

    def _receive(self) -> None:
        # Bounded, so that a busy flow still meets its deadlines.
        for _ in range(64 + 4 * len(self.core.workers)):
            if not _poll(self._sources[:1], 0):
                return
            self._on_message(*self._end.receive())

    def _handle(self, event: ev.Event) -> None:
        now = monotonic()
        if (gap := now - self._last_event) > MAX_GAP_SECONDS:
            self._paused_seconds += gap - MAX_GAP_SECONDS
        self._last_event = now
        # Kept between calls, so that no caller waits in vain if one of them raises.
        orders = self._orders
        orders += self.core.handle(event, now - self._paused_seconds)
        while orders:
            order = orders.popleft()
            if type(order) is ev.Send:
                header = (frames.TASK, order.task, order.call)
                if not self._end.send(order.worker, header, order.batches):
                    # Its exit reaches the core through the launcher, with the reason.
                    self._launcher.kill(order.worker)
            elif type(order) is ev.Finish:
                try:
                    order.request.on_finish(order.request)
                except Exception:
                    log.exception("a request's callback failed")
            elif type(order) is ev.Spawn:
                several = self.core.stats[order.pool].workers > 1
                name = f"{order.pool}-{order.shard or order.replica}" if several else order.pool
                self._logs[order.worker] = WorkerLog(name)
                self._launcher.spawn(order.worker, order.pool, order.shard)
            elif type(order) is ev.Kill:
                self._kill(order.worker)
        if self.core.error or type(event) in (ev.Ready, ev.Unplaced):
            with self._changed:
                self._changed.notify_all()

    def _kill(self, worker: int) -> None:
        self._launcher.kill(worker)
        # For a worker that its launcher cannot reach, such as a thread.
        self._end.send(worker, (frames.STOP,))

    def _on_message(self, number: int, message: Message | frames.DamagedMessageError) -> None:
        if not (worker := self.core.workers.get(number)):
            self._end.send(number, (frames.STOP,))
            return
        if isinstance(message, frames.DamagedMessageError):
            self._handle(ev.Lost(number, f"sent {message}"))
            return
        header, batches = message
        kind, pool = header[0], worker.lane.pool.name
        if kind == frames.DONE:
            _, task, seconds, embedded, ends = header
            if embedded and pool not in self._embedders:
                self._note_embedder(pool)
            parts = [
                ev.Part(done, batch, left and {row: Outcome(*why) for row, why in left.items()})
                for (done, left), batch in zip(ends, batches)
            ]
            self._handle(ev.Done(number, task, parts, seconds))
        elif kind == frames.ALIVE:
            self._handle(ev.Alive(number, header[1]))
        elif kind == frames.BOOK:
            wait = self._budgets[pool, header[1]].book(monotonic(), header[2])
            self._end.send(number, (frames.BOOKED, wait))
        elif kind == frames.RAISED:
            self._handle(ev.Raised(number, header[1], Outcome(*header[2])))
        elif kind == frames.HELLO:
            setup = self._deployments[pool].setup
            place = {"shard": worker.lane.shard, "replica": worker.replica}
            setup = replace(setup, context=setup.context | place)
            offer = self._end.offer_mailbox(number) if header[1] else None
            self._end.send(number, (frames.SETUP, vars(self._launcher.adapt(number, setup)), offer))
        elif kind == frames.READY:
            self._handle(ev.Ready(number))
        elif kind == frames.FATAL:
            error = WorkspaceError if header[2] == WorkspaceError.exit_status else RunError
            self._handle(ev.Halt(error(header[1])))

    def _note_embedder(self, pool: str) -> None:
        self._embedders.add(pool)
        try:
            self._on_embedding(pool)
        except FlowrtError as error:
            self._handle(ev.Halt(error))

    def _on_launcher_news(self) -> None:
        for news in self._launcher.poll():
            if isinstance(news, Output):
                self._logs[news.worker].feed(news.data)
                continue
            if not isinstance(news, Exit):
                self._handle(news)
                continue
            # A worker's last words may have been sent before it exited.
            self._receive()
            worker_log = self._logs[news.worker]
            worker_log.finish()
            if news.worker in self.core.workers and not self.core.error:
                log.info("%s: the worker %s", worker_log.name, news.reason)
            self._handle(ev.Lost(news.worker, news.reason, news.blameless))
            del self._logs[news.worker]
            self._end.forget(news.worker)
        # A launcher that had to start anew has another descriptor.
        self._watch()

    def _check_memory(self) -> None:
        for worker in list(self.core.workers.values()):
            limit = self._deployments[worker.lane.pool.name].memory_limit
            if limit and self._launcher.memory(worker.id) > limit:
                reason = f"passed its `memory_limit` of {limit / 1e6:.0f} MB"
                self._handle(ev.Lost(worker.id, reason))

    def _stop_workers(self) -> None:
        for worker in self.core.workers.values():
            idle = worker.ready and not worker.tasks
            if not (idle and self._end.send(worker.id, (frames.STOP,))):
                self._kill(worker.id)
        while self._logs and monotonic() < self._close_deadline:
            self._turn(_TICK_MS)
