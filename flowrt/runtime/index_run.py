"""One run of `index`: feed the writer under the prefetch window, and keep the books."""

from __future__ import annotations

import contextlib
from collections import Counter, deque
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from queue import Empty, SimpleQueue
from time import monotonic
from typing import NamedTuple

from flowrt.document import weigh
from flowrt.errors import FlowrtError, RunError
from flowrt.routing.lane import PodStats
from flowrt.routing.window import Window
from flowrt.runtime.streams import in_requests
from flowrt.runtime.writer import Writer
from flowrt.runtime.writes import Submission, Write, Writes

# How long an interrupted run waits for the documents in flight.
GRACE_SECONDS = 5.0
# A run stops when this many of its latest documents have failed.
ERROR_BUDGET, ERROR_WINDOW = 190, 200
MAX_LISTED_FAILURES = 100
_SKIPPED = ("unchanged", "known")

# A run as a generator, so that several can share a thread. It pauses after each request, and
# yields True if it can go on only after a reply.
Steps = Generator[bool, None, None]


class FailedDocument(NamedTuple):
    id: str
    pod: str
    error: str
    origin: str


@dataclass
class Report:
    """What a run has done. It may be read while the run goes on."""

    indexed: int = 0
    unchanged: int = 0
    dropped: int = 0
    deleted: int = 0
    failed: int = 0
    # Permanent failures of earlier runs, not tried again; and deletes of ids that were not there.
    known: int = 0
    absent: int = 0
    sent: int = 0
    received: int = 0
    seconds: float = 0.0
    pods: dict[str, PodStats] = field(default_factory=dict)
    inputs: dict[str, Counter[str]] = field(default_factory=dict)
    # Of the flow's own inputs: how long each ran, or the failed input that kept it from running.
    input_seconds: dict[str, float] = field(default_factory=dict)
    skipped_inputs: dict[str, str] = field(default_factory=dict)
    # The first failures only. `flowrt failed` lists them all.
    failures: list[FailedDocument] = field(default_factory=list)


class Runs:
    """Runs that take turns in the calling thread, and share a report."""

    def __init__(self, writer: Writer, report: Report, redo: bool) -> None:
        self.writer, self.report, self.redo = writer, report, redo
        # Rings whenever a submission of any run is answered.
        self.bell: SimpleQueue[None] = SimpleQueue()
        self._runs: list[IndexRun] = []

    def new(self, window: Window) -> IndexRun:
        self._runs.append(IndexRun(self, window))
        return self._runs[-1]

    def drive(self, waiting: Iterator[Steps], at_once: int = 1) -> None:
        """Advance up to `at_once` runs in turn, until all have ended."""
        active: list[Steps] = []
        try:
            while active := active + list(islice(waiting, at_once - len(active))):
                while not self.bell.empty():
                    self.bell.get()
                # None for a run that has ended.
                blocked = [next(steps, None) for steps in active]
                active = [steps for steps, state in zip(active, blocked) if state is not None]
                if all(blocked):
                    self.bell.get()
        except KeyboardInterrupt:
            self._drain(deadline=monotonic() + GRACE_SECONDS)
            raise
        except Exception:
            # What was read before the source broke is still stored and counted.
            self._drain(deadline=None)
            raise
        finally:
            for steps in active:
                steps.close()

    def _drain(self, deadline: float | None) -> None:
        with contextlib.suppress(FlowrtError, Empty):
            for run in self._runs:
                run.drain(deadline)


class IndexRun:
    def __init__(self, runs: Runs, window: Window) -> None:
        self._runs, self._window = runs, window
        self._replies: SimpleQueue[Submission] = SimpleQueue()
        # The bytes of each submission in flight, and whether each of the latest documents failed.
        self._in_flight: dict[Submission, int] = {}
        self._latest: deque[bool] = deque(maxlen=ERROR_WINDOW)
        self._last_error = ""
        # Whether the flow itself has stopped, as opposed to this run.
        self.has_halted = False

    def steps(self, writes: Iterable[Write], request_size: int) -> Steps:
        """Send all the writes. The steps end, or raise, only once nothing is in flight."""
        try:
            yield from self._feed(writes, request_size)
        except Exception:
            if not self.has_halted:
                yield from self._until(lambda: not self._in_flight)
            raise
        yield from self._until(lambda: not self._in_flight)

    def _feed(self, writes: Iterable[Write], request_size: int) -> Steps:
        limit, runs = self._window.max_bytes / 8, self._runs
        for group, size in in_requests(writes, request_size, lambda: limit, _weigh):
            yield from self._until(partial(self._window.admits, size))
            self._stop_if_most_fail()
            prepared = runs.writer.prepared(Writes.of(group))
            if "origin" not in prepared.columns:
                # No reader made these, but the caller, who may fill the same buffers again.
                prepared.detach()
            submission = Submission(prepared, self._done, runs.redo)
            self._window.take(size)
            self._in_flight[submission] = size
            runs.report.sent += len(group)
            runs.writer.submit(submission)
            yield False
            yield from self._until(self._window.admits)

    def _until(self, condition: Callable[[], bool]) -> Steps:
        while True:
            while not self._replies.empty():
                self._take_reply()
            if condition():
                return
            yield True

    def _stop_if_most_fail(self) -> None:
        if (failed := self._latest.count(True)) >= ERROR_BUDGET:
            raise RunError(
                f"stopped, because {failed} of the last {len(self._latest)} "
                f"documents failed. The last error: {self._last_error}"
            )

    def drain(self, deadline: float | None) -> None:
        while self._in_flight:
            self._take_reply(deadline and max(0.0, deadline - monotonic()))

    def _take_reply(self, timeout: float | None = None) -> None:
        submission = self._replies.get(timeout=timeout)
        self._window.release(self._in_flight.pop(submission))
        if submission.error:
            self.has_halted = True
            raise submission.error

    def _done(self, submission: Submission) -> None:
        """Counts in the writer's thread, where no interrupt can tear the books."""
        report, writes, results = self._runs.report, submission.writes, submission.results
        counts: Counter[tuple[str, str]] = Counter()
        for (name, result), count in Counter(zip(writes.column("input"), results)).items():
            if result:
                counts[name, result.status] += count
        # Bad lines in a file, skipped documents and old failures say nothing about the flow.
        self._latest += [
            result.status == "failed"
            for result, unreadable in zip(results, writes.column("unreadable"))
            if result and not (unreadable or result.again or result.status in _SKIPPED)
        ]
        if any(status == "failed" for _, status in counts):
            self._list_failures(submission)
        for (name, status), count in counts.items():
            setattr(report, status, getattr(report, status) + count)
            report.received += count
            if name:
                report.inputs.setdefault(name, Counter())[status] += count
        self._replies.put(submission)
        self._runs.bell.put(None)

    def _list_failures(self, submission: Submission) -> None:
        failures, column = self._runs.report.failures, submission.writes.column
        for id, origin, result in zip(column("id"), column("origin"), submission.results):
            if result and result.status == "failed":
                self._last_error = f"{result.pod}: {result.error}"
                if len(failures) < MAX_LISTED_FAILURES:
                    failures.append(FailedDocument(id, result.pod, result.error, origin))


def _weigh(write: Write) -> int:
    return weigh(write.doc)
