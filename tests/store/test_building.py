import tracemalloc
from collections import Counter, defaultdict

import numpy as np
import pytest

from flowrt import codec
from flowrt.store import building, columns, sorting
from flowrt.store.compaction import Compactor, load_segment, saved_segments
from flowrt.store.segment import Segment
from flowrt.store.shard import Chunk, Record, Shard


def shard_with(folder, texts, vector=None):
    """`texts` holds, for each document, the terms of each of its chunks."""
    Shard.create(folder)
    shard = Shard(folder, write=True)
    records = []
    for n, text in enumerate(texts):
        chunks = [Chunk("", b"\x80", None, vector, "", np.uint64(each).tobytes()) for each in text]
        records.append(Record(n + 1, "c", str(n % 90), chunks, codec.dumps({"n": [n % 7, "x"]})))
    shard.add(records)
    return shard


def saved(shard):
    Compactor(shard, None, lambda: None).seal(1)
    return load_segment(shard, *saved_segments(shard), verify=True)


@pytest.mark.parametrize("seed", range(4))
def test_blocks_of_any_size_give_the_same_segment(tmp_path, monkeypatch, seed):
    rng = np.random.default_rng(seed)
    # Some hashes differ in one low or high bit alone, and some fill many blocks.
    words = rng.integers(0, 2**64, 40, np.uint64)
    words = np.concatenate([words, words ^ np.uint64(1), words ^ np.uint64(2**63)])
    texts = [
        [words[rng.zipf(1.3, rng.integers(40)) % 120] for _ in range(rng.integers(3))]
        for _ in range(100)
    ]
    shard = shard_with(tmp_path, texts, np.float32([3, 4]).tobytes())
    whole = Segment.build(shard, 1, 100)
    monkeypatch.setattr(sorting, "BLOCK_ROWS", 4 << seed)
    monkeypatch.setattr(building, "_BLOCK_BYTES", 500)
    monkeypatch.setattr(building, "_BLOCK_RECORDS", 7)
    monkeypatch.setattr(columns, "_BLOCK", 9)
    segment = saved(shard)
    np.testing.assert_equal(dict(segment.arrays), whole.arrays)

    places = defaultdict(list)
    tokens = ((n, int(term)) for n, text in enumerate(texts) for each in text for term in each)
    for position, (document, term) in enumerate(tokens):
        places[term].append((document, position))
    assert segment.postings.terms.tolist() == sorted(places)
    for term, expected in places.items():
        [found] = segment.postings.find([(term,)])
        documents, positions = zip(*expected)
        assert list(zip(found.documents, found.counts)) == list(Counter(documents).items())
        assert found.positions.tolist() == list(positions)
    assert segment.keys_of(np.arange(100)) == [b"c\0%d" % (n % 90) for n in range(100)]


@pytest.mark.parametrize("vocabulary", [1, 2**64])
def test_memory_does_not_follow_vectors_or_text(tmp_path, vocabulary):
    rng, peaks = np.random.default_rng(0), []
    for count in (1100, 6000):
        terms = rng.integers(0, vocabulary, (count, 1, 300), np.uint64)
        shard = shard_with(tmp_path / str(count), terms, np.ones(384, np.float32).tobytes())
        tracemalloc.start()
        assert len(saved(shard).vectors) == count
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    # The larger has 19 MB more of them.
    assert peaks[1] - peaks[0] < 3e6
