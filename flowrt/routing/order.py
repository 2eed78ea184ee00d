"""Per-key order: one write per key is in flight, and the rest wait their turn."""

from collections import deque
from typing import Generic, TypeVar

from flowrt.document import Key

T = TypeVar("T")


class KeyOrder(Generic[T]):
    """So a write always sees the outcome of the one before it, and stalls no other key."""

    def __init__(self) -> None:
        self._in_flight: set[Key] = set()
        self._waiting: dict[Key, deque[T]] = {}

    def enter(self, key: Key, write: T) -> bool:
        """Whether the write may start now. If not, a later `leave` returns it."""
        if key in self._in_flight:
            self._waiting.setdefault(key, deque()).append(write)
            return False
        self._in_flight.add(key)
        return True

    def leave(self, key: Key) -> T | None:
        """End the key's write in flight, and return the one that starts in its place."""
        waiting = self._waiting.get(key)
        if waiting is None:
            self._in_flight.remove(key)
            return None
        if len(waiting) == 1:
            del self._waiting[key]
        return waiting.popleft()
