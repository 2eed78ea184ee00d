import os

import pytest

from flowrt import UsageError
from flowrt.cli.options import query_spec

RECORDS = [
    {"id": "tea", "text": "Green tea. Hot water.", "year": 2019},
    {"id": "cake", "text": "Tea cake.", "year": 2021},
    {"id": "soup", "text": "Leek soup. Hot water.", "year": 2022},
]


@pytest.fixture
def stocked(project):
    project.run("index", "index.yml", project.records("food.jsonl", RECORDS))
    return project


def found(project, *arguments):
    [answer] = project.json("query", *arguments)["search"]["docs"]
    return [match["id"] for match in answer["matches"]]


def test_query_by_text_file_or_stored_document(stocked):
    assert found(stocked, "green tea", "--filter", '{"year": {"$gt": 2020}}') == ["cake", "soup"]
    assert found(stocked, "--sort", "-year", "--offset", 1) == ["cake", "tea"]
    assert found(stocked, "--like", "soup", "--min-score", 0.99) == ["tea"]
    assert found(stocked, "--file", stocked.write("note.txt", "leek soup"), "--top-k", 1) == [
        "soup"
    ]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["query"], "one thing to search by"),
        (["query", "x", "--filter", "{year"], "not JSON"),
        (["query", "x", "--filter", '{"a": {"$gtt": 1}}'], "$gt"),
        (["query", "--vector", '["a"]'], "list of finite numbers"),
        (["delete"], "ids or by --filter"),
        (["delete", "--filter", "{}"], "would delete everything"),
    ],
)
def test_wrong_usage_is_refused_before_any_work(project, arguments, message):
    assert message in project.run(*arguments, status=2).stderr


def test_delete_by_filter_and_by_id(stocked):
    old = ("--filter", '{"year": {"$lt": 2022}}')
    preview = stocked.run("delete", *old, "--dry-run").stdout
    assert preview == "delete cake\ndelete tea\ndry run: 2 to delete\n"
    assert stocked.json("delete", *old)["deleted"] == 2
    assert found(stocked, "tea") == ["soup"]
    done = stocked.run("delete", "soup", "tea")
    assert "1 deleted" in done.stdout
    assert "no document with the id 'tea'" in done.stderr
    assert stocked.json("status")["chunks"] == 0


def test_another_users_flow_runs_only_when_it_is_named(project, monkeypatch):
    project.run("index", "index.yml", project.records("a.jsonl", [{"id": "a", "text": "Oak."}]))
    if os.geteuid():
        monkeypatch.setattr(os, "geteuid", lambda: 54321)
    else:
        os.chown(project.query_flow, 54321, -1)
    with pytest.raises(UsageError, match="belongs to another user"):
        query_spec(None, project.workspace, {})
    assert query_spec(str(project.query_flow), project.workspace, {}).pods
