"""Ways in which pipelines give wrong answers while every process is healthy."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from faults.flows import docs, index, indexing, lone, search, stored

from flowrt import Document, Flow, FlowError, Query, WorkspaceError, testing
from flowrt.runtime.writes import Write
from support import PODS, wait_until

pytestmark = pytest.mark.usefixtures("launcher")


@pytest.mark.parametrize(
    ("keys", "typo", "meant"),
    [("shrads: 3", "shrads", "shards"), ("with: {widht: 8}", "widht", "width")],
)
def test_an_unknown_key_is_refused_with_its_place(project, no_process_left, keys, typo, meant):
    path = project.write("typo.yml", f"pods:\n  - uses: {PODS}:HashEncoder\n    {keys}\n")
    with pytest.raises(FlowError, match=f"typo.yml:3: .*`{typo}`.*`{meant}`"):
        Flow.load(path)
    assert not no_process_left()


def test_each_client_gets_its_own_replies_while_another_leaves(project):
    path = lone(project, settings={"prefetch": 4}, replicas=2)
    with Flow.load(path, project.workspace) as flow, ThreadPoolExecutor(4) as plums:
        ended = []
        pears = [
            flow.submit_search([Document(text=f"wait pear {n}")], Query.checked(), ended.append)
            for n in range(50)
        ]
        answers = plums.map(lambda n: flow.search(f"plum {n}")[0].text, range(50))
        wait_until(lambda: len(ended) >= 2)
        for pear in pears:
            pear.cancel()
        assert list(answers) == [f"plum {n}" for n in range(50)]
        wait_until(lambda: len(ended) == 50)
        wait_until(lambda: not flow.stats["misfit"].running)
        assert not flow.stats["misfit"].queued
    assert set(ended) == set(pears)
    for number, pear in enumerate(pears):
        assert pear.request.error or pear.answers()[0].text == f"wait pear {number}"


def test_empty_shards_answer_at_once(project):
    def hits(flow):
        ways = ("hybrid", "dense", "keyword")
        return [[m.id for m in flow.search("pine", top_k=3, retrieval=r)[0].matches] for r in ways]

    with (
        Flow.load(project.index_flow, project.workspace, {"SHARDS": 4}) as writing,
        Flow.load(project.query_flow, project.workspace) as reading,
    ):
        assert hits(reading) == [[]] * 3
        writing.index(docs(["lone pine"]))
        assert hits(reading) == [["0"]] * 3
    with testing.load_flow(project.query_flow, project.workspace) as reading:
        assert hits(reading) == [["0"]] * 3


@pytest.mark.parametrize(
    "by_shard", [[[0.9, 0.8, 0.7], [0.6, 0.2], [0.75]], [[0.2, 0.9, 0.8, 0.7, 0.6, 0.75]]]
)
def test_top_k_is_merged_across_shards(project, by_shard):
    path = lone(project, "Scores", shards=len(by_shard), **{"with": {"by_shard": by_shard}})
    with testing.load_flow(path) as flow:
        for top_k in (3, 10):
            scores = [match.score for match in flow.search("any", top_k=top_k)[0].matches]
            assert scores == [0.9, 0.8, 0.75, 0.7, 0.6, 0.2][:top_k]


@pytest.mark.parametrize("shards", [3, 1])
def test_another_shard_count_is_refused(project, shards):
    texts = [f"Note {n}." for n in range(12)]
    index(project, docs(texts))
    query = project.query_flow.read_text().replace(
        "ChunkIndexer", f"ChunkIndexer, shards: {shards}"
    )
    for path, act in [
        (project.write("other.yml", query), lambda flow: flow.search("note")),
        (project.index_flow, lambda flow: flow.index(docs(["New."]))),
        (project.index_flow, lambda flow: flow.delete(["0"])),
    ]:
        with (
            pytest.raises(WorkspaceError, match=f"has 2 shards.*asks for {shards}. Set"),
            Flow.load(path, project.workspace, {"SHARDS": shards}, lazy=True) as flow,
        ):
            act(flow)
    assert list(stored(project.workspace).values()) == texts


@pytest.mark.parametrize("operation", ["index", "map"])
def test_reading_pauses_at_the_byte_budget(project, operation):
    path = lone(project, "SlowEncoder", {"prefetch": 100, "prefetch_bytes": "20MB"})
    ahead = []

    def source():
        for number in range(30):
            ahead.append(number - flow.stats["misfit"].done)
            yield Document(id=number, text="x" * (30_000_000 if number == 15 else 5_000_000))

    with Flow.load(path, project.workspace) as flow:
        if operation == "index":
            assert flow.index(source()).indexed == 30
        else:
            assert sum(1 for _ in flow.map(source())) == 30
    assert max(ahead) <= 4


def test_writes_to_one_id_apply_in_order_past_a_slow_replica(project):
    def write(id, text=None):
        return Write(Document(id=id, text=text or ""), "index" if text else "delete")

    writes = [
        *(write("n1", "wait draft"), write("n1", "final")),
        *(write("n2", "wait draft"), write("n2")),
        *(write("n3", "first"), write("n3", "wait second"), write("n3", "first")),
    ]
    with Flow.load(indexing(project, replicas=2), project.workspace) as flow:
        flow.write(writes, request_size=1)
    assert stored(project.workspace) == {"n1": "final", "n3": "first"}


def test_deletes_and_shorter_updates_leave_no_old_chunk(project):
    texts = {"trip": "Pack tent. Buy rope. Check map.", "menu": "Leek soup. Rye bread. Fig tart."}
    index(project, [Document(id=id, text=text) for id, text in (texts | {"x": "Other."}).items()])
    with Flow.load(project.index_flow, project.workspace) as flow:
        assert flow.delete(["trip"]).deleted == 1
        assert flow.index([Document(id="menu", text="Bean soup.")]).indexed == 1
    assert stored(project.workspace) == {"x": "Other.", "menu": "Bean soup."}
    matches = search(project, "fig tart rope")
    assert {chunk.text for match in matches for chunk in match.chunks} == {"Other.", "Bean soup."}
    assert search(project, "fig tart rope", retrieval="keyword") == []


@pytest.mark.parametrize("other", ['HashEncoder", with: {seed: 1}', 'Twin"'])
def test_another_encoder_of_the_same_width_is_refused(project, other):
    index(project, docs(["Ash."]))
    twin = project.write("twin.py", PODS.read_text() + "\nclass Twin(HashEncoder): ...\n")
    file = twin if "Twin" in other else PODS
    for path in (project.query_flow, project.index_flow):
        changed = path.read_text().replace(f'{PODS}:HashEncoder"', f"{file}:{other}")
        with pytest.raises(WorkspaceError, match=r"from HashEncoder\(.*seed=0.*is (Twin|.*seed=1)"):
            index(project, docs(["Elm."]), project.write("other.yml", changed))
    assert stored(project.workspace) == {"0": "Ash."}
