"""Helpers for tests of search."""

import contextlib

import numpy as np

from flowrt import Document, Flow, codec
from flowrt.store.segment import Segment
from flowrt.store.shard import Chunk, Record, Shard
from flowrt.store.view import Slice

INDEX_FLOW = """
!Flow
pods:
  - {name: chunk_idx, uses: ChunkIndexer, shards: SHARDS, with: SETTINGS}
  - {name: doc_idx, uses: DocumentIndexer, needs: gateway}
  - {name: join, needs: [chunk_idx, doc_idx]}
"""
QUERY_FLOW = """
!Flow
with: {read_only: true}
pods:
  - {name: chunk_idx, uses: ChunkIndexer}
  - {name: BETWEEN, uses: "USES"}
  - {name: ranker, uses: Ranker, with: SETTINGS}
  - {name: doc_idx, uses: DocumentIndexer}
"""


def writing(project, shards=2, workspace="workspace", **settings):
    """A flow with no segmenter or encoder: documents bring their chunks and vectors."""
    text = INDEX_FLOW.replace("SHARDS", str(shards)).replace("SETTINGS", str(settings))
    return Flow.load(project.write("plain.yml", text), project.folder / workspace)


def reading(project, workspace="workspace", between=None, **settings):
    """`between` is an executor that stands between the shards and the ranker."""
    lines = [line for line in QUERY_FLOW.splitlines() if between or "BETWEEN" not in line]
    text = "\n".join(lines).replace("USES", str(between)).replace("SETTINGS", str(settings))
    return Flow.load(project.write("plain_query.yml", text), project.folder / workspace)


@contextlib.contextmanager
def indexed(project, docs, shards=2, **settings):
    """A query flow over these documents."""
    with writing(project, shards, **settings) as flow:
        assert not flow.index(docs).failed
    with reading(project) as flow:
        yield flow


def find(flow, query, **options):
    if not isinstance(query, str | Document):
        query = Document(embedding=query)
    return flow.search([query], **options)[0].matches


def ids(flow, query, **options):
    return [match.id for match in find(flow, query, **options)]


def shard_of(folder, tags=None, vectors=None):
    """A shard with a record for each of some tags, or for each of some matrices of vectors."""
    Shard.create(folder)
    shard = Shard(folder, write=True)
    shard.add(
        [
            Record(n + 1, "default", f"{n:06}", _chunks(rows), codec.dumps(each))
            for n, (each, rows) in enumerate(
                zip(tags or [{}] * len(vectors), [()] * len(tags) if tags else vectors)
            )
        ]
    )
    return shard


def _chunks(rows):
    return [Chunk("", b"\x80", None, np.float32(row).tobytes(), "", b"") for row in rows]


def slice_of(shard, first=1, last=1 << 30):
    segment = Segment.build(shard, first, last)
    return Slice(segment, np.ones(len(segment.versions), bool))
