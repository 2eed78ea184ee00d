"""The call by which an indexer's workers answer SQL and facets."""

import contextlib
from functools import cached_property
from typing import TYPE_CHECKING

from flowrt import codec
from flowrt.document import Document
from flowrt.store.indexer import Indexer
from flowrt.store.manifest import Manifest

if TYPE_CHECKING:
    from flowrt.analytics.shard_reader import ShardReader


class TableIndexer(Indexer):
    """An indexer whose shard can be read as a table. Arrow is loaded only once that happens."""

    def tabulate(self, docs: list[Document]) -> None:
        """Replace the Ask in each `blob` by its answer."""
        from flowrt.analytics.wire import Ask

        for doc in docs:
            assert isinstance(doc.blob, bytes)
            doc.blob = codec.dumps(self._reader.answer(Ask.unpacked(doc.blob)))

    @cached_property
    def _opened(self) -> contextlib.ExitStack:
        return contextlib.ExitStack()

    @cached_property
    def _reader(self) -> "ShardReader":
        from flowrt.analytics.shard_reader import ShardReader, open_shards

        workspace, documents = self.context.workspace, [self.shard]
        if self.holds != "documents":
            manifest = Manifest.read(workspace)
            keeper = manifest.first_store("documents")
            documents = open_shards(workspace, manifest, keeper, self._opened)
        return ShardReader(self.shard, self.views.at, documents, getattr(self, "analyzer", None))

    def close(self) -> None:
        self._opened.close()
        super().close()
