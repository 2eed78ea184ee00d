import contextlib
import itertools
import threading
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st
from searching import find

from flowrt import Document, Flow
from flowrt.store.building import build_arrays
from flowrt.store.compaction import (
    IDLE_GROWTH,
    MAX_SEGMENT_SIZE,
    Compactor,
    run_to_merge,
    saved_segments,
)
from flowrt.store.ledger import Changes, Ledger
from flowrt.store.shard import SHARD_FILE, Record, Shard
from flowrt.store.timeline import ReadPoints, Timeline


@given(st.lists(st.integers(1, 30_000), min_size=1, max_size=60))
def test_merging_keeps_segments_few_and_bounded(arrivals):
    sizes = []
    for size in arrivals:
        sizes.append(size)
        while run := run_to_merge(sizes, IDLE_GROWTH):
            sizes[run] = [sum(sizes[run])]
    assert sum(sizes) == sum(arrivals)
    assert max(sizes) <= MAX_SEGMENT_SIZE
    for a, b in itertools.pairwise(sizes):
        assert a + b > MAX_SEGMENT_SIZE or max(a, b) > 2 * min(a, b)


def edition(number, count=100):
    return [
        Document(id=n, text=f"Note {n} of edition {number}. " + "Filler. " * 5, tags={"e": number})
        for n in range(count)
    ]


def test_rewriting_leaves_no_bloat(project):
    def build(name, editions):
        with Flow.load(project.index_flow, project.folder / name) as flow:
            for number in editions:
                flow.index(edition(number))
        with Flow.load(project.query_flow, project.folder / name) as flow:
            found = [(match.id, match.score) for match in find(flow, "note 7", top_k=100)]
        files = list((project.folder / name).glob("*_idx-*/*"))
        return found, len(files), sum(path.lstat().st_size for path in files)

    fresh, rewritten = build("fresh", [29]), build("rewritten", range(30))
    assert rewritten[:2] == fresh[:2]
    assert rewritten[2] < 1.3 * fresh[2]


def test_a_reader_sees_whole_commits_while_a_writer_rewrites_and_purges(project):
    problems, published, done = [], [0], threading.Event()

    def read(flow, retrieval):
        try:
            while not done.is_set():
                least = published[0]
                found = find(
                    flow, "note", top_k=100, retrieval=retrieval, filter={"e": {"$gt": -1}}
                )
                assert {str(n) for n in range(30)} <= {match.id for match in found}
                for match in found:
                    assert match.tags["e"] >= least or int(match.id) >= 30
                    assert f"edition {match.tags['e']}." in match.text
                    assert all(chunk.text in match.text for chunk in match.chunks)
        except Exception as error:
            problems.append(error)

    with Flow.load(project.index_flow, project.workspace) as writer:
        writer.index(edition(0, 40))
        with Flow.load(project.query_flow, project.workspace) as flow:
            kinds = ("hybrid", "dense", "keyword")
            readers = [threading.Thread(target=read, args=(flow, kind)) for kind in kinds]
            for thread in readers:
                thread.start()
            try:
                for number in range(1, 9):
                    writer.index(edition(number, 40), request_size=7)
                    published[0] = number
                    writer.delete(map(str, range(30, 40)))
                    assert len(find(flow, "note", top_k=100)) == 30
            finally:
                done.set()
                for thread in readers:
                    thread.join()
    assert not problems


def stored_ids(project):
    ids = []
    for folder in project.workspace.glob("doc_idx-*"):
        with contextlib.closing(Shard(folder)) as shard:
            ids += [int(doc.id) for doc in shard.scan()]
    return sorted(ids)


@pytest.mark.parametrize("has_note", [True, False])
def test_what_a_reader_held_back_is_purged_by_a_later_writer(project, has_note):
    with Flow.load(project.index_flow, project.workspace) as flow:
        flow.index(edition(0, 40))
        flow.delete(["0"])
        assert stored_ids(project) == list(range(1, 40))
        with contextlib.closing(ReadPoints(project.workspace)) as points, points.pinned():
            flow.delete(map(str, range(1, 30)))
        assert stored_ids(project) == list(range(1, 40))
    if not has_note:
        with contextlib.closing(Shard(project.workspace / "doc_idx-0", write=True)) as shard:
            shard.db.rows("DROP TABLE purged")
    with Flow.load(project.index_flow, project.workspace) as flow:
        flow.delete(["39"])
    assert stored_ids(project) == list(range(30, 39))


