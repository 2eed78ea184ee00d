"""Disk, memory and query time at TGIF's size: 125,781 clips of 16 frames.

    gifs_scale.py build DATA WORKSPACE
    gifs_scale.py query DATA WORKSPACE

The real files of DATA are indexed among made-up clips. Each of those is a blend of real frames'
vectors, and its frames differ from each other as the frames of real clips do.
"""

import argparse
import os
import time
from pathlib import Path

import gifs_copies
import harness
import numpy as np
from gifs import INDEX, QUERY

from flowrt import Document, Flow

FRAMES = 16


def made_up(real, count):
    rng = np.random.default_rng(0)
    clips = [np.array([chunk.embedding for chunk in doc.chunks]) for doc in real]
    scenes = np.array([clip.mean(0) for clip in clips])
    motions = np.concatenate([clip - clip.mean(0) for clip in clips if len(clip) > 1])
    for number in range(count):
        # The noise takes a blend out of the few dimensions that the real vectors span.
        scene = rng.dirichlet(np.ones(6)) @ scenes[rng.integers(len(scenes), size=6)]
        scene += rng.normal(0, 0.03, len(scene))
        vectors = scene / np.linalg.norm(scene) + motions[rng.integers(len(motions), size=FRAMES)]
        chunks = [
            Document(embedding=vector, tags={"frame": 2 * n, "time": n / 4})
            for n, vector in enumerate(vectors)
        ]
        yield Document(id=number, mime_type="image/gif", chunks=chunks)


def build(options):
    paths = gifs_copies.originals(options.data)
    with Flow.load(INDEX, options.workspace, {"SHARDS": options.shards}) as flow:
        real = list(flow.map(Document(id=path.name, uri=path.resolve().as_uri()) for path in paths))
        flow.index(real)
        report = flow.index(made_up(real, options.clips - len(real)), request_size=200)
    if report.failed:
        raise SystemExit(f"{report.failed} clips failed")


def query(options):
    copies, rows = gifs_copies.queries(options.data), []
    with Flow.load(INDEX, options.workspace, lazy=True) as flow:
        frames = [doc.chunks[:1] for doc in flow.map(Document(blob=b) for b in copies.values())]
    kinds = {
        "a file": [Document(blob=blob) for blob in copies.values()],
        "one frame's vector": [Document(chunks=chunks) for chunks in frames],
    }
    with Flow.load(QUERY, options.workspace) as flow:
        flow.search(kinds["a file"][:3])
        for kind, queries in kinds.items():
            seconds, first = [], 0
            for name, doc in zip(copies, queries):
                started = time.perf_counter()
                matches = flow.search([doc])[0].matches
                seconds.append(time.perf_counter() - started)
                first += matches[0].id == name
            milliseconds = np.percentile(seconds, [50, 99]) * 1000
            rows.append((kind, *map(round, milliseconds), f"{first} of {len(copies)}"))
        memory = harness.family_memory(os.getpid()) / 1e6
    harness.print_table(["query", "p50, ms", "p99, ms", "original first"], rows)
    disk = gifs_copies.megabytes_in(options.workspace)
    print(f"{disk:,.0f} MB on disk; {memory:,.0f} MB in memory, mapped files included")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["build", "query"])
    parser.add_argument("data", type=Path)
    parser.add_argument("workspace", type=Path)
    parser.add_argument("--clips", type=int, default=125_781)
    parser.add_argument("--shards", type=int, default=2)
    arguments = parser.parse_args()
    harness.print_machine()
    (build if arguments.part == "build" else query)(arguments)
