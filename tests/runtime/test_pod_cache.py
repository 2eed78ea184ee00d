import pytest

from flowrt import Context, Document, Executor, Flow
from flowrt.batch import Batch
from flowrt.runtime.runner import Runner


class Enrich(Executor):
    def __init__(self):
        self.seen = []

    def process(self, doc):
        self.seen.append(doc.id)
        if doc.text == "drop":
            doc.drop("unwanted")
        if doc.text == "raise":
            raise ValueError("bad")
        doc.uri = "known"
        doc.tags["label"] = "tree"
        doc.tags.pop("draft", None)
        doc.chunks.append(Document(text=doc.text, parent_id=doc.id, embedding=[1, 2]))


@pytest.fixture
def run(tmp_path):
    def run(docs, cache=("text",), fingerprint="one"):
        executor = Enrich()
        context = Context(cache=cache, cache_folder=str(tmp_path / "c"), fingerprint=fingerprint)
        runner = Runner(executor, 100, lambda: None, context)
        [part] = runner.run("process", [Batch.of(docs)])
        runner.close()
        return executor.seen, part.batch and part.batch.documents(), part.outcomes

    return run


def test_a_hit_equals_a_real_call_and_takes_nothing_else_from_the_first_document(run):
    def second():
        return Document(id="b", text="oak", mime_type="b", tags={"own": 2, "draft": True})

    tags = {"label": "tree", "private": 1, "draft": True}
    run([Document(id="a", text="oak", uri="known", mime_type="a", tags=tags)])
    seen, [cached], _ = run([second()])
    _, [real], _ = run([second()], cache=())
    assert seen == [] and cached.to_dict() == real.to_dict()
    assert cached.chunks[0].id == "b#0"


def test_equal_documents_in_one_task_cost_one_call(run):
    seen, docs, _ = run([Document(id=n, text="oak") for n in range(3)])
    assert seen == ["0"] and [doc.chunks[0].parent_id for doc in docs] == ["0", "1", "2"]


def test_drops_are_kept_but_failures_are_not(run):
    for expected in (["drop", "raise"], ["raise"]):
        seen, _, outcomes = run([Document(id=text, text=text) for text in ("drop", "raise")])
        assert seen == expected
        assert [outcomes[row].kind for row in (0, 1)] == ["dropped", "failed"]


def test_documents_without_the_field_share_nothing(run):
    tags = [{"sku": 1}, {"sku": 1}, {"sku": 2}, {}, {}]
    seen, _, _ = run([Document(id=n, tags=each) for n, each in enumerate(tags)], ["tags.sku"])
    assert seen == ["0", "2", "3", "4"]


def test_a_changed_executor_starts_afresh(run):
    run([Document(id="a", text="oak")])
    assert run([Document(id="a", text="oak")], fingerprint="two")[0] == ["a"]


def test_redo_calls_again_and_replaces_the_entry(project):
    code = """
    import uuid
    from flowrt import Executor
    class Roll(Executor):
        def process(self, doc): doc.tags["roll"] = uuid.uuid4().hex
    """
    project.write("roll.py", code)
    path = project.write(
        "f.yml", "pods: [{uses: 'roll.py:Roll', cache: text}, {uses: DocumentIndexer}]"
    )
    notes, rolls = project.write("a.txt", "oak"), []
    with Flow.load(path, project.workspace) as flow:
        for redo in (False, True, False):
            flow.sync([str(notes)], redo=redo)
            rolls += [doc.tags["roll"] for doc in flow.map([Document(text="oak")])]
    assert rolls[0] != rolls[1] == rolls[2]
