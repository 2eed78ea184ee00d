"""What a workspace remembers of a user's own encoders and stores."""

import collections

import pytest

from flowrt import Document, Flow, TransientError, WorkspaceError, codec

OWN = """
    from pathlib import Path
    from flowrt import Document, Encoder, Executor

    class Titled(Encoder):
        def encode(self, docs, queries):
            return [[1.0, len(doc.tags.get("title", ""))] for doc in docs]

    class Files(Executor):
        def __init__(self, refuses: str = ""):
            self.refuses = refuses
        def open(self, context):
            self.folder = context.folder
        def index(self, docs):
            for doc in docs:
                if doc.text == self.refuses:
                    raise ValueError("refused")
                (self.folder / doc.id).write_text(doc.text)
        def search(self, docs):
            for doc in docs:
                doc.matches = [Document(id=path.name) for path in self.folder.iterdir()]
"""


@pytest.fixture
def load(project):
    project.write("own.py", OWN)
    return lambda pods: Flow.load(project.write("flow.yml", f"pods: [{pods}]"), project.workspace)


ENCODED = "{name: encode, uses: own.py:Titled%s}, {name: chunks, uses: ChunkIndexer}"


def test_an_encoder_that_reads_tags_gets_no_other_documents_vector(load):
    with load(ENCODED % "") as flow:
        flow.index([Document(id="short", text="same", tags={"title": ""})])
        flow.index([Document(id="long", text="same", tags={"title": "a long title"})])
        (answer,) = flow.search([Document(embedding=[1, 0])], retrieval="dense")
    scores = {match.id: match.score for match in answer.chunks[0].matches}
    assert scores == pytest.approx({"short": 1, "long": 145**-0.5})


def test_an_edited_encoder_is_refused_unless_its_version_is_declared(project, load):
    docs = [Document(id="a", text="one")]
    with load(ENCODED % "") as flow:
        flow.index(docs)
    project.write("own.py", OWN.replace("(docs, queries):", "(docs, queries):  # a remark"))
    with load(ENCODED % "") as flow:
        assert not flow.index(docs).failed
    project.write("own.py", OWN.replace("1.0", "2.0"))
    with pytest.raises(WorkspaceError, match="give its pod `version: code-") as refused:
        load(ENCODED % "").__enter__()
    with load(ENCODED % (", " + str(refused.value).split("`")[1])) as flow:
        assert flow.index(docs).indexed == 1


def test_the_shard_count_of_a_users_store_is_remembered(load):
    with load("{name: files, uses: own.py:Files, shards: 2}") as flow:
        flow.index(Document(id=n, text="x") for n in range(20))
    with load("{name: files, uses: own.py:Files, read_only: true}") as flow:
        assert len(flow.search(["x"], top_k=99)[0].matches) == 20
    with pytest.raises(WorkspaceError, match=r"has 2 shards .* asks for 3"):
        load("{name: files, uses: own.py:Files, shards: 3}").__enter__()


def test_going_back_after_a_failed_update_mends_a_store_that_took_it(project, load):
    pods = "{name: a, uses: own.py:Files}, {name: b, uses: own.py:Files, with: {refuses: two}}"
    with load(pods) as flow:
        failed = [flow.index([Document(id="n", text=t)]).failed for t in ("one", "two", "one")]
    assert failed == [0, 1, 0]
    assert (project.workspace / "a-0/n").read_text() == "one"


def test_delete_keeps_the_variables_that_built_the_workspace(project):
    notes = project.records("notes.jsonl", [{"id": id, "text": "One."} for id in "ab"])
    project.run("index", "index.yml", notes, "--set", "SHARDS=3")
    for id in "ab":
        assert project.json("delete", id)["deleted"] == 1


def test_values_as_executors_really_give_them():
    pairs = collections.Counter([("a", "b")])
    assert codec.loads(codec.dumps({"pairs": pairs})) == {"pairs": pairs}
    waits = ("2", None, "Sat, 02 Jan 2027 10:00:00 GMT")
    assert [TransientError("busy", wait).retry_after for wait in waits] == [2, 0, 0]
