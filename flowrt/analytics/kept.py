"""A cache that is bounded by the weight of what it holds."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

T = TypeVar("T")


class Kept(Generic[T]):
    """What has been unused for longest leaves first. Safe to share between threads."""

    def __init__(self, room: int, weigh: Callable[[T], int] = lambda value: 1) -> None:
        self._room, self._weigh = room, weigh
        self._entries: OrderedDict[Hashable, T] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, key: Hashable) -> T | None:
        with self._lock:
            if key in self._entries:
                self._entries.move_to_end(key)
            return self._entries.get(key)

    def get_or_make(self, key: Hashable, make: Callable[[], T]) -> T:
        found = self.get(key)
        return self.put(key, make()) if found is None else found

    def put(self, key: Hashable, value: T) -> T:
        with self._lock:
            if key in self._entries:
                self._room += self._weigh(self._entries.pop(key))
            self._entries[key] = value
            self._room -= self._weigh(value)
            while self._room < 0:
                self._room += self._weigh(self._entries.popitem(last=False)[1])
        return value