def files_with(project, text):
    files = project.workspace.rglob("*")
    return [path for path in files if path.is_file() and text in path.read_bytes()]


def test_a_shard_that_comes_back_from_a_copy_is_purged_again(project):
    shard = project.workspace / "doc_idx-0" / SHARD_FILE
    with Flow.load(project.index_flow, project.workspace) as flow:
        flow.index(edition(0, 40))
    copy = shard.read_bytes()
    with Flow.load(project.index_flow, project.workspace) as flow:
        flow.delete(["7"])
    assert not files_with(project, b"Note 7 of")
    shard.write_bytes(copy)
    assert files_with(project, b"Note 7 of") == [shard]
    with Flow.load(project.index_flow, project.workspace) as flow:
        flow.delete(["8"])
    assert not files_with(project, b"Note 7 of")


def test_a_purge_that_fails_on_a_stale_segment_is_finished_by_the_next(project):
    with Flow.load(project.index_flow, project.workspace) as flow:
        flow.index(edition(0, 40))
        with contextlib.closing(ReadPoints(project.workspace)) as points, points.pinned():
            flow.delete(map(str, range(30)))
    with (
        contextlib.closing(Shard(project.workspace / "doc_idx-0", write=True)) as shard,
        contextlib.closing(Timeline(project.workspace)) as timeline,
    ):
        full_disk = mock.patch("flowrt.store.compaction.save_arrays", side_effect=OSError("full"))
        with full_disk, pytest.raises(OSError, match="full"):
            Compactor(shard, timeline, lambda: None).purge()
        Compactor(shard, timeline, lambda: None).purge()
        assert [each.records for each in saved_segments(shard)] == [10]


def test_a_new_writer_looks_only_for_versions_that_died_since_the_last_purge(project):
    with Flow.load(project.index_flow, project.workspace) as flow:
        flow.index(edition(0, 40))
        flow.delete(map(str, range(20)))
    with contextlib.closing(Ledger(project.workspace, write=True)) as ledger:
        changes, version = Changes(), ledger.entries([("default", "33")])["default", "33"].version
        changes.died.append(version)
        ledger.publish(changes, None)
    with (
        contextlib.closing(Shard(project.workspace / "doc_idx-0", write=True)) as shard,
        contextlib.closing(Timeline(project.workspace)) as timeline,
        mock.patch.object(shard, "remove", wraps=shard.remove) as remove,
    ):
        for _ in range(2):
            Compactor(shard, timeline, lambda: None).purge()
    remove.assert_called_once_with([version])


def test_writes_go_on_while_a_segment_is_built_and_wait_once_it_is_a_segment_behind(tmp_path):
    Shard.create(tmp_path)
    shard, may_build = Shard(tmp_path, write=True), threading.Event()
    compactor, versions = Compactor(shard, None, lambda: None), itertools.count(1)

    def write(count):
        shard.add([Record(next(versions), "c", "id", [], b"\x80") for _ in range(count)])
        compactor.start_sealing(10)

    def held_back(*arguments):
        assert may_build.wait(60)
        return build_arrays(*arguments)

    with mock.patch("flowrt.store.compaction.build_arrays", held_back):
        write(10)
        write(9)
        assert saved_segments(shard) == []
        threading.Timer(0.05, may_build.set).start()
        write(1)
        assert saved_segments(shard)[0][1:4] == (1, 10, 10)
        compactor.wait()
    assert [each[1:4] for each in saved_segments(shard)] == [(1, 10, 10), (11, 20, 10)]
    with mock.patch("flowrt.store.compaction.save_arrays", side_effect=OSError("no room")):
        write(10)
        with pytest.raises(OSError, match="no room"):
            write(10)
    shard.close()
