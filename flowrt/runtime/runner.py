"""One task in a worker: unpack it, call the executor, and pack what came of it."""

import traceback
from collections.abc import Callable, Sequence
from functools import partial
from time import monotonic

from flowrt.batch import Batch, Unpacked
from flowrt.document import REDO, Document, weigh
from flowrt.errors import FatalError, FlowrtError, PermanentError, TransientError, WorkspaceError
from flowrt.executor import Called, Context, Encoder, Executor, leaves
from flowrt.merge import keep_best
from flowrt.query import Query
from flowrt.routing.events import Part
from flowrt.routing.lane import TASK_BYTES
from flowrt.runtime.batching import Job, Limits, cut
from flowrt.store.indexer import Indexer

STOPS_THE_RUN = (FatalError, WorkspaceError)

# A task that passes either this or TASK_BYTES ends early, and the gateway deals out the rest.
_SLICE_SECONDS = 1.0
# A call this quick cannot have made much data, so it is not worth weighing.
_TRIVIAL_SECONDS = 20e-6
# Texts are sorted by length across this many calls.
_SORTED_CALLS = 8
_WRITES = ("index", "delete")

# The documents of one batch, and the record of what they read and change.
Group = tuple[list[Document], Unpacked]


class _Slice:
    """What one task has used of its time and its bytes."""

    __slots__ = ("produced", "started")

    def __init__(self) -> None:
        self.started, self.produced = monotonic(), 0

    def is_spent(self, docs: list[Document], now: float) -> bool:
        self.produced += sum(map(weigh, docs))
        return self.produced > TASK_BYTES or now - self.started > _SLICE_SECONDS


class Runner:
    """Calls a plain executor. Its coroutines never wait, so they need no event loop.

    They are coroutines so that AsyncRunner has only `invoke` and `_run_jobs` to replace.
    """

    def __init__(
        self,
        executor: Executor,
        batch_size: int,
        alive: Callable[[], None],
        context: Context | None = None,
    ) -> None:
        self.executor, self.alive = executor, alive
        self.context = context = context or Context()
        cls = type(executor)
        self._limits = Limits(batch_size, context.batch_tokens, context.batch_bytes)
        # How many items are cut into calls together.
        self._span = batch_size * max(context.concurrency, _SORTED_CALLS * cls.group_by_length)
        self._one_by_one = set[str]()
        if not cls.overrides("process_batch"):
            self._one_by_one = {"process"} if cls.overrides("search") else {"process", "search"}
        self._cache = None
        if context.cache:
            from flowrt.runtime.pod_cache import PodCache

            self._cache = PodCache(context)
        self._direct = self._one_by_one if cls.level == "documents" and not self._cache else set()
        # So that one shard answers as several would. Indexers keep their own order.
        self._sorts = cls.overrides("index") and not isinstance(executor, Indexer)
        self._skips_keywords = cls.search is Encoder.search and not context.later.needs_every_vector
        self._printed: set[tuple[type, str, int | None]] = set()

    def run(self, call: str, batches: Sequence[Batch]) -> list[Part]:
        """Raises whatever a call on several documents raises."""
        groups, docs = unpack(batches)
        if call in self._direct:
            return self.pack(call, groups, self._process_each(docs))
        try:
            self.work(call, docs).send(None)
        except StopIteration as end:
            return self.pack(call, groups, end.value)
        raise AssertionError("a plain executor's task waited")

    def pack(self, call: str, groups: list[Group], done: int) -> list[Part]:
        parts = []
        for docs, source in groups:
            if done > 0:
                parts.append(self._part(call, docs[:done], source))
            done -= len(docs)
        return parts

    def close(self) -> None:
        if self._cache:
            self._cache.close()

    async def invoke(self, method: Callable[..., Called], *arguments: object) -> None:
        """One executor call, under the pod's `timeout`."""
        self.alive()
        refuse_new_documents(method, method(*arguments), arguments)

    async def _run_jobs(self, job: Job, batches: list[list[Document]]) -> None:
        for batch in batches:
            await job(batch)

    def _process_each(self, docs: list[Document]) -> int:
        process, used = self.executor.process, _Slice()
        last = used.started
        for done, doc in enumerate(docs, 1):
            try:
                if (returned := process(doc)) is not None:
                    refuse_new_documents(process, returned, [doc])
            except Exception as error:
                self._fail(doc, error)
            now = monotonic()
            if now - last > _TRIVIAL_SECONDS:
                self.alive()
                if used.is_spent([doc], now):
                    return done
                now = monotonic()
            last = now
        return len(docs)

    async def work(self, call: str, docs: list[Document]) -> int:
        """Handle the first documents, and return how many."""
        if call in _WRITES:
            # One job, so that no other write comes between this one and its commit.
            await self._run_jobs(partial(self._write, call), [docs])
            return len(docs)
        by_chunks, used = self.executor.level == "chunks", _Slice()
        start = size = 0
        for done, doc in enumerate(docs, 1):
            size += len(leaves(doc)) if by_chunks else 1
            if size >= self._span or done == len(docs):
                await self._process(call, docs[start:done])
                if done < len(docs) and used.is_spent(docs[start:done], monotonic()):
                    return done
                start, size = done, 0
        return len(docs)

    async def _write(self, call: str, docs: list[Document]) -> None:
        if call == "delete":
            await self.invoke(self.executor.delete_documents, docs)
        else:
            for batch in self._cut(self._items(docs)):
                await self.invoke(self.executor.index, batch)
            self._settle_chunks(docs)
        await self.invoke(self.executor.commit)

    async def _process(self, call: str, docs: list[Document]) -> None:
        if call == "search" and self._skips_keywords:
            # Here, since an encoder gets chunks, which do not have their query's options.
            docs = [doc for doc in docs if Query.of(doc).retrieval != "keyword"]
        items = self._items(docs)
        if isinstance(self.executor, Encoder) and not _has_own_calls(type(self.executor)):
            items = self.executor.lacking_vectors(items)
        job: Job = self._process_one
        if call not in self._one_by_one:
            as_documents = call == "search" and not self.executor.overrides("search")
            name = "process_batch" if call == "process" or as_documents else call
            job = partial(self.invoke, getattr(self.executor, name))
        if self._cache and call == "process":
            redone = self._items([doc for doc in docs if REDO in doc.parameters])
            items, job = self._cache.wrap(items, job, set(redone))
        alone = call in self._one_by_one
        await self._run_jobs(job, [[item] for item in items] if alone else self._cut(items))
        self._settle_chunks(docs)

    async def _process_one(self, batch: list[Document]) -> None:
        try:
            await self.invoke(self.executor.process, batch[0])
        except Exception as error:
            self._fail(batch[0], error)

    def _fail(self, doc: Document, error: Exception) -> None:
        if isinstance(error, STOPS_THE_RUN):
            raise error
        self.explain(error)
        doc.fail(error)

    def _items(self, docs: list[Document]) -> list[Document]:
        if self.executor.level == "documents":
            return docs
        return [chunk for doc in docs for chunk in leaves(doc)]

    def _cut(self, items: list[Document]) -> list[list[Document]]:
        executor = self.executor
        return cut(items, self._limits, executor.count_tokens, executor.group_by_length)

    def _settle_chunks(self, docs: list[Document]) -> None:
        """A failed chunk fails its document, and a dropped one leaves it."""
        if self.executor.level == "documents":
            return
        for doc in docs:
            if ended := [chunk.outcome for chunk in doc.chunks if chunk.outcome]:
                doc.outcome = next((each for each in ended if each.kind != "dropped"), None)
                doc.chunks = [chunk for chunk in doc.chunks if not chunk.outcome]
                if not doc.chunks and not doc.outcome:
                    doc.drop("every chunk was dropped")

    def _part(self, call: str, docs: list[Document], source: Unpacked) -> Part:
        touched, passed, outcomes = source.touched(), docs, {}
        if "outcome" in touched:
            outcomes = {row: doc.outcome for row, doc in enumerate(docs) if doc.outcome}
            passed = [doc for doc in docs if not doc.outcome]
        if call in _WRITES or not passed:
            return Part(len(docs), None, outcomes)
        if "chunks" in touched:
            for doc in passed:
                _name_chunks(doc)
        if self._sorts and call == "search":
            for doc in passed:
                keep_best(doc)
            touched = source.touched()
        is_whole = len(passed) == source.batch.size
        return Part(len(docs), source.repacked(touched) if is_whole else Batch.of(passed), outcomes)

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


