from unittest import mock

import numpy as np
import pytest
from searching import shard_of

from flowrt.document import owner
from flowrt.store import codes, dense
from flowrt.store.arrays import MappedArrays, save_arrays
from flowrt.store.segment import Segment
from flowrt.store.view import Slice

COUNT, WIDTH = 6000, 96


def topics(random, count=COUNT, width=WIDTH):
    """Sorted by topic, and drifting."""
    centres = random.standard_normal((30, width)).repeat(count // 30, 0)
    return centres + random.standard_normal((count, width)) + np.linspace(0, 2, count)[:, None]


SHAPES = {
    "topics": topics,
    "wide": lambda random: topics(random, 3000, 1536),
    "noise": lambda random: random.standard_normal((COUNT, WIDTH)),
    "one direction": lambda random: topics(random) + 50 * (np.arange(WIDTH) == 3),
    "near copies": lambda random: topics(random)[::1500].repeat(1500, 0) + topics(random) / 100,
    "sparse": lambda random: topics(random) * (random.random((COUNT, WIDTH)) < 0.04) + 1e-3,
    "any length": lambda random: topics(random) * random.lognormal(0, 1, (COUNT, 1)),
}


def view_of(folder, documents):
    """Two segments with codes, read from their files, and a small one in memory."""
    shard, count = shard_of(folder, vectors=documents), len(documents)
    segments = [Segment.build(shard, count - 19, count)]
    for first, last in ((1, count // 2), (count // 2 + 1, count - 20)):
        save_arrays(folder / str(first), Segment.build(shard, first, last).arrays)
        segments.append(Segment(first, last, MappedArrays(folder / str(first))))
        assert segments[-1].has_codes
    shard.close()
    return segments


def top(view, query, metric, depth, exact, shards=1):
    # As a large index does, it scans codes and reads vectors from disk.
    limits = {"EXACT_VECTORS": 1 << 30 if exact else 0, "RESIDENT_BYTES": 0}
    with mock.patch.multiple(dense, **limits):
        found = dense.nearest(view, query, metric, depth, shards)
    rows = [
        (-score, int(hits.segment.positions[document]) - 1, passages)
        for hits in found
        for document, score, passages in zip(
            hits.documents, hits.scores, hits.passages(hits.documents)
        )
    ]
    return sorted(rows)[:depth]


@pytest.mark.parametrize(
    ("shape", "metric"),
    [(shape, "cosine") for shape in SHAPES]
    + [(shape, metric) for shape in ("topics", "any length") for metric in ("dot", "euclidean")],
)
def test_recall_holds_for_any_data_and_filter(tmp_path, shape, metric):
    random = np.random.default_rng(0)
    vectors = SHAPES[shape](random).astype(np.float32)
    if metric == "cosine":
        vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    segments, recalls = view_of(tmp_path, vectors[:, None]), []
    for share in (1, 0.5, 0.05, 0.001) * 8:
        allowed = random.random(len(vectors)) < share
        query = vectors[random.integers(len(vectors), size=2)].T @ np.float32([1, 0.3])
        query /= np.linalg.norm(query) if metric == "cosine" else 1
        view = [Slice(each, allowed[each.positions - 1]) for each in segments]
        gaps = np.linalg.norm(vectors - query, axis=1)
        scores = 1 / (1 + gaps) if metric == "euclidean" else vectors @ query
        expected = np.sort(scores[allowed])[::-1][:10]
        found = [row for _, row, _ in top(view, query, metric, 10, exact=False)]
        assert len(set(found)) == len(expected)
        assert allowed[found].all()
        recalls += [scores[row] >= expected[-1] - 1e-6 * abs(expected[-1]) for row in found]
    assert np.mean(recalls) >= 0.99


@pytest.mark.parametrize("depth", [1, 10, 300])
def test_documents_with_many_similar_chunks_do_not_crowd_out_others(tmp_path, depth):
    random = np.random.default_rng(1)
    vectors = topics(random).astype(np.float32)
    sizes = [700, 0, 1] + [5] * 400 + [0, 900] + [20] * 100
    segments = view_of(tmp_path, np.split(vectors, np.cumsum(sizes))[:-1])
    view = [Slice(each, each.positions % 7 > 0) for each in segments]
    for query in vectors[::1000]:
        found = top(view, query, "euclidean", depth, exact=False)
        assert len(found) == depth
        assert found[:10] == top(view, query, "euclidean", depth, exact=True)[:10]


def test_equal_vectors_are_cut_by_key(tmp_path):
    vectors = np.ones((3000, 1, 64), np.float32) / 8
    view = [Slice(each, each.positions > 0) for each in view_of(tmp_path, vectors)]
    found = top(view, vectors[0, 0], "cosine", 5, exact=False)
    assert [row for _, row, _ in found] == [0, 1, 2, 3, 4]


def test_a_query_of_zeros_ties_everything_under_dot(tmp_path):
    vectors = topics(np.random.default_rng(2)).astype(np.float32)
    view = [Slice(each, each.positions > 0) for each in view_of(tmp_path, vectors[:, None])]
    found = top(view, np.zeros(WIDTH, np.float32), "dot", 5, exact=False)
    assert [(cost, row) for cost, row, _ in found] == [(0, row) for row in range(5)]


@pytest.mark.parametrize(("shards", "depth"), [(2, 10), (2, 100), (8, 100), (64, 100), (3, 2000)])
def test_shards_that_each_give_their_share_miss_none_of_the_best(tmp_path, shards, depth):
    vectors = topics(np.random.default_rng(3)).astype(np.float32)
    segments = view_of(tmp_path, vectors[:, None])
    owners = np.array([owner(("default", f"{row:06}"), shards) for row in range(COUNT)])
    views = [[Slice(s, owners[s.positions - 1] == n) for s in segments] for n in range(shards)]
    whole = [Slice(each, each.positions > 0) for each in segments]
    for query in vectors[::1500]:
        shares = [top(view, query, "euclidean", depth, False, shards) for view in views]
        assert depth == 10 or max(map(len, shares)) < depth
        found = sorted(row for share in shares for row in share)[:depth]
        assert found == top(whole, query, "euclidean", depth, exact=True)


@pytest.mark.parametrize(
    ("width", "expected"),
    [(96, [0.6159, 0.7090, 0.2204, -0.1227]), (384, [0.7985, 0.4249, 0.2888, 0.4838])],
)
def test_the_rotation_is_the_one_that_stored_codes_were_made_with(width, expected):
    rotated = codes._rotated(np.arange(width, dtype=np.float32)[None] / width, 1.0)[0]
    assert rotated[[0, 1, 50, -1]] == pytest.approx(expected, abs=1e-4)


def test_a_filter_that_leaves_one_segment_of_a_large_index_maps_no_vectors(tmp_path, monkeypatch):
    vectors = topics(np.random.default_rng(4)).astype(np.float32)
    whole = [Slice(each, each.positions > 0) for each in view_of(tmp_path, vectors[:, None])]
    monkeypatch.setattr(dense, "EXACT_VECTORS", 0)
    monkeypatch.setattr(dense, "RESIDENT_BYTES", vectors.nbytes - 1)
    # Scores would be 0 if they came from the mapping.
    whole[1].segment.vectors = np.zeros_like(whole[1].segment.vectors)
    [hits] = dense.nearest(whole[1:2], vectors[7], "dot", 1, whole=whole)
    assert hits.scores == pytest.approx([max(vectors[: COUNT // 2] @ vectors[7])])
