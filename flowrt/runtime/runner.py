"""One task in a worker: unpack it, call the executor, and pack what came of it."""

import traceback
from collections.abc import Callable, Sequence
from itertools import chain
from time import monotonic

from flowrt.batch import Batch
from flowrt.document import Document, weigh
from flowrt.errors import FatalError, FlowrtError, PermanentError, TransientError, WorkspaceError
from flowrt.executor import Executor, leaves
from flowrt.merge import keep_best
from flowrt.routing.events import Part
from flowrt.routing.lane import TASK_BYTES
from flowrt.store.indexer import Indexer

STOPS_THE_RUN = (FatalError, WorkspaceError)

# A task that passes either this or TASK_BYTES ends early, and the gateway deals out the rest.
_SLICE_SECONDS = 1.0
# A call this quick cannot have made much data, so it is not worth weighing.
_TRIVIAL_SECONDS = 20e-6

Call = Callable[[list[Document]], None]


class Runner:
    def __init__(self, executor: Executor, batch_size: int, alive: Callable[[], None]) -> None:
        self.executor = executor
        self.batch_size = batch_size
        self.alive = alive
        cls = type(executor)
        self._one_by_one = set[str]()
        if cls.level == "documents" and not cls.overrides("process_batch"):
            self._one_by_one = {"process"} if cls.overrides("search") else {"process", "search"}
        # So that one shard answers as several would. Indexers keep their own order.
        self._sorts = cls.overrides("index") and not isinstance(executor, Indexer)
        self._printed: set[tuple[type, str, int | None]] = set()
        self._started = 0.0
        self._produced = 0

    def run(self, call: str, batches: Sequence[Batch]) -> list[Part]:
        """Raises whatever a call on several documents raises."""
        self._started, self._produced = monotonic(), 0
        groups = [batch.documents() for batch in batches]
        docs = groups[0] if len(groups) == 1 else list(chain.from_iterable(groups))
        writes = call in ("index", "delete")
        if writes:
            done = self._write(call, docs)
        elif call in self._one_by_one:
            done = self._process_each(docs)
        else:
            method = getattr(self.executor, "process_batch" if call == "process" else call)
            done = self._process_batches(method, docs)
        parts = []
        for group in groups:
            if done > 0:
                parts.append(self._part(call, group[:done], returns=not writes))
            done -= len(group)
        return parts

    def _write(self, call: str, docs: list[Document]) -> int:
        if call == "delete":
            self.executor.delete([doc.id for doc in docs])
        else:
            self._call(self.executor.index, docs)
        self.alive()
        self.executor.commit()
        return len(docs)

    def _process_each(self, docs: list[Document]) -> int:
        process, last = self.executor.process, self._started
        for done, doc in enumerate(docs, 1):
            try:
                process(doc)
            except STOPS_THE_RUN:
                raise
            except Exception as error:
                self.explain(error)
                doc.fail(error)
            now = monotonic()
            if now - last > _TRIVIAL_SECONDS:
                if self._is_spent([doc], now):
                    return done
                now = monotonic()
            last = now
        return len(docs)

    def _process_batches(self, method: Call, docs: list[Document]) -> int:
        by_chunks = self.executor.level == "chunks"
        start = size = 0
        for done, doc in enumerate(docs, 1):
            size += len(leaves(doc)) if by_chunks else 1
            if size >= self.batch_size or done == len(docs):
                self._call(method, docs[start:done])
                if done < len(docs) and self._is_spent(docs[start:done], monotonic()):
                    return done
                start, size = done, 0
        return len(docs)

    def _call(self, method: Call, docs: list[Document]) -> None:
        if self.executor.level == "documents":
            method(docs)
            return
        chunks = [chunk for doc in docs for chunk in leaves(doc)]
        for start in range(0, len(chunks), self.batch_size):
            self.alive()
            method(chunks[start : start + self.batch_size])
        for doc in docs:
            if ended := [chunk.outcome for chunk in doc.chunks if chunk.outcome]:
                doc.outcome = next((each for each in ended if each.kind != "dropped"), None)
                doc.chunks = [chunk for chunk in doc.chunks if not chunk.outcome]
                if not doc.chunks and not doc.outcome:
                    doc.drop("every chunk was dropped")

    def _is_spent(self, docs: list[Document], now: float) -> bool:
        self.alive()
        self._produced += sum(map(weigh, docs))
        return self._produced > TASK_BYTES or now - self._started > _SLICE_SECONDS

    def _part(self, call: str, docs: list[Document], returns: bool) -> Part:
        outcomes = {row: doc.outcome for row, doc in enumerate(docs) if doc.outcome}
        passed = [doc for doc in docs if not doc.outcome] if outcomes else docs
        if not returns or not passed:
            return Part(len(docs), None, outcomes)
        for doc in passed:
            if "chunks" in doc.__dict__:
                _name_chunks(doc)
            if self._sorts and call == "search":
                keep_best(doc)
        return Part(len(docs), Batch.of(passed), outcomes)

    def explain(self, error: Exception) -> None:
        """Print the traceback of a bug in an executor, once for each line that raises."""
        if isinstance(error, FlowrtError | PermanentError | TransientError):
            return
        frame = traceback.extract_tb(error.__traceback__)[-1]
        if (place := (type(error), frame.filename, frame.lineno)) not in self._printed:
            self._printed.add(place)
            trace = error.__traceback__
            while trace and trace.tb_frame.f_globals["__name__"].startswith("flowrt."):
                trace = trace.tb_next
            if trace:
                traceback.print_exception(type(error), error, trace)


def _name_chunks(doc: Document) -> None:
    for number, chunk in enumerate(doc.chunks or ()):
        if isinstance(chunk, Document) and chunk._columns is None:
            chunk.id = chunk.id or f"{doc.id}#{number}"
            chunk.parent_id = chunk.parent_id or doc.id
