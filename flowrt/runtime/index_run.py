"""One run of `index`: feed the writer under the prefetch window, and keep the books."""

import contextlib
from collections import Counter, deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from queue import Empty, SimpleQueue
from time import monotonic
from typing import NamedTuple

from flowrt.document import weigh
from flowrt.errors import RunError
from flowrt.routing.lane import PodStats
from flowrt.routing.window import Window
from flowrt.runtime.streams import in_requests
from flowrt.runtime.writer import Submission, Writer
from flowrt.runtime.writes import Write

# How long an interrupted run waits for the documents in flight.
GRACE_SECONDS = 5.0
# A run stops when this many of its latest documents have failed.
ERROR_BUDGET, ERROR_WINDOW = 190, 200
MAX_LISTED_FAILURES = 100
_SKIPPED = ("unchanged", "known")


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
    # The first failures only. `flowrt failed` lists them all.
    failures: list[FailedDocument] = field(default_factory=list)


class IndexRun:
    def __init__(self, writer: Writer, window: Window, report: Report, redo: bool) -> None:
        self._writer, self._window, self._report, self._redo = writer, window, report, redo
        self._replies: SimpleQueue[Submission] = SimpleQueue()
        self._sizes: dict[Submission, int] = {}
        self._latest: deque[bool] = deque(maxlen=ERROR_WINDOW)
        self._last_error = ""

    def run(self, writes: Iterable[Write], request_size: int) -> None:
        try:
            try:
                self._feed(writes, request_size)
            except Exception:
                # What was read before the source broke is still stored and counted.
                with contextlib.suppress(RunError):
                    self._drain(deadline=None)
                raise
            self._drain(deadline=None)
        except KeyboardInterrupt:
            with contextlib.suppress(RunError, Empty):
                self._drain(deadline=monotonic() + GRACE_SECONDS)
            raise

    def _feed(self, writes: Iterable[Write], request_size: int) -> None:
        limit = self._window.max_bytes / 8
        for group, size in in_requests(writes, request_size, lambda: limit, _weigh):
            while not self._window.admits(size):
                self._take()
            self._check_budget()
            submission = Submission(group, self._done, self._redo)
            self._window.take(size)
            self._sizes[submission] = size
            self._report.sent += len(group)
            self._writer.submit(submission)
            while not self._window.admits() or not self._replies.empty():
                self._take()

    def _check_budget(self) -> None:
        if (failed := self._latest.count(True)) >= ERROR_BUDGET:
            raise RunError(
                f"stopped, because {failed} of the last {len(self._latest)} "
                f"documents failed. The last error: {self._last_error}"
            )

    def _drain(self, deadline: float | None) -> None:
        while self._sizes:
            self._take(deadline and max(0.0, deadline - monotonic()))

    def _take(self, timeout: float | None = None) -> None:
        submission = self._replies.get(timeout=timeout)
        self._window.release(self._sizes.pop(submission))
        if submission.error:
            raise submission.error

    def _done(self, submission: Submission) -> None:
        """Counts in the writer's thread, where no interrupt can tear the books."""
        report = self._report
        counts: Counter[tuple[str, str]] = Counter()
        for write, result in zip(submission.writes, submission.results):
            if result is None:
                continue
            counts[write.input, result.status] += 1
            # Bad lines in a file, skipped documents and old failures say nothing about the flow.
            if not (write.unreadable or result.again or result.status in _SKIPPED):
                self._latest.append(result.status == "failed")
            if result.status == "failed":
                self._last_error = f"{result.pod}: {result.error}"
                if len(report.failures) < MAX_LISTED_FAILURES:
                    failed = FailedDocument(write.doc.id, result.pod, result.error, write.origin)
                    report.failures.append(failed)
        for (name, status), count in counts.items():
            setattr(report, status, getattr(report, status) + count)
            report.received += count
            if name:
                report.inputs.setdefault(name, Counter())[status] += count
        self._replies.put(submission)


def _weigh(write: Write) -> int:
    return weigh(write.doc)
