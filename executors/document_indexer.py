"""Stores whole documents, and fills them into the matches of a query."""

from flowrt import Document, codec
from flowrt.store.compaction import MAX_SEGMENT_SIZE
from flowrt.store.indexer import Indexer
from flowrt.store.shard import Record


class DocumentIndexer(Indexer):
    """Give it `needs: gateway`, so that it keeps each document as it came in."""

    holds = "documents"
    # A search needs no segment of this store, so each row is built only once.
    seal_size = MAX_SEGMENT_SIZE * 3 // 4

    def record(self, doc: Document) -> Record:
        has_media = doc.blob is not None or doc.embedding is not None
        media = codec.dumps([doc.blob, doc.embedding]) if has_media else None
        tags = codec.dumps(doc.tags)
        return Record(
            doc.version, doc.collection, doc.id, (), tags, doc.uri, doc.mime_type, doc.text, media
        )

    def search(self, docs: list[Document]) -> None:
        matches = [match for doc in docs for match in doc.matches]
        stored = self.shard.documents([match.version for match in matches])
        for match in matches:
            if doc := stored.get(match.version):
                match.text, match.uri, match.mime_type = doc.text, doc.uri, doc.mime_type
                match.tags = doc.tags | match.tags
