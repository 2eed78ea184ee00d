"""The shards behind a table: a flow's workers, or the files of another workspace or a snapshot."""

import contextlib
import tempfile
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from pathlib import Path
from queue import SimpleQueue
from typing import Any

import numpy as np
import pyarrow as pa

from flowrt import codec
from flowrt.analytics.fields import BUILT_IN, Field, combined, fields_of
from flowrt.analytics.kept import Kept
from flowrt.analytics.shard_reader import ShardReader, open_shards
from flowrt.analytics.wire import Ask
from flowrt.batch import Batch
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

# A scan has one page under way from each of this many shards.
CREDITS = 8
_CACHED_COLUMNS = 1 << 16

# A page, and where the next one starts.
Answer = Sequence[Any]
# Asks one shard. Calling the result waits for its answer.
Send = Callable[[Ask], Callable[[], Answer]]
Columns = tuple[list[Field], pa.Schema]


def leading_store(manifest: Manifest) -> str:
    """The store whose tags the filters of a search see, so that SQL sees the same."""
    if name := manifest.first_store("chunks") or manifest.first_store("documents"):
        return name
    raise UsageError(f"the flow {manifest.flow} has no indexer, so there is nothing to query")


class Shards(contextlib.ExitStack):
    """One of the `open_` methods says where they are."""

    def __init__(self) -> None:
        super().__init__()
        self._senders: list[Send] = []
        self._points: ReadPoints | None = None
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

    def pages(self, ask: Ask, in_order: bool = False) -> Iterator[Any]:
        """A shard is asked for its next page only as its last one is taken. One may be empty.

        Shards take turns page by page or, `in_order`, each only once the one before has finished.
        """
        idle = deque(self._senders)
        pending: deque[tuple[Send, Callable[[], Answer]]] = deque()
        while idle or pending:
            while idle and len(pending) < (1 if in_order else CREDITS):
                pending.append((idle[0], idle.popleft()(ask)))
            send, answer = pending.popleft()
            page, after = answer()
            if after is not None:
                pending.append((send, send(ask._replace(after=after))))
            yield page

    def columns(self, kind: str, ask: Ask) -> Columns:
        """Those of a table of BUILT_IN, for the documents that pass the filters."""

        def by_census() -> Columns:
            census = combined(self.pages(Ask(ask.commit, ask.filters, census=True)))
            fields = fields_of(BUILT_IN[kind], census)
            return fields, pa.schema([field.arrow for field in fields])

        return self._columns.get_or_make(codec.dumps([kind, ask.commit, ask.filters]), by_census)

    def open_workers(self, workspace: Path, gateway: Gateway, pool: Pool) -> None:
        self._points = ReadPoints(workspace)
        for shard in range(pool.shards):
            stage = Stage(pool.name, (0,), pool.name, "tabulate", shard, counted=False)
            plan = Plan((Stage(GATEWAY), stage), returns=True)
            self._senders.append(partial(_ask_worker, gateway, plan))

    def open_files(self, workspace: Path) -> None:
        self._points = ReadPoints(workspace)
        self._read_here(_readers_of(workspace, self))

    def open_snapshot(self, address: str, alive: Callable[[], None]) -> None:
        """Its records, less their vectors and media, are copied into a temporary shard."""
        from flowrt.snapshots.archive import Snapshot

        snapshot = Snapshot(address)
        name = leading_store(snapshot.manifest)
        keeper = snapshot.manifest.first_store("documents")
        folder = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="flowrt-sql-")))
        shards = {}
        for number, store in enumerate({name, keeper or name}):
            Shard.create(place := folder / str(number))
            shards[store] = self.enter_context(contextlib.closing(Shard(place, write=True)))
        for part in snapshot.slices(list(shards)):
            alive()
            for store, shard in shards.items():
                shard.add(list(map(_without_media, part.records[store])))
        view, documents = list(_whole(shards[name], alive)), [shards[keeper]] if keeper else []
        self._read_here([ShardReader(shards[name], lambda commit: view, documents).answer])

    def _read_here(self, readers: Sequence[Callable[[Ask], Answer]]) -> None:
        def answer(read: Callable[[Ask], Answer], ask: Ask) -> Answer:
            with self._lock:
                return read(ask)

        self._senders = [partial(partial, answer, read) for read in readers]


def _ask_worker(gateway: Gateway, plan: Plan, ask: Ask) -> Callable[[], Answer]:
    done: SimpleQueue[Request] = SimpleQueue()
    gateway.submit(Request(plan, Batch.of_columns(1, {"blob": [codec.dumps(ask)]}), done.put))

    def answer() -> Any:
        # The gateway finishes every request: by reply, by deadline or with its own error.
        request = done.get()
        if request.error:
            raise request.error
        for outcome in request.outcomes.values():
            shard = plan.stages[1].shard
            raise RunError(f"shard {shard} of {outcome.pod} cannot be read: {outcome.reason}")
        return codec.loads(request.gathered(1).column("blob")[0])

    return answer


def _readers_of(workspace: Path, stack: contextlib.ExitStack) -> list[Callable[[Ask], Answer]]:
    manifest = Manifest.read(workspace)
    name, keeper = leading_store(manifest), manifest.first_store("documents")
    timeline = stack.enter_context(contextlib.closing(Timeline(workspace)))
    shards = open_shards(workspace, manifest, name, stack)
    documents = shards if keeper == name else open_shards(workspace, manifest, keeper, stack)
    language = manifest.stores[name].identity.get("language")
    analyzer = Analyzer(language) if language else None
    return [
        partial(_ask_its_host, each.folder, number)
        if is_elsewhere(each.folder)
        else ShardReader(each, Views(each, timeline).at, documents, analyzer).answer
        for number, each in enumerate(shards)
    ]


def _ask_its_host(folder: Path, number: int, ask: Ask) -> Any:
    """A pinned shard answers on its own host, where its indexes are."""
    return _answer(folder, number, codec.dumps(ask))


_node_lock = threading.Lock()


@cache
def _readers_on_node(workspace: Path) -> list[Callable[[Ask], Answer]]:
    # A keeper ends with the process that it serves.
    return _readers_of(workspace, contextlib.ExitStack())


@at_its_host
def _answer(folder: Path, number: int, ask: bytes) -> Any:
    with _node_lock:
        return _readers_on_node(folder.parent)[number](Ask.unpacked(ask))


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
