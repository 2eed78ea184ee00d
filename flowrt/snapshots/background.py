"""Threads for the work that Arrow, SQLite and the disk do outside the interpreter."""

from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")

# More would only wait for the interpreter's lock.
_THREADS = 2


class Background:
    """A context manager. It takes a few jobs at a time, so that no backlog fills the memory."""

    def __init__(self) -> None:
        self._threads = ThreadPoolExecutor(_THREADS, "flowrt-snapshot")
        self._jobs: list[Future[object]] = []

    def start(self, *jobs: Callable[[], object]) -> None:
        """Once those before them are done."""
        self._wait()
        self._jobs = list(map(self._threads.submit, jobs))

    def _wait(self) -> None:
        for job in self._jobs:
            job.result()

    def __enter__(self) -> "Background":
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        self._threads.shutdown(cancel_futures=bool(failure))
        if not failure:
            self._wait()


def ahead(items: Iterator[T]) -> Iterator[T]:
    """Makes each item while the one before it is in use. None may be None."""
    with ThreadPoolExecutor(1, "flowrt-snapshot") as thread:
        coming = thread.submit(next, items, None)
        while (item := coming.result()) is not None:
            coming = thread.submit(next, items, None)
            yield item
