"""The loop of a worker whose executor is `async`. It holds several tasks at once."""

import asyncio
from collections.abc import Callable
from dataclasses import replace
from time import monotonic
from typing import Any

import uvloop
import zmq

from flowrt.batch import Batch
from flowrt.executor import Context, Executor
from flowrt.runtime.answers import send_done, send_error
from flowrt.runtime.async_runner import AsyncRunner, finished
from flowrt.runtime.bookings import Bookings
from flowrt.runtime.runner import STOPS_THE_RUN
from flowrt.transport import frames
from flowrt.transport.sockets import WorkerEnd

_HEARTBEAT_SECONDS = 0.25
_EVENTS, _READABLE = int(zmq.EVENTS), int(zmq.POLLIN)


def start(
    end: WorkerEnd, executor: Executor, batch_size: int, context: Context
) -> Callable[[], None]:
    """Open the executor, and return the function that serves tasks on the same event loop."""
    bookings = Bookings(end)
    runner = AsyncRunner(executor, batch_size, replace(context, book=bookings.book))
    loop = asyncio.Runner(loop_factory=uvloop.new_event_loop)

    async def open_executor() -> None:
        await finished(executor.open(runner.context))

    def serve() -> None:
        with loop:
            loop.run(_Server(end, runner, bookings).serve())

    try:
        loop.run(open_executor())
    except BaseException:
        loop.close()
        raise
    return serve


class _Server:
    """The runner times each call. The gateway's deadline only checks that this loop turns."""

    def __init__(self, end: WorkerEnd, runner: AsyncRunner, bookings: Bookings) -> None:
        self._end, self._runner, self._bookings = end, runner, bookings
        self._tasks: set[asyncio.Task[None]] = set()
        self._busy, self._stopped = asyncio.Event(), asyncio.Event()
        self._gave_up = False

    async def serve(self) -> None:
        loop, descriptor = asyncio.get_running_loop(), self._end.socket.fileno()
        loop.add_reader(descriptor, self._receive)
        heartbeat = asyncio.create_task(self._beat())
        self._receive()
        with self._bookings.answered_by(self._receive):
            await self._stopped.wait()
        loop.remove_reader(descriptor)
        for task in (heartbeat, *self._tasks):
            task.cancel()
        await finished(self._runner.executor.close())
        self._runner.close()

    def _receive(self) -> None:
        """ZeroMQ signals only changes, and a send can take the signal: so this follows each."""
        events: Any = self._end.socket.getsockopt
        while events(_EVENTS) & _READABLE:
            header, batches = self._end.receive()
            if header[0] == frames.BOOKED:
                self._bookings.grant(header[1])
            elif header[0] != frames.TASK:
                self._stopped.set()
            elif not self._gave_up:
                task = asyncio.create_task(self._answer(header[1], header[2], batches))
                self._tasks.add(task)
                task.add_done_callback(self._tasks.discard)
                self._busy.set()

    async def _answer(self, number: int, call: str, batches: list[Batch]) -> None:
        started, held = monotonic(), len(self._tasks)
        try:
            parts = await self._runner.run_async(call, batches)
            # Tasks overlap, so each accounts for its share of the worker's time.
            seconds = (monotonic() - started) / max(held, len(self._tasks))
            send_done(self._end, number, seconds, batches, parts)
        except Exception as error:
            send_error(self._end, self._runner, number, error)
            if isinstance(error, STOPS_THE_RUN):
                self._gave_up = True
                for task in self._tasks:
                    task.cancel()
        self._receive()

    async def _beat(self) -> None:
        while await self._busy.wait():
            if not self._tasks:
                self._busy.clear()
                continue
            if not self._runner.is_stuck():
                self._end.send([frames.ALIVE, _HEARTBEAT_SECONDS])
                self._receive()
            await asyncio.sleep(min(_HEARTBEAT_SECONDS, (self._runner.context.timeout or 1) / 2))
