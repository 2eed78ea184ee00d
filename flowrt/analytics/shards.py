"""The shards behind a table: a flow's workers, or the files of another workspace or a snapshot."""

import contextlib
import tempfile
import threading
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from pathlib import Path
from queue import SimpleQueue
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from flowrt import codec
from flowrt.analytics.fields import BUILT_IN, Field, combined, fields_of
from flowrt.analytics.kept import Kept
from flowrt.analytics.shard_reader import ShardReader
from flowrt.analytics.wire import Ask
from flowrt.batch import Batch
from flowrt.document import Document
from flowrt.errors import RunError, UsageError
from flowrt.routing.plan import Plan, Pool, Stage
from flowrt.routing.request import Request
from flowrt.runtime.gateway import Gateway
from flowrt.spec.model import GATEWAY
from flowrt.store.arrays import MappedArrays, save_arrays
from flowrt.store.building import build_arrays
from flowrt.store.compaction import MAX_SEGMENT_SIZE
from flowrt.store.elsewhere import at_its_host, is_elsewhere
from flowrt.store.manifest import Manifest
from flowrt.store.segment import Segment
from flowrt.store.shard import Record, Shard
from flowrt.store.spool import Scratch
from flowrt.store.terms import Analyzer
from flowrt.store.timeline import ReadPoints, Timeline
from flowrt.store.view import Slice, Views
from flowrt.store.workspace import shard_folders

# A scan has one page under way from each of this many shards.
CREDITS = 8
_CACHED_COLUMNS = 1 << 16

Pending = Callable[[], Sequence[Any]]
Columns = tuple[list[Field], pa.Schema]


def first_store(manifest: Manifest, *kinds: str) -> str | None:
    found = (name for kind in kinds for name, s in manifest.stores.items() if s.holds == kind)
    return next(found, None)


def leading_store(manifest: Manifest) -> str:
    """The store whose tags the filters of a search see, so that SQL sees the same."""
    if name := first_store(manifest, "chunks", "documents"):
        return name
    raise UsageError(f"the flow {manifest.flow} has no indexer, so there is nothing to query")


class Shards(contextlib.ExitStack, ABC):
    def __init__(self, count: int, points: ReadPoints | None) -> None:
        super().__init__()
        self._count, self._points = count, points
        self._columns: Kept[Columns] = Kept(_CACHED_COLUMNS, lambda found: len(found[0]) + 100)
        self._lock, self._pin_lock, self._is_closed = threading.Lock(), threading.Lock(), False
        self.callback(self._close_points)

    def _close_points(self) -> None:
        with self._pin_lock:
            self._is_closed = True
            if self._points:
                self._points.close()

    @contextlib.contextmanager
    def pinned(self) -> Iterator[int]:
        """A query in another thread may outlast the shards, and must not touch their lease."""
        with self._pin_lock:
            if self._is_closed:
                raise RunError("the flow has closed")
            commit = self._points.pin() if self._points else 0
        try:
            yield commit
        finally:
            with self._pin_lock:
                if self._points and not self._is_closed:
                    self._points.release(commit)

    @abstractmethod
    def _send(self, shard: int, ask: Ask) -> Pending:
        """Calling the result waits for the answer."""

    def pages(self, ask: Ask) -> Iterator[Any]:
        """A shard is asked for its next page only as its last one is taken. One may be empty."""
        idle = deque(range(self._count))
        pending: deque[tuple[int, Pending]] = deque()
        while idle or pending:
            while idle and len(pending) < CREDITS:
                pending.append((idle[0], self._send(idle.popleft(), ask)))
            shard, answer = pending.popleft()
            page, after = answer()
            if after is not None:
                pending.append((shard, self._send(shard, ask._replace(after=after))))
            yield page

    def columns(self, kind: str, ask: Ask) -> Columns:
        """Those of a table of BUILT_IN, for the documents that pass the filters."""
        key = codec.dumps([kind, ask.commit, ask.filters])
        if found := self._columns.get(key):
            return found
        census = combined(self.pages(Ask(ask.commit, ask.filters, census=True)))
        fields = fields_of(BUILT_IN[kind], census)
        return self._columns.put(key, (fields, pa.schema([field.arrow for field in fields])))


