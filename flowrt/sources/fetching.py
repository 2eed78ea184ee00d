"""The gateway's side of the reader workers: ask ahead under credit, and answer in order."""

import os
import sys
import uuid
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from queue import Empty, SimpleQueue
from typing import Any

from flowrt import codec
from flowrt.batch import Batch
from flowrt.document import Document, Outcome
from flowrt.loading import Recipe
from flowrt.routing.plan import Plan, Pool, Stage
from flowrt.routing.request import Request
from flowrt.runtime.cores import usable_cores
from flowrt.runtime.gateway import Deployment, Gateway
from flowrt.runtime.worker import Setup
from flowrt.sources import formats
from flowrt.sources.inputs import Input
from flowrt.sources.selection import File
from flowrt.spec.model import GATEWAY, FlowSpec

DOCUMENTS, RECORDS = "flowrt.read", "flowrt.records"
MAX_READERS = 8

# A source that keeps its consumer waiting this long yields None, which means "send what you have".
_PAUSE_SECONDS = 1.0
_FILES_PER_REQUEST, _REQUEST_BYTES = 128, 1 << 20
_FILES_AHEAD, _BYTES_AHEAD = 512, 32 << 20
_GZIP_GROWTH = 100

# Runs of records, each with the fields of a `layout.Record`; and None before a wait.
Parts = Iterator[Sequence[Sequence[Any]] | None]


def deployments(spec: FlowSpec, workspace: os.PathLike[str]) -> dict[str, Deployment]:
    cores = min(usable_cores(), MAX_READERS)

    def deploy(name: str, replicas: int, timeout: float | None, recipe: Recipe) -> Deployment:
        timeout = spec.options.read_timeout if timeout is None else timeout
        pool = Pool(name, replicas=replicas, timeout=timeout if timeout > 0 else None)
        context = {"pod": name, "workspace": os.fspath(workspace)}
        setup = Setup(vars(recipe), context, pool.batch_size, dict(spec.env), list(sys.path))
        return Deployment(pool, setup, None if recipe.arguments else formats.MAX_READER_MEMORY)

    module = "flowrt.sources.readers"
    made = [
        deploy(DOCUMENTS, cores, None, Recipe(module, "DocumentReader")),
        deploy(RECORDS, 1, None, Recipe("flowrt.sources.record_reader", "RecordReader")),
    ]
    for number, reader in enumerate(spec.readers):
        recipe = Recipe(module, "DocumentReader", {"custom": vars(reader.executor.recipe)})
        replicas = cores if reader.options.replicas == "auto" else reader.options.replicas
        made.append(deploy(reader_pool(number), replicas, reader.options.timeout, recipe))
    return {each.pool.name: each for each in made}


def reader_pool(reader: int | None) -> str:
    return DOCUMENTS if reader is None else f"{DOCUMENTS}.{reader}"


def reading_plan(pool: str) -> Plan:
    return Plan((Stage(GATEWAY), Stage("read", (0,), pool)), returns=True)


class _Call:
    """One request to a pool of readers."""

    def __init__(self, gateway: Gateway, pool: str, docs: list[Document]) -> None:
        self._done: SimpleQueue[Request] = SimpleQueue()
        self.request = Request(reading_plan(pool), Batch.of(docs), self._done.put)
        self._gateway = gateway
        is_built_in = pool in (DOCUMENTS, RECORDS)
        self._setting = "the flow's `read_timeout`" if is_built_in else "the reader's `timeout`"
        gateway.submit(self.request)

    def wait(self) -> Iterator[None]:
        try:
            self._done.get(timeout=_PAUSE_SECONDS)
        except Empty:
            yield None
            # The gateway finishes every request: by reply, by deadline or with its own error.
            self._done.get()
        if self.request.error:
            raise self.request.error

    def answers(self) -> Iterator[Document | Outcome]:
        results = iter(self.request.results())
        for row in range(self.request.batch.size):
            if outcome := self.request.outcomes.get(row):
                reason = outcome.reason.replace("the pod's `timeout`", self._setting)
                yield outcome._replace(pod="read", reason=reason)
            else:
                yield next(results)

    def cancel(self) -> None:
        self._gateway.cancel(self.request)


