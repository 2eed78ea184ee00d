"""How indexing and search hold up with a million chunks, or with more shards.

usage: search_scale.py DATA million|shards|partitions
"""

import shutil
import sys
import tempfile
import time
from itertools import islice
from pathlib import Path
from statistics import median

import faiss
import harness
import numpy as np
import search_data
from search_data import CHUNKS, FOLDER
from search_runs import Timings, index, serving

from flowrt import Document

TENTHS, ROUNDS, TURN, LISTS = 10, 3, 70, 256


def tenth(corpus, number):
    """The real vectors first. Each later one is a real one moved towards two others."""
    vectors = corpus.vectors
    if number:
        random = np.random.default_rng(number)
        others = vectors[random.permutation(CHUNKS)] + vectors[random.permutation(CHUNKS)]
        vectors = vectors + 0.35 * others
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def documents(corpus, tenths, marks):
    for number, vectors in enumerate(tenths):
        marks.append(time.perf_counter())
        for id, (text, vector) in enumerate(zip(corpus.texts, vectors), number * CHUNKS):
            yield Document(id=id, text=text, embedding=vector, tags={"n": id})


def million(data, corpus, scratch):
    tenths, marks = [tenth(corpus, number) for number in range(TENTHS)], []
    index(scratch / "tiny", islice(documents(corpus, tenths, []), 10))
    index(scratch / "100,000", documents(corpus, tenths[:1], []))
    index(scratch / "1,000,000", documents(corpus, tenths, marks))
    # The last tenth includes the upkeep at the end of the run.
    rates = CHUNKS / np.diff([*marks, time.perf_counter()])
    print("docs/s by tenth:", *(f"{rate:,.0f}" for rate in rates))
    print(f"the last is {rates[-1] / rates[0]:.0%} of the first\n")
    names = ("tiny", "100,000", "1,000,000")
    ready, memory, timings = {name: [] for name in names}, {}, {name: Timings() for name in names}
    for round in range(ROUNDS):
        texts = corpus.queries[round * TURN : (round + 1) * TURN]
        bodies = [{"data": [text], "retrieval": "dense"} for text in texts]
        for name in names:
            with serving(scratch / name) as endpoint:
                ready[name].append(endpoint.seconds)
                timings[name].add(*endpoint.time(bodies))
                if round == ROUNDS - 1:
                    endpoint.time({"data": [text]} for text in corpus.queries[-200:])
                    memory[name] = harness.family_memory(endpoint.pid) / 1e6
    queries = corpus.query_vectors[: ROUNDS * TURN]
    scores = np.concatenate([queries @ vectors.T for vectors in tenths], axis=1)
    rows = [
        (
            name,
            f"{timings[name].p50:.2f} ms",
            f"{search_data.recall(timings[name].found, scores[:, :count]):.4f}",
            f"{median(ready[name]):.2f} s",
            f"{memory[name]:.0f} MB",
            f"{count * corpus.vectors[0].nbytes / 1e6:.0f} MB",
        )
        for name, count in zip(names, (10, CHUNKS, TENTHS * CHUNKS))
    ]
    headings = "chunks", "dense p50", "recall@10", "ready", "memory, all processes", "raw vectors"
    harness.print_table(headings, rows)


def shards(data, corpus, scratch):
    articles = harness.reuters(data)[:400]
    jobs = {
        "text": lambda: (Document(id=each["_id"], text=each["text"]) for each in articles),
        "brought embeddings": lambda: islice(documents(corpus, [corpus.vectors], []), 50_000),
    }
    rows = []
    for job, docs in jobs.items():
        rates = {2: [], 8: []}
        for count in (2, 8, 8, 2):
            report = index(scratch / "workspace", docs(), count)
            rates[count].append(report.indexed / report.seconds)
            shutil.rmtree(scratch / "workspace")
        two, eight = map(median, rates.values())
        rows.append((job, f"{two:,.0f}", f"{eight:,.0f}", f"{1 - eight / two:.0%}"))
    harness.print_table(("docs/s", "2 shards", "8 shards", "cost"), rows)


def partitions(data, corpus, scratch):
    """What k-means lists in each segment could save: the share of all rows that lies in lists
    nearer to the query than the list of one of its ten best."""
    queries, scores, closeness, sizes = corpus.query_vectors[: ROUNDS * TURN], [], [], []
    rows = []
    for number in range(TENTHS):
        for vectors in np.split(tenth(corpus, number).astype(np.float32), 2):
            means = faiss.Kmeans(384, LISTS, niter=5, max_points_per_centroid=40, spherical=True)
            means.train(vectors)
            lists = (vectors @ means.centroids.T).argmax(1)
            exact, near = queries @ vectors.T, queries @ means.centroids.T
            best = np.argpartition(exact, -10)[:, -10:]
            pairs = np.take_along_axis(exact, best, 1), np.take_along_axis(near, lists[best], 1)
            scores.append(np.stack(pairs))
            closeness.append(near)
            sizes.append(np.bincount(lists, minlength=LISTS))
        if number in (0, TENTHS - 1):
            exact, needed = np.concatenate(scores, 2)
            needed = np.take_along_axis(needed, np.argsort(exact)[:, -10:], 1)
            probed = np.concatenate(closeness, 1)[:, None] >= needed[..., None]
            shares = probed @ np.concatenate(sizes) / ((number + 1) * CHUNKS)
            found = np.quantile(shares, [0.9, 0.99, 0.995, 0.999])
            rows.append((f"{(number + 1) * CHUNKS:,}", *(f"{each:.0%}" for each in found)))
    harness.print_table(("rows to scan for recall@10 of", 0.9, 0.99, 0.995, 0.999), rows)


def main():
    checks = {"million": million, "shards": shards, "partitions": partitions}
    data, check = Path(sys.argv[1]), checks[sys.argv[2]]
    corpus = search_data.load(data)
    harness.print_machine()
    with tempfile.TemporaryDirectory(dir=FOLDER) as scratch:
        check(data, corpus, Path(scratch))


if __name__ == "__main__":
    main()
