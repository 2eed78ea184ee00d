"""The write path: order per key, skip what is unchanged, number, route, publish."""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, field
from queue import SimpleQueue
from typing import Any

import msgpack
import xxhash

from flowrt import codec
from flowrt.batch import Batch
from flowrt.document import CELLS, Document, Key, Outcome
from flowrt.errors import FlowrtError, RunError
from flowrt.routing.order import KeyOrder
from flowrt.routing.plan import Plan
from flowrt.routing.request import Request
from flowrt.runtime.gateway import Gateway
from flowrt.runtime.planner import Operation
from flowrt.runtime.trace import is_tracing, log_routes
from flowrt.runtime.writes import Result, Write
from flowrt.store.ledger import Changes, Entry, Failure, Ledger

log = logging.getLogger("flowrt")

MAX_ID_BYTES = 4096

_CREATED, _UPDATED = Result("indexed"), Result("indexed", existed=True)
_UNCHANGED = Result("unchanged", existed=True)


@dataclass(eq=False)
class Submission:
    """Writes that are answered together, once each is durable or has failed.

    With `error` set, the run has stopped, and results that are None were not applied.
    """

    writes: Sequence[Write]
    on_done: Callable[[Submission], None]
    # Process even what is unchanged, or failed for good.
    redo: bool = False
    # If set, no call to `process` takes more of these writes, or any other with them.
    batch_size: int = 0
    results: list[Result | None] = field(default_factory=list)
    error: FlowrtError | None = None
    left: int = 0


@dataclass(eq=False, slots=True)
class _Job:
    submission: Submission
    index: int
    write: Write
    key: Key
    content: bytes
    outcome: Outcome | None
    before: Entry | None = None
    version: int = 0
    had_failed: bool = False


