"""Send many items in calls as large as a service takes."""

import asyncio
import math
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Sequence
from typing import Any, Generic, TypeVar

from flowrt.remote.replies import RemoteError

T = TypeVar("T")
R = TypeVar("R")

# Calls at the learned size before twice that size is tried again.
_PATIENCE = 200


class Splitter(Generic[T, R]):
    """`send(items)` returns one result per item. A call that fails for its size or for one
    item is halved, so that only the guilty items fail. A size that passed is remembered.
    """

    def __init__(self, send: Callable[[Sequence[T]], Awaitable[Sequence[R]]]) -> None:
        self._send = send
        self._most, self._streak = math.inf, 0

    async def run(self, items: Sequence[T]) -> list[R | RemoteError]:
        """Each item's result, or why it has none."""
        if len(items) > self._most:
            return await self._in_parts(items, int(self._most))
        try:
            results = await self._send(items) if items else []
        except RemoteError as error:
            if len(items) == 1 or not error.smaller_may_pass:
                return [error] * len(items)
        else:
            self._streak += len(items) == self._most
            if self._streak >= _PATIENCE:
                self._most, self._streak = 2 * self._most, 0
            return list(results)
        half = math.ceil(len(items) / 2)
        parts = await self._in_parts(items, int(min(half, self._most)))
        if not any(isinstance(each, RemoteError) for each in parts):
            self._most, self._streak = min(self._most, half), 0
        return parts

    async def _in_parts(self, items: Sequence[T], size: int) -> list[R | RemoteError]:
        parts = await together(self.run(items[at : at + size]) for at in range(0, len(items), size))
        return [result for part in parts for result in part]


async def together(calls: Iterable[Coroutine[Any, Any, R]]) -> list[R]:
    """Like `asyncio.gather`, but the first error ends the other calls too."""
    calls = list(calls)
    if len(calls) == 1:
        return [await calls[0]]
    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(call) for call in calls]
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None
    return [task.result() for task in tasks]
