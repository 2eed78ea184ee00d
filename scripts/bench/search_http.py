"""Search over HTTP on 100,000 sentences, against Jina, LanceDB and the bare libraries.

usage: search_http.py DATA
"""

import contextlib
import os
import sys
import tempfile
from collections import defaultdict
from pathlib import Path
from statistics import median

import harness
import numpy as np
import search_data
from search_data import CHUNKS, FOLDER, QUERIES
from search_runs import Contestant, Endpoint, Timings, index, serving

from flowrt import Document

JINA = ("jina", "pydantic<2", "fastapi<0.116", "setuptools<80")
JINA_PORT = 45680
ROUNDS, TURN, LOAD_SECONDS = 3, 80, 3
SHARES = {"50%": 0.5, "1%": 0.01, "0.01%": 0.0001}


def best_of_jina(reply):
    return sorted(reply["data"][0]["matches"], key=lambda match: -match["score"])[:10]


def main():
    jina = harness.peer_python("search-jina", *JINA, "faiss-cpu", "onnxruntime", "tokenizers<1")
    lancedb = harness.peer_python("fastembed", "fastembed", "lancedb")
    model = search_data.export_model()
    corpus = search_data.load(Path(sys.argv[1]))
    search_data.export(corpus)
    # LanceDB would log a warning for each query.
    os.environ["LANCEDB_LOG"] = "error"
    harness.isolate()
    harness.print_machine()
    random = np.random.default_rng(0)
    tickets = random.permutation(CHUNKS)
    # Each query has a filter of its own: a range of tickets.
    firsts = {n: random.integers(CHUNKS * (1 - share), size=QUERIES) for n, share in SHARES.items()}

    def bodies(numbers, retrieval="dense", share=None):
        for number in numbers:
            body = {"data": [corpus.queries[number]], "retrieval": retrieval}
            if share:
                first = int(firsts[share][number])
                body["filter"] = {"n": {"$gte": first, "$lt": first + CHUNKS * SHARES[share]}}
            yield body

    def jina_bodies(numbers):
        return [{"data": [{"text": corpus.queries[number]}]} for number in numbers]

    timings, rates = defaultdict(Timings), defaultdict(list)
    with contextlib.ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=FOLDER)))
        rows = enumerate(zip(corpus.texts, corpus.vectors, tickets.tolist()))
        docs = (Document(id=id, text=t, embedding=v, tags={"n": n}) for id, (t, v, n) in rows)
        index(scratch / "workspace", docs)
        ours = stack.enter_context(serving(scratch / "workspace"))
        stack.enter_context(Contestant(jina, "search_jina.py", FOLDER, model, str(JINA_PORT)))
        theirs = Endpoint(JINA_PORT, "/search", best_of_jina)
        lance = stack.enter_context(Contestant(lancedb, "search_lancedb.py", FOLDER, model))
        bare = stack.enter_context(Contestant(sys.executable, "search_bare.py", FOLDER, model))
        ours.time(bodies(range(QUERIES - 30, QUERIES), "hybrid"))
        theirs.time(jina_bodies(range(QUERIES - 30, QUERIES)))
        lance.time(QUERIES - 30, QUERIES)
        for round in range(ROUNDS):
            turn = range(round * TURN, (round + 1) * TURN)
            timings["flowrt"].add(*ours.time(bodies(turn)))
            timings["Jina"].add(*theirs.time(jina_bodies(turn)))
            timings["bare libraries"].add(*bare.time(turn.start, turn.stop))
            timings["hybrid"].add(*ours.time(bodies(turn, "hybrid")))
            timings["LanceDB"].add(*lance.time(turn.start, turn.stop))
            for share in SHARES:
                timings[share].add(*ours.time(bodies(turn, share=share)))
            load = range(QUERIES + round, len(corpus.queries), ROUNDS)
            rates["flowrt"].append(ours.rate(list(bodies(load)), LOAD_SECONDS, scratch))
            rates["Jina"].append(theirs.rate(jina_bodies(load), LOAD_SECONDS, scratch))
    report(corpus, timings, {name: median(each) for name, each in rates.items()}, tickets, firsts)


def report(corpus, timings, rates, tickets, firsts):
    scores = corpus.query_vectors[: ROUNDS * TURN] @ corpus.vectors.T
    for name in ("flowrt", "Jina", "bare libraries"):
        assert search_data.recall(timings[name].found, scores) >= 0.99, name
    rows = [
        (
            name,
            f"{timings[name].p50:.2f} ms",
            f"{timings[name].p50 / timings['Jina'].p50:.2f}",
            *(
                (f"{rates[name]:.0f}", f"{rates[name] / rates['Jina']:.1f}x")
                if name in rates
                else "--"
            ),
            f"{search_data.recall(timings[name].found, scores):.4f}",
        )
        for name in ("flowrt", "Jina", "bare libraries")
    ]
    headings = "dense", "p50", "of Jina's", "queries/s, 16 connections", "vs Jina", "recall@10"
    harness.print_table(headings, rows)

    rows = []
    for name, label in (("hybrid", "flowrt, over HTTP"), ("LanceDB", "LanceDB, in process")):
        each = timings[name]
        # They fuse differently, so the check is that each has a fair part of the dense top 10.
        assert all(len(found) == 10 for found in each.found)
        assert search_data.recall(each.found, scores) > 0.3, name
        rows.append((label, f"{each.p50:.2f} ms", f"{each.p50 / timings['LanceDB'].p50:.2f}"))
    harness.print_table(("hybrid", "p50", "of LanceDB's"), rows)

    rows = []
    for name, share in SHARES.items():
        first, each = firsts[name][: len(scores), None], timings[name]
        allowed = (tickets >= first) & (tickets < first + CHUNKS * share)
        assert all(mask[found].all() for mask, found in zip(allowed, each.found))
        recall = search_data.recall(each.found, np.where(allowed, scores, -np.inf))
        ratio = each.p50 / timings["flowrt"].p50
        rows.append((name, f"{each.p50:.2f} ms", f"{ratio:.2f}", f"{recall:.4f}"))
    harness.print_table(("filter keeps", "p50", "of unfiltered", "recall@10"), rows)


if __name__ == "__main__":
    main()