class WorkerShards(Shards):
    def __init__(self, gateway: Gateway, pool: Pool, workspace: Path) -> None:
        super().__init__(pool.shards, ReadPoints(workspace))
        self._gateway, name = gateway, pool.name
        stages = (Stage(name, (0,), name, "tabulate", n, counted=False) for n in range(pool.shards))
        self._plans = [Plan((Stage(GATEWAY), stage), returns=True) for stage in stages]

    def _send(self, shard: int, ask: Ask) -> Pending:
        done: SimpleQueue[Request] = SimpleQueue()
        batch = Batch.of([Document(blob=codec.dumps(ask))])
        self._gateway.submit(Request(self._plans[shard], batch, done.put))

        def answer() -> Any:
            # The gateway finishes every request: by reply, by deadline or with its own error.
            request = done.get()
            if request.error:
                raise request.error
            for outcome in request.outcomes.values():
                raise RunError(f"shard {shard} of {outcome.pod} cannot be read: {outcome.reason}")
            return codec.loads(request.gathered(1).column("blob")[0])

        return answer


class FileShards(Shards):
    """Reads in this process."""

    _readers: Sequence["ShardReader | _FarReader"]

    def _send(self, shard: int, ask: Ask) -> Pending:
        def answer() -> Any:
            with self._lock:
                return self._readers[shard].answer(ask)

        return answer


class WorkspaceShards(FileShards):
    def __init__(self, workspace: Path) -> None:
        manifest = Manifest.read(workspace)
        super().__init__(manifest.stores[leading_store(manifest)].shards, ReadPoints(workspace))
        self._readers = _readers_of(workspace, self)


def _readers_of(workspace: Path, stack: contextlib.ExitStack) -> list["ShardReader | _FarReader"]:
    manifest = Manifest.read(workspace)
    name = leading_store(manifest)
    timeline = stack.enter_context(contextlib.closing(Timeline(workspace)))

    @cache
    def opened(store: str | None) -> list[Shard]:
        folders = shard_folders(workspace, store, manifest.stores[store]) if store else []
        return [stack.enter_context(contextlib.closing(Shard(each))) for each in folders]

    documents = opened(first_store(manifest, "documents"))
    language = manifest.stores[name].identity.get("language")
    analyzer = Analyzer(language) if language else None
    return [
        _FarReader(each.folder, number)
        if is_elsewhere(each.folder)
        else ShardReader(each, Views(each, timeline).at, documents, analyzer)
        for number, each in enumerate(opened(name))
    ]


class _FarReader(NamedTuple):
    """A pinned shard answers on its own host, where its indexes are."""

    folder: Path
    number: int

    def answer(self, ask: Ask) -> Any:
        return _answer(self.folder, self.number, codec.dumps(ask))


_node_lock = threading.Lock()


@cache
def _readers_on_node(workspace: Path) -> list[ShardReader | _FarReader]:
    # A keeper ends with the process that it serves.
    return _readers_of(workspace, contextlib.ExitStack())


@at_its_host
def _answer(folder: Path, number: int, ask: bytes) -> Any:
    with _node_lock:
        return _readers_on_node(folder.parent)[number].answer(Ask.unpacked(ask))


class SnapshotShards(FileShards):
    """A snapshot's records, less their vectors and media, in a temporary shard."""

    def __init__(self, address: str, alive: Callable[[], None]) -> None:
        from flowrt.snapshots.archive import Snapshot

        super().__init__(1, None)
        snapshot = Snapshot(address)
        name = leading_store(snapshot.manifest)
        keeper = first_store(snapshot.manifest, "documents")
        with contextlib.ExitStack() as opened:
            folder = Path(opened.enter_context(tempfile.TemporaryDirectory(prefix="flowrt-sql-")))
            shards = {}
            for number, store in enumerate({name, keeper or name}):
                Shard.create(folder / str(number))
                shard = Shard(folder / str(number), write=True)
                shards[store] = opened.enter_context(contextlib.closing(shard))
            for part in snapshot.slices(list(shards)):
                alive()
                for store, shard in shards.items():
                    shard.add(list(map(_without_media, part.records[store])))
            view = list(_whole(shards[name], alive))
            documents = [shards[keeper]] if keeper else []
            self._readers = [ShardReader(shards[name], lambda commit: view, documents)]
            self.push(opened.pop_all())


def _without_media(record: Record) -> Record:
    chunks = [chunk._replace(vector=None, digest=None) for chunk in record.chunks]
    return record._replace(chunks=chunks, media=None)


def _whole(shard: Shard, alive: Callable[[], None]) -> Iterator[Slice]:
    end = shard.last_position()
    for first in range(1, end + 1, MAX_SEGMENT_SIZE):
        alive()
        last, path = min(first + MAX_SEGMENT_SIZE - 1, end), shard.folder / f"{first}.segment"
        with Scratch(shard.folder) as scratch:
            save_arrays(path, build_arrays(shard, first, last, scratch))
        segment = Segment(first, last, MappedArrays(path))
        yield Slice(segment, np.ones(len(segment.versions), np.bool_))
