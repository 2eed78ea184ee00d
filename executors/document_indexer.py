"""Stores whole documents, and fills them into the matches of a query."""

from collections.abc import Mapping
from itertools import chain, repeat
from typing import Any

from flowrt import Document, codec
from flowrt.analytics.indexer import TableIndexer
from flowrt.batch import Batch, batches_of
from flowrt.executor import SearchTraits
from flowrt.store.candidates import fill_in
from flowrt.store.compaction import MAX_SEGMENT_SIZE
from flowrt.store.shard import Records, by_column


def _media(blob: object, embedding: object, chunks: list[Document]) -> bytes | None:
    if chunks:
        return codec.dumps([blob, embedding, _fields_of(chunks)])
    return None if blob is None and embedding is None else codec.dumps([blob, embedding])


def _fields_of(chunks: list[Document]) -> list[dict[str, object]]:
    names = ("id", "text", "blob", "uri", "mime_type", "tags", "embedding")
    return [
        {name: getattr(chunk, name) for name in names} | {"chunks": _fields_of(chunk.chunks)}
        for chunk in chunks
    ]


class DocumentIndexer(TableIndexer):
    """Give it `needs: gateway`, so that it keeps each document as it came in."""

    holds = "documents"
    # A search needs no segment of this store, so each row is built only once.
    seal_size = MAX_SEGMENT_SIZE * 3 // 4

    @classmethod
    def search_traits(cls, arguments: Mapping[str, Any]) -> SearchTraits:
        return SearchTraits(needs_earlier_pages=False, needs_every_vector=False, fills_matches=True)

    def records(self, docs: list[Document]) -> Records:
        # By column, since reading each field of each document would take longer than storing it.
        parts = [self._records_of(batch) for batch in batches_of(docs)]
        return [list(chain(*pieces)) for pieces in zip(*parts, by_column([]))]

    def _records_of(self, batch: Batch) -> Records:
        # Only chunks that came in with a document are part of it: no flow could make them.
        has_chunks = "chunks" in batch.columns and not self.context.upstream
        media: list[bytes | None] = [None] * batch.size
        if has_chunks or batch.columns.keys() & {"blob", "embedding"}:
            chunks = batch.column("chunks") if has_chunks else repeat([])
            media = list(map(_media, batch.column("blob"), batch.column("embedding"), chunks))
        keys = map(batch.column, ("version", "collection", "id"))
        texts = map(batch.column, ("uri", "mime_type", "text"))
        return [*keys, [()] * batch.size, codec.dumps_each(batch.column("tags")), *texts, media]

    def search(self, docs: list[Document]) -> None:
        fill_in([match for doc in docs for match in doc.matches], self.shard)
