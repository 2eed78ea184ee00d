"""Per-key order: one turn per key is in flight, and its later writes wait."""

from collections import deque
from collections.abc import Callable, Iterable, Sequence
from typing import Generic, TypeVar

from flowrt.document import Key

T = TypeVar("T")


class KeyOrder(Generic[T]):
    """So a write always sees the outcome of the one before it, and stalls no other key."""

    def __init__(self) -> None:
        self._in_flight: set[Key] = set()
        self._waiting: dict[Key, deque[T]] = {}

    def enter(self, keys: Sequence[Key], write_at: Callable[[int], T]) -> Sequence[int]:
        """The rows that may start now. A later `leave` returns the write of each other one."""
        distinct = set(keys)
        if len(distinct) == len(keys) and self._in_flight.isdisjoint(distinct):
            self._in_flight |= distinct
            return range(len(keys))
        starting = []
        for row, key in enumerate(keys):
            if key in self._in_flight:
                self._waiting.setdefault(key, deque()).append(write_at(row))
            else:
                self._in_flight.add(key)
                starting.append(row)
        return starting

    def put_back(self, key: Key, write: T) -> None:
        """Make a write that has started the first to wait again."""
        self._waiting.setdefault(key, deque()).appendleft(write)

    def leave(self, keys: Iterable[Key], most: Callable[[Key], int] = lambda key: 1) -> list[T]:
        """End the turn of some keys. Returns the writes that start now, up to `most` for each."""
        leaving, following = set(keys), []
        awaited = leaving & self._waiting.keys()
        self._in_flight -= leaving - awaited if awaited else leaving
        for key in sorted(awaited):
            waiting = self._waiting[key]
            following += [waiting.popleft() for _ in range(min(most(key), len(waiting)))]
            if not waiting:
                del self._waiting[key]
        return following
