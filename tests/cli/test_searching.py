import pytest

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
    ],
)
def test_wrong_usage_is_refused_before_any_work(project, arguments, message):
    assert message in project.run(*arguments, status=2).stderr


def test_delete_by_filter_and_by_id(stocked):
    assert "would delete everything" in stocked.run("delete", "--filter", "{}", status=2).stderr
    misspelt = stocked.run("delete", "--filter", '{"yaer": 2019}')
    assert misspelt.stdout == "nothing to delete\n"
    assert "Did you mean `year`?" in misspelt.stderr
    old = ("--filter", '{"year": {"$lt": 2022}}')
    preview = stocked.run("delete", *old, "--dry-run").stdout
    assert preview == "delete cake\ndelete tea\ndry run: 2 to delete\n"
    assert stocked.json("delete", *old)["deleted"] == 2
    assert found(stocked, "tea") == ["soup"]
    done = stocked.run("delete", "soup", "tea")
    assert "1 deleted" in done.stdout
    assert "no document with the id 'tea'" in done.stderr
    assert stocked.json("status")["chunks"] == 0


def test_only_an_empty_filter_that_is_typed_out_empties_a_collection(stocked):
    slip = stocked.run("delete", "--filter", '{"yaer": {"$ne": 2019}}', status=2)
    assert "no document has the tag `yaer`" in slip.stderr
    assert stocked.json("delete", "--filter", "{}", "--collection", "other")["deleted"] == 0
    assert stocked.json("delete", "--filter", "{}", "--collection", "default")["deleted"] == 3


def test_a_query_shows_the_tags_that_it_sorts_by_picks_or_counts(stocked):
    shown = stocked.run("query", "--sort", "-year", "--top-k", 1).stdout.splitlines()
    assert [line.strip() for line in shown[1:]] == ["year: 2022", "Leek soup. Hot water."]
    shown = stocked.run("query", "leek", "--field", "tags.year", "--top-k", 1).stdout.splitlines()
    assert [line.strip() for line in shown[1:]] == ["year: 2022"]
    counted = ("query", "water", "--retrieval", "keyword", "--facet", "year")
    assert stocked.run(*counted).stdout.endswith("year: 2019 (1), 2022 (1)\n")
    [answer] = stocked.json(*counted)["search"]["docs"]
    assert answer["facets"] == {"year": [{"value": year, "count": 1} for year in (2019, 2022)]}
