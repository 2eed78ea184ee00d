"""The base of executors that keep their data in the workspace, under its commit point."""

import contextlib
import fcntl
import os
from time import monotonic
from typing import ClassVar, Literal

from flowrt.document import Document
from flowrt.errors import FatalError, FlowrtError
from flowrt.executor import Context, Executor
from flowrt.store.building import without_cycle_collection
from flowrt.store.compaction import SEAL_SIZE, Compactor
from flowrt.store.shard import Record, Records, Shard, by_column
from flowrt.store.timeline import Timeline
from flowrt.store.view import Views

# Seconds between two looks for garbage and for damaged segments, while writes go on.
_CHECK_INTERVAL = 10.0


class Indexer(Executor):
    """Adds versions and never changes one. The ledger alone decides which are visible."""

    holds: ClassVar[Literal["chunks", "documents"]]
    seal_size: ClassVar[int] = SEAL_SIZE
    heavy = False
    default_batch_size = 5000
    default_timeout = 600.0

    def record(self, doc: Document) -> Record:
        """What to store of a document. Raising fails that document."""
        raise TypeError(f"{type(self).__name__} must define record(doc)")

    def open(self, context: Context) -> None:
        self.context = context
        self.shard = Shard(context.folder, write=not context.read_only)
        self.timeline = Timeline(context.workspace)
        self.views = Views(self.shard, self.timeline)
        self.compactor = Compactor(self.shard, self.timeline, context.alive)
        self._next_check = monotonic()
        if not context.read_only:
            # Waits for a worker that is being replaced to be really gone.
            self._lock = os.open(context.folder, os.O_RDONLY)
            fcntl.flock(self._lock, fcntl.LOCK_EX)

    def records(self, docs: list[Document]) -> Records:
        records = []
        for doc in docs:
            try:
                records.append(self.record(doc))
            except Exception as error:
                doc.fail(error)
        return by_column(records)

    def index(self, docs: list[Document]) -> None:
        with without_cycle_collection():
            self.shard.add_columns(self.records(docs))

    def commit(self) -> None:
        self._upkeep(finishing=False)

    def finish(self, docs: list[Document]) -> None:
        """Called once at the end of a run, so that the next reader has nothing to build."""
        self._upkeep(finishing=True)

    def _upkeep(self, finishing: bool) -> None:
        try:
            is_due = monotonic() >= self._next_check
            if finishing or is_due:
                self.compactor.purge()
            if is_due:
                self.compactor.repair()
                self._next_check = monotonic() + _CHECK_INTERVAL
            if finishing:
                self.compactor.seal(at_least=1)
            else:
                self.compactor.start_sealing(self.seal_size)
        except OSError as error:
            raise FatalError(f"{self.shard.folder}: {error.strerror}") from error

    def close(self) -> None:
        # The lock must outlast the last write to this folder. The next writer seals what is left.
        with contextlib.suppress(OSError, FlowrtError):
            self.compactor.wait()
        self.shard.close()
        self.timeline.close()
        if not self.context.read_only:
            os.close(self._lock)
