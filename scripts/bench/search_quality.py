"""nDCG@10 of the shipped flows, beside each retriever alone and reciprocal-rank fusion.

usage: search_quality.py DATA
"""

import sys
import tempfile
from collections import Counter, defaultdict
from pathlib import Path
from statistics import fmean

import harness
import numpy as np
import search_data
from search_data import FOLDER
from search_runs import index

from flowrt import Document, Flow, codec
from flowrt.evaluation import Judged, measures

ARTICLES, HEADLINES = 6000, 300


def scifact(data):
    """Cut and encoded once, by the shipped flow."""
    if not (path := FOLDER / "scifact.msgpack").exists():
        with Flow.load(harness.ROOT / "flows/index.yml", FOLDER / "unused", lazy=True) as flow:
            docs = flow.map(write.doc for write in flow.read([str(data / "scifact/corpus.jsonl")]))
            rows = [(doc.id, [(each.text, each.embedding) for each in doc.chunks]) for doc in docs]
        path.write_bytes(codec.dumps(rows))
    return codec.loads(path.read_bytes()), {"claims": Judged.read(data / "scifact")}


def reuters(data):
    """Bodies, cut into sentences. A headline is to find its story, and a topic its stories."""
    corpus = search_data.load(data)
    vectors = dict(zip(corpus.texts, corpus.vectors))
    articles = [each for each in harness.reuters(data)[:ARTICLES] if search_data.sentences(each)]
    headlines, topics = defaultdict(dict), defaultdict(dict)
    for article in articles:
        headlines[article["title"].lower()][article["_id"]] = 1
        for topic in article["topics"]:
            topics[topic.replace("-", " ")][article["_id"]] = 1
    chosen = np.random.default_rng(0).choice(sorted(filter(None, headlines)), HEADLINES, False)
    gains = {"headlines": {each: headlines[each] for each in chosen.tolist()}, "topics": topics}
    rows = [(a["_id"], [(s, vectors[s]) for s in search_data.sentences(a)]) for a in articles]
    return rows, {name: Judged({q: q for q in each}, each) for name, each in gains.items()}


def reciprocal_rank_fusion(*rankings):
    scores = Counter()
    for ranking in rankings:
        scores.update({id: 1 / (60 + rank) for rank, id in enumerate(ranking, 1)})
    return [id for id, _ in scores.most_common()]


def rankings(flow, judged, retrieval, top_k):
    answers = flow.search(judged.texts.values(), retrieval=retrieval, top_k=top_k, fields=[])
    return [[match.id for match in answer.matches] for answer in answers]


def ndcg(found, judged):
    pairs = zip(found, judged.gains.values())
    return f"{fmean(measures(ranking, gains)['ndcg@10'] for ranking, gains in pairs):.4f}"


def main():
    data, table = Path(sys.argv[1]), []
    for name, read, counts in (("SciFact", scifact, (2, 1, 8)), ("Reuters", reuters, (2,))):
        rows, tasks = read(data)
        for shards in counts:
            docs = (
                Document(id=id, chunks=[Document(text=t, embedding=v) for t, v in chunks])
                for id, chunks in rows
            )
            with tempfile.TemporaryDirectory(dir=FOLDER) as workspace:
                index(workspace, docs, shards)
                with Flow.load(harness.ROOT / "flows/query.yml", workspace) as flow:
                    for task, judged in tasks.items():
                        found = [rankings(flow, judged, "hybrid", 10)]
                        if shards == counts[0]:
                            alone = [rankings(flow, judged, r, 100) for r in ("dense", "keyword")]
                            found += [list(map(reciprocal_rank_fusion, *alone)), *alone]
                        scores = [ndcg(each, judged) for each in found] + [""] * (4 - len(found))
                        table.append((f"{name} {task}", shards, *scores))
    harness.print_table(("queries", "shards", "hybrid", "rank fusion", "dense", "keyword"), table)


if __name__ == "__main__":
    main()
