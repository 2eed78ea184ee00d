import random

import numpy as np
import pytest

from flowrt.document import owner
from flowrt.store import keyword
from flowrt.store.hits import best, share
from flowrt.store.passages import unpack
from flowrt.store.segment import Segment
from flowrt.store.shard import Chunk, Record, Shard
from flowrt.store.terms import Analyzer
from flowrt.store.view import Slice

ANALYZER = Analyzer("none")
WORDS = ["oak", "elm", "ash", "fir", "yew", "pine"]
QUERIES = ["oak", "elm yew oak", '"ash fir" pine', "absent fir"]
COUNT = 1500


@pytest.fixture(scope="module")
def segment(tmp_path_factory):
    """Its first document has two chunks and every word, and the others have one chunk."""
    rng, folder = random.Random(0), tmp_path_factory.mktemp("shard")
    texts = [[" ".join(WORDS)] * 2]
    texts += [[" ".join(rng.choices(WORDS, k=rng.randint(1, 12)))] for _ in range(COUNT - 1)]
    Shard.create(folder)
    shard = Shard(folder, write=True)
    shard.add(
        [Record(n + 1, "c", f"{n:04}", chunks(each), b"\x80") for n, each in enumerate(texts)]
    )
    built = Segment.build(shard, 1, COUNT)
    shard.close()
    return built


def chunks(texts):
    return [Chunk("", b"\x80", None, None, text, ANALYZER.terms(text).tobytes()) for text in texts]


def matching(segment, mask, text):
    clauses = ANALYZER.clauses(text)
    totals = keyword.statistics([Slice(segment, np.ones(COUNT, bool))], clauses)
    return keyword.matching([Slice(segment, mask)], clauses, totals)


@pytest.mark.parametrize("text", QUERIES)
def test_a_passage_scores_the_same_beside_documents_of_several_chunks(segment, text):
    [hits] = matching(segment, np.ones(COUNT, bool), text)
    lone = np.random.default_rng(0).permutation(hits.documents[1:])[:50]
    long, *beside = map(unpack, hits.passages(np.append(0, lone)))
    assert len(long) == 2
    assert list(map(unpack, hits.passages(lone))) == beside


@pytest.mark.parametrize("shards", [2, 8, 64])
@pytest.mark.parametrize("text", QUERIES)
def test_shards_that_each_give_their_share_miss_none_of_the_best(segment, text, shards):
    def top(mask, depth):
        found = best(matching(segment, mask, text), depth)
        return [row for hits in found for row in zip(-hits.scores, hits.documents)]

    owners = np.array([owner(("c", f"{n:04}"), shards) for n in range(COUNT)])
    shares = [row for n in range(shards) for row in top(owners == n, share(100, shards))]
    assert sorted(shares)[:100] == sorted(top(owners >= 0, 100))
