"""Test an executor or a flow inside the test's own process. See docs/testing.md."""

import asyncio
import contextlib
import multiprocessing
import os
import random
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from types import FrameType
from typing import Any, TypeVar

from flowrt.batch import Batch
from flowrt.document import Document
from flowrt.errors import DocumentError
from flowrt.executor import Called, Context, Executor
from flowrt.flow import Flow, StrPath
from flowrt.loading import check_class
from flowrt.runtime.async_runner import AsyncRunner, finished
from flowrt.runtime.runner import Runner
from flowrt.runtime.thread_launcher import ThreadLauncher
from flowrt.spec.loader import load_spec
from flowrt.spec.model import PodSpec

__all__ = ["Bench", "check_crash_and_replay", "load_flow", "opened", "run"]

E = TypeVar("E", bound=Executor)
T = TypeVar("T")
# Texts by id, where None is a delete. One call never mixes the two.
_Writes = Mapping[str, str | None]

_CRASHED = 86
_CALL_SECONDS = 60


class Bench:
    """An open executor, called as a worker calls it: documents are packed both ways."""

    def __init__(self, executor: Executor, context: Context, batch_size: int | None = None) -> None:
        check_class(type(executor))
        self.executor, self.context = executor, context
        self._loop, size = asyncio.Runner(), batch_size or executor.default_batch_size
        if executor.is_async():
            self._runner: Runner = AsyncRunner(executor, size, context)
        else:
            self._runner = Runner(executor, size, context.alive, context)
        if executor.overrides("index"):
            context.folder.mkdir(parents=True, exist_ok=True)
        self._finish(executor.open(self._runner.context))

    def close(self) -> None:
        with contextlib.closing(self._runner), contextlib.closing(self._loop):
            self._finish(self.executor.close())

    def _finish(self, called: Called) -> None:
        if self.executor.is_async():
            self._loop.run(finished(called))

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
        self._call("delete", [Document(id=id) for id in _listed(ids)])

    def _call(self, call: str, given: Iterable[Document | str]) -> list[Document]:
        docs = [
            Document(id=number, text=doc) if isinstance(doc, str) else doc
            for number, doc in enumerate(_listed(given))
        ]
        results: list[Document] = []
        while docs:
            if isinstance(self._runner, AsyncRunner):
                [part] = self._loop.run(self._runner.run_async(call, [Batch.of(docs)]))
            else:
                [part] = self._runner.run(call, [Batch.of(docs)])
            for row, (kind, reason, *_) in part.outcomes.items():
                if kind != "dropped":
                    raise DocumentError(docs[row].id, self.context.pod, reason, kind == "permanent")
            results += part.batch.documents() if part.batch else []
            docs = docs[part.done :]
        return results


def _listed(items: Iterable[T]) -> Iterable[T]:
    if isinstance(items, str | Document):
        raise TypeError(f"pass a list, not one {type(items).__name__}")
    return items


@contextlib.contextmanager
def opened(executor: Executor, batch_size: int | None = None, **context: Any) -> Iterator[Bench]:
    """Open an executor for several calls. `context` sets fields of its Context."""
    with tempfile.TemporaryDirectory() as folder:
        place = replace(_context_of(executor, folder), **context)
        with contextlib.closing(Bench(executor, place, batch_size)) as bench:
            yield bench


def _context_of(executor: Executor, folder: str) -> Context:
    if isinstance(executor, type):
        raise TypeError(f"pass an instance, such as {executor.__name__}(), not the class")
    return Context(
        type(executor).__name__,
        workspace=Path(folder),
        batch_tokens=executor.default_batch_tokens,
        batch_bytes=executor.default_batch_bytes,
    )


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
    spec = replace(spec, pods=tuple(map(_debuggable, spec.pods)), ray=None)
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


def check_crash_and_replay(
    make: Callable[[], E],
    read: Callable[[E], Iterable[tuple[str, str]]],
    *,
    document: Callable[..., Document] = Document,
    rounds: int = 30,
    seed: int = 0,
) -> None:
    """Crash a stateful executor amid its writes, and send them again, as a flow does.

    `make` builds it on a store that starts empty. `read` lists the (id, text) pairs that an open
    one holds, and `document(id=, text=)` builds what it takes. Raises AssertionError.
    """
    rng, ids = random.Random(seed), [f"doc{number}" for number in range(8)]
    committed: dict[str, str | None] = dict.fromkeys(ids)

    def live(writes: _Writes, crash_at: int | None) -> None:
        bench = Bench(make(), context)
        if crash_at is not None:
            _crash_at_line(crash_at, sys.modules[type(bench.executor).__module__].__file__)
        if None in writes.values():
            bench.delete(writes)
        else:
            bench.index(document(id=id, text=text) for id, text in writes.items())
        # Nothing is closed or flushed, so only what `commit` made durable is left.
        os._exit(_CRASHED)

    def compare(moment: str, in_doubt: _Writes) -> None:
        with opened(executor := make(), workspace=context.workspace):
            pairs = [(id, text) for id, text in read(executor)]
        for id in ids:
            found = [text for each, text in pairs if each == id]
            right = {committed[id], in_doubt.get(id, committed[id])}
            if len(found) > 1 or (found[0] if found else None) not in right:
                wanted = " or ".join(sorted(repr(text) if text else "nothing" for text in right))
                raise AssertionError(f"{moment}, {id!r} holds {found}, but should hold {wanted}")

    with tempfile.TemporaryDirectory() as folder:
        context = _context_of(make(), folder)
        for number in range(rounds):
            call = "delete" if rng.random() < 0.3 else "index"
            chosen = rng.sample(ids, rng.randint(1, 4))
            writes = {id: f"{id} in round {number}" if call == "index" else None for id in chosen}
            # Short methods and long ones both get crashes inside them.
            _in_child(live, writes, rng.randrange(2 ** rng.randint(1, 8)))
            compare(f"after a crash in `{call}` of {chosen}", writes)
            _in_child(live, writes, None)
            committed |= writes
            compare(f"after `{call}` of {chosen} was repeated and committed", {})


def _in_child(function: Callable[..., None], *arguments: object) -> None:
    child = multiprocessing.get_context("fork").Process(target=function, args=arguments)
    child.start()
    child.join(_CALL_SECONDS)
    code = child.exitcode
    child.kill()
    child.join()
    if code != _CRASHED:
        how = "hung" if code is None else "failed (see its output)"
        raise AssertionError(f"the executor {how} on a write that a crash may have left half done")


def _crash_at_line(count: int, file: str | None) -> None:
    """End this process once it has run so many lines of a file."""

    def trace(frame: FrameType, event: str, argument: object) -> Any:
        nonlocal count
        count -= event == "line"
        if count < 0:
            os._exit(_CRASHED)
        return trace if frame.f_code.co_filename == file else None

    sys.settrace(trace)
