"""Calls an `async` executor: up to `concurrency` calls at once, each under its own deadline."""

import asyncio
import math
from collections.abc import Awaitable, Callable, Sequence
from contextvars import ContextVar
from dataclasses import replace
from time import monotonic

from flowrt.batch import Batch
from flowrt.document import Document
from flowrt.errors import FlowrtError
from flowrt.executor import Called, Context, Executor
from flowrt.remote.splitting import together
from flowrt.routing.events import Part
from flowrt.runtime.batching import Job
from flowrt.runtime.runner import Runner, refuse_new_documents, unpack

# How long a cancelled call may take to end before its worker counts as stuck.
_CANCEL_SECONDS = 1.0


class CallError(FlowrtError):
    """A call did not end by itself."""


class _Deadline:
    """Cancels a call once `at` has passed. Any thread may move `at`."""

    def __init__(self, seconds: float, limit: asyncio.Timeout) -> None:
        self.at, self._limit = monotonic() + seconds, limit
        self.timer = asyncio.get_running_loop().call_later(seconds, self._check)

    def _check(self) -> None:
        if (left := self.at - monotonic()) > 0:
            self.timer = asyncio.get_running_loop().call_later(min(left, 60), self._check)
        else:
            self._limit.reschedule(0)


_current: ContextVar[_Deadline | None] = ContextVar("deadline", default=None)


class AsyncRunner(Runner):
    """Open the executor with this runner's `context`, whose `alive` knows the calling call."""

    def __init__(self, executor: Executor, batch_size: int, context: Context) -> None:
        super().__init__(executor, batch_size, self._alive, replace(context, alive=self._alive))
        self._slots = asyncio.Semaphore(context.concurrency)
        self._deadlines: set[_Deadline] = set()

    async def run_async(self, call: str, batches: Sequence[Batch]) -> list[Part]:
        groups, docs = unpack(batches)
        return self.pack(call, groups, await self.work(call, docs))

    def is_stuck(self) -> bool:
        """Whether a call goes on although it was cancelled."""
        earliest = min((deadline.at for deadline in self._deadlines), default=math.inf)
        return monotonic() > earliest + _CANCEL_SECONDS

    def _alive(self, wait: float = 0.0) -> None:
        if (deadline := _current.get()) and self.context.timeout:
            deadline.at = max(deadline.at, monotonic() + wait + self.context.timeout)

    async def invoke(self, method: Callable[..., Called], *arguments: object) -> None:
        if not (seconds := self.context.timeout):
            await _call(method, arguments)
            return
        try:
            async with asyncio.timeout(None) as limit:
                self._deadlines.add(deadline := _Deadline(seconds, limit))
                _current.set(deadline)
                try:
                    await _call(method, arguments)
                finally:
                    deadline.timer.cancel()
                    self._deadlines.remove(deadline)
        except TimeoutError:
            if not limit.expired():
                raise
            raise CallError(f"timed out after {seconds:g} s (the pod's `timeout`)") from None

    async def _run_jobs(self, job: Job, batches: list[list[Document]]) -> None:
        left = iter(batches)

        async def run_some() -> None:
            for batch in left:
                async with self._slots:
                    await job(batch)

        await together(run_some() for _ in range(min(len(batches), self.context.concurrency)))


async def _call(method: Callable[..., Called], arguments: Sequence[object]) -> None:
    refuse_new_documents(method, await finished(method(*arguments)), arguments)


async def finished(called: object) -> object:
    """Wait for a hook's call, whether or not it is `async`."""
    if not isinstance(called, Awaitable):
        return called
    try:
        return await called
    except asyncio.CancelledError:
        if (task := asyncio.current_task()) and task.cancelling():
            raise
        # Left to spread, it would end the task without an answer.
        raise CallError("something that the executor awaited was cancelled") from None