def parse_documents(
    gateway: Gateway, files: Iterable[tuple[Input, File]]
) -> Iterator[tuple[Input, File, Document | Outcome] | None]:
    pending: deque[tuple[_Call, list[tuple[Input, File]], int]] = deque()

    def take() -> Iterator[tuple[Input, File, Document | Outcome] | None]:
        call, group, _ = pending[0]
        yield from call.wait()
        pending.popleft()
        yield from ((*pair, answer) for pair, answer in zip(group, call.answers()))

    try:
        for group, size in _groups(files):
            while pending and (
                sum(len(each[1]) for each in pending) >= _FILES_AHEAD
                or (len(pending) > 1 and sum(each[2] for each in pending) + size > _BYTES_AHEAD)
            ):
                yield from take()
            docs = [_reference(*pair) for pair in group]
            pending.append((_Call(gateway, reader_pool(group[0][1].reader), docs), group, size))
        while pending:
            yield from take()
    finally:
        for call, _, _ in pending:
            call.cancel()


def _groups(files: Iterable[tuple[Input, File]]) -> Iterator[tuple[list[tuple[Input, File]], int]]:
    group: list[tuple[Input, File]] = []
    size = 0
    for source, file in files:
        # A flow's own reader may be slow or paid, so each of its results goes on at once.
        is_full = len(group) >= _FILES_PER_REQUEST or size >= _REQUEST_BYTES
        if group and (is_full or file.reader is not None or group[0][1].reader is not None):
            yield group, size
            group, size = [], 0
        group.append((source, file))
        growth = formats.FORMATS[file.type].growth if file.type in formats.FORMATS else 1
        size += file.size * (_GZIP_GROWTH if file.path[-3:].lower() == b".gz" else growth)
    if group:
        yield group, size


def _reference(source: Input, file: File) -> Document:
    known = formats.DOCUMENT_TYPES.get(file.type) or formats.MEDIA_TYPES.get(file.type)
    job = [source.place.location(file.path), file.type, file.size, source.spec.encoding]
    return Document(
        id=file.id,
        collection=source.spec.collection,
        uri=source.place.uri(file.path),
        mime_type=known or "text/plain",
        tags=file.tags(),
        parameters={"file": job},
    )


class RecordStream:
    """The records of one file or pipe, parsed by a reader.

    Afterwards, `problem` says why it was not read to its end.
    """

    def __init__(
        self, gateway: Gateway, source: Input, needs_text: bool, keeps_columns: bool = False
    ) -> None:
        self._gateway, self._source = gateway, source
        spec = source.spec.model_dump(exclude={"source", "tags_from"})
        self._job = {"spec": spec, "needs_text": needs_text, "keeps_columns": keeps_columns}
        self.problem: Outcome | None = None
        self.is_misfit = False
        # How many records have been parsed, and from how many bytes of the file.
        self.parsed = self.offset = 0

    def _ask(self, **job: Any) -> _Call:
        return _Call(self._gateway, RECORDS, [Document(parameters=self._job | job)])

    def _part(self, call: _Call) -> tuple[list[list[Any]], int | None]:
        """The records, and the file's offset unless this part is its last."""
        answer = next(call.answers())
        if isinstance(answer, Outcome):
            self.problem = answer
            return [], None
        if misfit := answer.parameters.get("misfit"):
            self.problem, self.is_misfit = Outcome("failed", misfit, "read"), True
        elif broken := answer.parameters.get("broken"):
            self.problem = Outcome("permanent" if broken[1] else "failed", broken[0], "read")
        assert isinstance(answer.blob, bytes)
        return codec.loads(answer.blob), answer.parameters.get("offset")

    def of_file(self, file: File) -> Parts:
        job = {"location": self._source.place.location(file.path), "size": file.size}
        job |= {"type": file.type, "reading": uuid.uuid4().hex}
        call: _Call | None = self._ask(**job, done=0)
        try:
            while call:
                yield from call.wait()
                records, offset = self._part(call)
                self.parsed, self.offset = self.parsed + len(records), offset or file.size
                call = None if offset is None else self._ask(**job, done=self.parsed)
                yield records
        finally:
            if call:
                call.cancel()

    def of_lines(self, runs: Iterable[list[bytes | None] | None]) -> Parts:
        first = 1
        for lines in runs:
            if lines is None:
                yield None
                continue
            call = self._ask(lines=lines, first=first)
            yield from call.wait()
            yield self._part(call)[0]
            first += len(lines)
            if self.problem:
                return
