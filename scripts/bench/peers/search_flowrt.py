"""flowrt's vector index alone: a real flow writes it, and it is searched in this process.

Usage: FOLDER TARGET
"""

import sys
import time
from pathlib import Path

import numpy as np
from search_timing import take_turns

from flowrt import Document, Flow
from flowrt.store import candidates, dense
from flowrt.store.segment import split_key
from flowrt.store.shard import Shard
from flowrt.store.timeline import Timeline
from flowrt.store.view import Views

folder, target = map(Path, sys.argv[1:])
vectors = np.load(folder / "vectors.npy")
target.mkdir()
(target / "index.yml").write_text("!Flow\npods: [{name: chunk_idx, uses: ChunkIndexer}]\n")
started = time.perf_counter()
with Flow.load(target / "index.yml", target / "workspace") as flow:
    flow.index(Document(id=id, embedding=vector) for id, vector in enumerate(vectors))
timeline = Timeline(target / "workspace")
view = Views(Shard(target / "workspace/chunk_idx-0"), timeline).at(timeline.latest())
dense.warm_up(view)


def search(query):
    costs, keys, *_ = candidates.columns_of(dense.nearest(view, query, "cosine", 10), None)
    return [split_key(key)[1] for _, key in sorted(zip(costs, keys))[:10]]


take_turns(search, np.load(folder / "query_vectors.npy"), time.perf_counter() - started)
