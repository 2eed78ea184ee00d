"""Inputs as a stream of writes, in order. Files are parsed in workers, under a deadline."""

import itertools
import os
import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from flowrt.batch import Batch
from flowrt.document import Document, Outcome
from flowrt.errors import PermanentError
from flowrt.executor import Executor
from flowrt.loading import Recipe
from flowrt.routing.plan import Plan, Pool, Stage
from flowrt.routing.window import Window
from flowrt.runtime.gateway import Deployment, Gateway
from flowrt.runtime.streams import OrderedStream, in_requests
from flowrt.runtime.worker import Setup
from flowrt.runtime.writes import Write
from flowrt.sources import formats
from flowrt.sources.inputs import Input, InputOptions, walk
from flowrt.spec.model import GATEWAY, FlowSpec

POD = "flowrt.read"
_PLAN = Plan((Stage(GATEWAY), Stage("read", (0,), POD)), returns=True)


class Reader(Executor):
    def process(self, doc: Document) -> None:
        try:
            doc.text = formats.read_text(Path(os.fsdecode(doc.parameters.pop("path"))))
        except OSError as error:
            doc.fail(f"it cannot be read: {error.strerror}")
        except PermanentError as error:
            doc.fail(error)


def deployments(spec: FlowSpec) -> dict[str, Deployment]:
    pool = Pool(POD)
    context = {"pod": POD, "workspace": "."}
    setup = Setup(vars(Recipe(__name__, "Reader")), context, pool.batch_size, {}, [])
    return {POD: Deployment(pool, setup)}


class Reading:
    """Iterate it once. `expected` estimates the number of writes, for a progress display."""

    def __init__(
        self, gateway: Gateway, inputs: Sequence[Input], options: InputOptions, workspace: Path
    ) -> None:
        self._gateway, self._inputs, self._options = gateway, inputs, options
        self._workspace = workspace
        self.skipped: Counter[str] = Counter()
        self.expected: int | None = None

    def __iter__(self) -> Iterator[Write]:
        writes = itertools.chain.from_iterable(map(self._read, self._inputs))
        return itertools.islice(writes, self._options.limit)

    def _read(self, source: Input) -> Iterator[Write]:
        if source.path is None:
            yield from self._records(source, sys.stdin.buffer)
        elif source.path.is_dir():
            yield from self._files(source, walk(source.path, self._workspace))
        elif source.path.suffix.lower() in formats.RECORD_SUFFIXES:
            with source.path.open("rb") as file:
                yield from self._records(source, file)
        else:
            yield from self._files(source, [source.path])

    def _records(self, source: Input, lines: Iterable[bytes]) -> Iterator[Write]:
        for number, record in formats.json_lines(lines, self._options):
            origin = f"{source.name}:{number}"
            if isinstance(record, Outcome):
                yield Write(Document(id=origin), "index", source.name, origin, record)
            else:
                yield Write(record, "index", source.name, origin)

    def _files(self, source: Input, paths: Iterable[Path]) -> Iterator[Write]:
        stream = OrderedStream(self._gateway, _PLAN, Window(4, 64 << 20), trace=False)
        groups = in_requests(self._references(source, paths), 32, lambda: 1 << 20, lambda doc: 0)
        for request in stream.run(Batch.of(group) for group, _ in groups):
            results = iter(request.results())
            for row, doc in enumerate(request.batch.documents()):
                failure = request.outcomes.get(row)
                failure = failure and failure._replace(pod="read")
                yield Write(
                    doc if failure else next(results), "index", source.name, doc.id, failure
                )

    def _references(self, source: Input, paths: Iterable[Path]) -> Iterator[Document]:
        assert source.path
        for path in paths:
            if mime_type := formats.TEXT_TYPES.get(path.suffix.lower()):
                id = Path(source.name, path.relative_to(source.path)).as_posix()
                parameters = {"path": os.fsencode(path)}
                yield Document(id=id, uri=path.as_uri(), mime_type=mime_type, parameters=parameters)
            else:
                self.skipped[path.suffix.lower()] += 1