def unpack(batches: Sequence[Batch]) -> tuple[list[Group], list[Document]]:
    """The documents of each batch, and of all together."""
    groups, docs = [], []
    for batch in batches:
        groups.append(group := batch.unpack())
        docs += group[0]
    return groups, docs


def refuse_new_documents(method: object, returned: object, arguments: Sequence[object]) -> None:
    """A hook's result is not used, so a document that is only returned would be lost."""
    name = getattr(method, "__name__", "")
    if returned is None or name not in ("process", "process_batch", "search"):
        return
    strangers = {id(doc) for doc in _documents_in(returned)}
    known = _documents_in(arguments[0])
    while strangers and known:
        strangers.difference_update(map(id, known))
        known = [inner for doc in known for inner in _documents_in(doc.chunks, doc.matches)]
    if strangers:
        raise TypeError(
            f"`{name}` must change its documents in place; a Document that it returns is lost. "
            "Set their fields, or add to their `chunks` or `matches`"
        )


def _documents_in(*values: object) -> list[Document]:
    lists = [value if isinstance(value, list | tuple) else [value] for value in values]
    return [each for values in lists for each in values if isinstance(each, Document)]


def _has_own_calls(cls: type[Encoder]) -> bool:
    return cls.process_batch is not Encoder.process_batch or cls.search is not Encoder.search


def _name_chunks(doc: Document) -> None:
    for number, chunk in enumerate(doc.__dict__.get("chunks") or ()):
        if isinstance(chunk, Document) and chunk._columns is None:
            # A chunk that was copied from its document has that document's id.
            if chunk.id in ("", doc.id):
                chunk.id = f"{doc.id}#{number}"
            chunk.parent_id = chunk.parent_id or doc.id
