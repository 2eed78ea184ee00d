"""Test an executor or a flow inside the test's own process. See docs/testing.md."""

import contextlib
import sys
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from flowrt.batch import Batch
from flowrt.document import Document
from flowrt.errors import DocumentError
from flowrt.executor import Context, Executor
from flowrt.flow import Flow, StrPath
from flowrt.runtime.runner import Runner
from flowrt.runtime.thread_launcher import ThreadLauncher
from flowrt.spec.loader import load_spec
from flowrt.spec.model import PodSpec

__all__ = ["Bench", "load_flow", "opened", "run"]


class Bench:
    """An open executor, called as a worker calls it: documents are packed both ways."""

    def __init__(self, executor: Executor, context: Context, batch_size: int | None = None) -> None:
        self.executor, self.context = executor, context
        self._runner = Runner(executor, batch_size or executor.default_batch_size, context.alive)
        if executor.overrides("index"):
            context.folder.mkdir(parents=True, exist_ok=True)
        executor.open(context)

    def process(self, docs: Iterable[Document | str]) -> list[Document]:
        """The documents that come out. The first one that fails raises DocumentError."""
        return self._call("process", docs)

    def search(self, queries: Iterable[Document | str]) -> list[Document]:
        return self._call("search", queries)

    def index(self, docs: Iterable[Document | str]) -> None:
        """Calls `index`, then `commit`."""
        self._call("index", docs)

    def delete(self, ids: Iterable[str]) -> None:
        """Calls `delete`, then `commit`."""
        self._call("delete", [Document(id=id) for id in ids])

    def _call(self, call: str, given: Iterable[Document | str]) -> list[Document]:
        docs = [
            Document(id=number, text=doc) if isinstance(doc, str) else doc
            for number, doc in enumerate(given)
        ]
        results: list[Document] = []
        while docs:
            [part] = self._runner.run(call, [Batch.of(docs)])
            for row, (kind, reason, *_) in part.outcomes.items():
                if kind != "dropped":
                    raise DocumentError(docs[row].id, self.context.pod, reason, kind == "permanent")
            results += part.batch.documents() if part.batch else []
            docs = docs[part.done :]
        return results


@contextlib.contextmanager
def opened(executor: Executor, batch_size: int | None = None, **context: Any) -> Iterator[Bench]:
    """Open an executor for several calls. `context` sets fields of its Context."""
    with tempfile.TemporaryDirectory() as folder:
        place = replace(Context(type(executor).__name__, workspace=Path(folder)), **context)
        bench = Bench(executor, place, batch_size)
        with contextlib.closing(executor):
            yield bench


def run(executor: Executor, docs: Iterable[Document | str], **options: Any) -> list[Document]:
    """Open an executor, process some documents, and close it. Takes the options of `opened`."""
    with opened(executor, **options) as bench:
        return bench.process(docs)


@contextlib.contextmanager
def load_flow(
    path: StrPath, workspace: StrPath | None = None, variables: Mapping[str, object] | None = None
) -> Iterator[Flow]:
    """A running flow whose workers are threads, by default on a temporary workspace."""
    spec = load_spec(path, variables)
    spec = replace(spec, pods=tuple(map(_debuggable, spec.pods)))
    with (
        tempfile.TemporaryDirectory() as folder,
        Flow(spec, workspace or folder, launcher=ThreadLauncher) as flow,
    ):
        yield flow


def _debuggable(pod: PodSpec) -> PodSpec:
    """No deadline ends a pause at a breakpoint, and a file that the test imported is shared."""
    pod = replace(pod, options=pod.options.model_copy(update={"timeout": -1, "timeout_ready": -1}))
    if pod.executor:
        file = Path(pod.executor.recipe.module)
        if getattr(sys.modules.get(file.stem), "__file__", None) == str(file):
            recipe = replace(pod.executor.recipe, module=file.stem)
            return replace(pod, executor=replace(pod.executor, recipe=recipe))
    return pod
