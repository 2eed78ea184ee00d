import pytest

from flowrt import Document, Flow
from flowrt.store import hints
from support import Project

DOCS = [
    Document(
        id="a", text="Red tent.", tags={"team": "shop", "price": 5, "maker": {"city": "Oslo"}}
    ),
    Document(id="b", text="Pay rise.", tags={"team": "staff", "salary": 9}),
    Document(id="c", text="Gone.", tags={"vanished": 1}),
]


@pytest.fixture(scope="module")
def workspace(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("hints"))
    with Flow.load(project.index_flow, project.workspace) as flow:
        flow.index(DOCS)
        flow.delete("c")
    return project.workspace


@pytest.fixture
def flow(workspace):
    with Flow.load(workspace.with_name("query.yml"), workspace) as flow:
        yield flow


def test_python_logs_the_nearest_tag_or_all_of_them(flow, caplog):
    flow.search("tent", filter={"$or": [{"prise": 5}, {"maker": {"citty": "Oslo"}}]})
    flow.search("tent", sort="-vanished")
    flow.facets("tent", ["team", "salery"])
    assert [each.removeprefix("note: no document has the tag ") for each in caplog.messages] == [
        "`prise`. Did you mean `price`?",
        "`maker.citty`. Did you mean `maker.city`?",
        "`vanished`. The tags are: maker, maker.city, price, salary, team.",
        "`salery`. Did you mean `salary`?",
    ]


def test_a_hint_is_logged_once(flow, caplog):
    flow.search("tent", filter={"prise": 5})
    flow.facets("tent", ["team"], filter={"prise": 5})
    assert len(caplog.messages) == 1


def test_a_scope_hears_only_of_its_own_tags(flow, caplog):
    flow.search("tent", filter={"salery": 9})
    caplog.clear()
    for tag in ("salery", "salary"):
        flow.search("tent", filter={tag: 9}, scope={"team": "shop"})
    listed = "The tags are: maker, maker.city, price, team."
    assert [each.endswith(listed) for each in caplog.messages] == [True, True]


def test_the_workspace_is_read_only_for_a_tag_that_is_in_doubt(flow, caplog, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(hints, "Catalog", None)
        flow.search("tent", filter={"price": 5}, sort="maker.city")
        flow.search("tent", sort="price", fields=["text"])
        flow.facets("tent", ["team"])
    flow.search("tent", filter={"price": 6})
    monkeypatch.setattr(hints, "Catalog", None)
    flow.search("tent", filter={"salary": 1, "maker": {"$exists": True}})
    assert caplog.messages == []


def test_hints_are_few_and_short(flow, caplog):
    flow.search("tent", filter={f"{n}{'x' * 5000}": 1 for n in range(50)})
    assert len(caplog.messages) == hints.MAX_HINTS
    assert max(map(len, caplog.messages)) < 300
