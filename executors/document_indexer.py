"""Stores whole documents, and fills them into the matches of a query."""

from collections.abc import Iterable, Mapping
from itertools import repeat
from typing import Any

from flowrt import Document, codec
from flowrt.analytics.indexer import TableIndexer
from flowrt.batch import columns_of
from flowrt.document import FIELDS
from flowrt.executor import SearchTraits
from flowrt.store.candidates import fill_in
from flowrt.store.compaction import MAX_SEGMENT_SIZE
from flowrt.store.shard import Record

_MEDIA = ("blob", "embedding", "chunks")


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

    def records(self, docs: list[Document]) -> list[Record]:
        # By column, since reading each field of each document would take longer than storing it.
        found = columns_of(docs)

        def column(name: str) -> Iterable[Any]:
            return found.get(name) or repeat(FIELDS[name], len(docs))

        if self.context.upstream:
            # Only chunks that came in with a document are part of it: no flow could make them.
            found.pop("chunks", None)
        media: Iterable[bytes | None] = repeat(None)
        if found.keys() & _MEDIA:
            media = map(_media, *map(column, _MEDIA))
        keys = map(column, ("version", "collection", "id"))
        texts = map(column, ("uri", "mime_type", "text"))
        rows = zip(*keys, repeat(()), map(codec.dumps, column("tags")), *texts, media)
        return list(map(tuple.__new__, repeat(Record), rows))

    def search(self, docs: list[Document]) -> None:
        fill_in([match for doc in docs for match in doc.matches], self.shard)