class Writer:
    """One thread owns the ledger. Whatever finishes together is published together."""

    def __init__(
        self,
        ledger: Ledger,
        gateway: Gateway,
        plans: Callable[[Operation, bool, str], Plan | None],
        shape: str,
        routed: Container[str] = (),
    ) -> None:
        """`plans` takes an operation, whether its work is to be done afresh, and a collection.

        That is one of `routed`, or "" for any other. It gives None if no pod would store it.
        """
        self._routed = routed
        self._ledger, self._gateway, self._plans = ledger, gateway, plans
        self._order: KeyOrder[_Job] = KeyOrder()
        self._inbox: SimpleQueue[Submission | tuple[Request, list[_Job]] | None] = SimpleQueue()
        self._open: set[Submission] = set()
        # The lowest version of each request in flight.
        self._first_versions: dict[Request, int] = {}
        self._hash = content_hasher(shape)
        self._changes = Changes()
        self._ended: list[tuple[_Job, Result]] = []
        self._error: FlowrtError | None = None
        self._closing, self._closed = threading.Lock(), False
        self._thread = threading.Thread(target=self._run, name="flowrt-writer", daemon=True)
        self._thread.start()

    def submit(self, submission: Submission) -> None:
        """`on_done` is called exactly once: in the writer's thread, unless that has ended."""
        with self._closing:
            if not self._closed:
                self._inbox.put(submission)
                return
        submission.results = [None] * len(submission.writes)
        submission.error = RunError("the flow is closed")
        submission.on_done(submission)

    def close(self) -> None:
        with self._closing:
            self._closed = True
            self._inbox.put(None)
        self._thread.join()

    def _run(self) -> None:
        while True:
            messages = [self._inbox.get()]
            while not self._inbox.empty():
                messages.append(self._inbox.get())
            for message in messages:
                if isinstance(message, Submission):
                    message.left = len(message.writes)
                    message.results = [None] * message.left
                    self._open.add(message)
            try:
                if not self._error:
                    self._work(messages)
            except FlowrtError as error:
                self._error = error
            except Exception as error:
                log.exception("the writer failed")
                self._error = RunError(f"the writer failed: {error!r}")
            if None in messages:
                self._error = self._error or RunError("the flow is closed")
            for submission in [each for each in self._open if self._error or not each.left]:
                self._open.remove(submission)
                submission.error = self._error if submission.left else None
                submission.on_done(submission)
            if None in messages:
                return

    def _work(self, messages: list[Submission | tuple[Request, list[_Job]] | None]) -> None:
        error = None
        for message in messages:
            if isinstance(message, Submission):
                jobs = [self._job(message, index) for index in range(message.left)]
                self._admit([job for job in jobs if self._order.enter(job.key, job)])
            elif message and message[0].error:
                error = message[0].error
            elif message:
                self._settle(*message)
        while self._ended:
            self._publish()
        if error:
            raise error

    def _job(self, submission: Submission, index: int) -> _Job:
        write = submission.writes[index]
        doc, content = write.doc, b""
        try:
            if write.action == "index":
                content = self._hash(doc)
                if not doc.id:
                    doc_id = xxhash.xxh3_64_hexdigest(codec.dumps(_content(doc)))
                    doc = write.doc = doc.copy(id=doc_id)
            if len((doc.id + doc.collection).encode()) > MAX_ID_BYTES:
                raise ValueError(f"an id may hold at most {MAX_ID_BYTES} bytes")
        except (TypeError, ValueError, AttributeError) as error:
            doc_id = _printable(doc.id or write.origin or "(no id)")[: MAX_ID_BYTES // 8]
            doc = write.doc = Document(id=doc_id, collection=_printable(doc.collection)[:100])
            write.unreadable = Outcome("failed", _printable(error), "gateway")
        return _Job(submission, index, write, (doc.collection, doc.id), content, write.unreadable)

    def _admit(self, jobs: list[_Job]) -> None:
        """Start jobs whose keys have no other write in flight."""
        keys = [job.key for job in jobs]
        entries, failures = self._ledger.entries(keys), self._ledger.failures_of(keys)
        to_index, to_delete = [], []
        for job, key in zip(jobs, keys):
            job.before = before = entries.get(key)
            write, failure, redo = job.write, failures.get(key), job.submission.redo
            if write.decide and not job.outcome:
                decided = write.decide(before.version if before else 0)
                if isinstance(decided, Result):
                    self._end(job, decided)
                    continue
                if decided is not write.doc:
                    write.doc, job.content = decided, self._hash(decided)
            if failure and failure.permanent and failure.content == job.content and not redo:
                if write.stamp and write.stamp != failure.stamp:
                    moved = failure._replace(input=write.input, stamp=write.stamp, file=write.file)
                    self._changes.failures.append(moved)
                self._end(job, Result("known", failure.pod, failure.error))
                continue
            job.had_failed = failure is not None
            if job.outcome and not _withdraws(job):
                self._record(job)
            elif job.outcome or write.action == "delete":
                to_delete.append(job)
            elif write.action == "forget":
                self._end(job, Result("absent"))
            elif before and before.content == job.content and not (redo or self._is_torn(failure)):
                if write.input and (entry := _entry(job, before.version)) != before:
                    self._changes.entries.append((key, entry))
                self._end(job, _UNCHANGED)
            else:
                to_index.append(job)
        self._send("index", self._numbered(to_index))
        self._send("delete", to_delete)

    def _is_torn(self, failure: Failure | None) -> bool:
        """Whether a failed write may have reached a store that cannot take it back."""
        if failure is None or failure.payload is None:
            return False
        plan = self._plans("delete", False, self._route(failure.collection))
        return plan is not None and bool(plan.pools)

    def _route(self, collection: str) -> str:
        return collection if collection in self._routed else ""

    def _numbered(self, jobs: list[_Job]) -> list[_Job]:
        for job, version in zip(jobs, self._ledger.number(len(jobs))):
            job.version = version
        return jobs

    def _send(self, operation: Operation, jobs: list[_Job]) -> None:
        groups: dict[tuple[str, Submission | None], list[_Job]] = {}
        if self._routed or any(job.submission.batch_size for job in jobs):
            for job in jobs:
                route = self._route(job.key[0])
                apart = job.submission if job.submission.batch_size else None
                groups.setdefault((route, apart), []).append(job)
        elif jobs:
            groups["", None] = jobs
        for (route, apart), group in groups.items():
            size = apart.batch_size if apart else len(group)
            for start in range(0, len(group), size):
                self._request(operation, route, group[start : start + size])

    def _request(self, operation: Operation, route: str, jobs: list[_Job]) -> None:
        plan = self._plans(operation, any(job.submission.redo for job in jobs), route)
        if plan is None:
            for job in jobs:
                reason = f"no pod takes the collection `{job.key[0]}`; use that of an input"
                job.outcome = Outcome("failed", reason, "gateway")
                self._record(job)
            return
        try:
            batch = Batch.of([job.write.doc for job in jobs])
        except (TypeError, ValueError, AttributeError) as error:
            for job in jobs:
                if len(jobs) > 1:
                    self._request(operation, route, [job])
                else:
                    job.outcome = job.write.unreadable = Outcome("failed", str(error), "gateway")
                    self._record(job)
            return
        versions = codec.dumps([job.version for job in jobs])
        batch = Batch(batch.size, batch.columns | {"version": versions}, batch.children)
        request = Request(plan, batch, lambda done: self._inbox.put((done, jobs)), is_tracing())
        if operation == "index":
            self._first_versions[request] = jobs[0].version
        request.apart = bool(jobs[0].submission.batch_size)
        request.failed_before = {row for row, job in enumerate(jobs) if job.had_failed}
        self._gateway.submit(request)

    def _settle(self, request: Request, jobs: list[_Job]) -> None:
        was_index = self._first_versions.pop(request, None) is not None
        log_routes(request)
        withdrawn = []
        for row, job in enumerate(jobs):
            job.outcome = request.outcomes.get(row, job.outcome)
            if job.outcome and was_index and _withdraws(job):
                withdrawn.append(job)
            else:
                self._record(job)
        self._send("delete", withdrawn)

    def _record(self, job: _Job) -> None:
        write, outcome, changes = job.write, job.outcome, self._changes
        key, old = job.key, job.before.version if job.before else 0
        if outcome and outcome.kind != "dropped":
            payload = None if write.unreadable else codec.dumps(_content(write.doc))
            permanent = outcome.kind == "permanent"
            failure = Failure(
                *key, outcome.pod, outcome.reason, write.origin, permanent, job.content,
                write.input, write.action, payload, write.stamp, write.file,
            )  # fmt: skip
            changes.failures.append(failure)
            self._end(job, Result("failed", outcome.pod, outcome.reason, bool(old), job.had_failed))
            return
        if old:
            changes.died.append(old)
        if write.action == "delete":
            changes.removed.append(key)
            self._end(job, Result("deleted" if old else "absent", existed=bool(old)))
        elif outcome:
            changes.entries.append((key, _entry(job, 0)))
            self._end(job, Result("dropped", outcome.pod, outcome.reason, bool(old)))
        else:
            changes.entries.append((key, _entry(job, job.version)))
            changes.born.append(job.version)
            self._end(job, _UPDATED if old else _CREATED)

    def _end(self, job: _Job, result: Result) -> None:
        if job.had_failed and result.status != "failed":
            self._changes.cleared.append(job.key)
        self._ended.append((job, result))

    def _publish(self) -> None:
        self._ledger.publish(self._changes, min(self._first_versions.values(), default=None))
        ended, self._ended, self._changes = self._ended, [], Changes()
        following = []
        for job, result in ended:
            job.submission.results[job.index] = result
            job.submission.left -= 1
            if successor := self._order.leave(job.key):
                following.append(successor)
        if following:
            self._admit(following)


def _entry(job: _Job, version: int) -> Entry:
    write = job.write
    return Entry(version, job.content, write.input, write.stamp, write.file)


def _withdraws(job: _Job) -> bool:
    """What a flow now drops must leave the stores that took its last version."""
    return bool(job.outcome and job.outcome.kind == "dropped" and job.before and job.before.version)


def content_hasher(shape: str) -> Callable[[Document], bytes]:
    """Equal hashes mean that a write would change nothing. Use each hasher in one thread."""
    # Making a packer costs more than packing a small document.
    pack = msgpack.Packer(default=codec.dumps).pack
    return lambda doc: xxhash.xxh3_128_digest(pack((shape, _content(doc))))


def _content(doc: Document) -> list[Any]:
    if (
        doc._columns is None
        and not (get := vars(doc).get)("chunks")
        and "parameters" not in vars(doc)
    ):
        # Reading an unset field as an attribute costs more than hashing a small document.
        texts = get("text", ""), get("blob"), get("uri", ""), get("mime_type", "")
        return [*texts, get("tags", {}), get("embedding"), []]
    chunks = [[chunk.id, _content(chunk)] for chunk in doc.chunks] if doc.chunks else []
    content = [doc.text, doc.blob, doc.uri, doc.mime_type, doc.tags, doc.embedding, chunks]
    cells = vars(doc).get("parameters", {}).get(CELLS)
    return [*content, cells] if cells else content


def document_of(failure: Failure) -> Document | None:
    """The document that a dead letter keeps, unless it could not be read."""
    if failure.payload is None:
        return None
    doc = _restore(failure.id, codec.loads(failure.payload))
    doc.collection = failure.collection
    return doc


def _restore(id: str, content: list[Any]) -> Document:
    text, blob, uri, mime_type, tags, embedding, chunks, *cells = content
    return Document(
        id=id, text=text, blob=blob, uri=uri, mime_type=mime_type, tags=tags, embedding=embedding,
        chunks=[_restore(*chunk) for chunk in chunks],
        parameters={CELLS: cells[0]} if cells else None,
    )  # fmt: skip


def _printable(value: object) -> str:
    return str(value).encode(errors="backslashreplace").decode()
