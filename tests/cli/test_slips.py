"""A new user's usual slips are pointed out, and none passes in silence."""

import pytest

from flowrt import Executor, testing
from flowrt.errors import FlowError
from flowrt.spec.loader import load_spec


class Upper(Executor):
    def process(self, doc):
        doc.text = doc.text.upper()


def test_a_query_needs_no_quotes_and_a_misspelt_tag_is_named(project):
    rows = [{"id": "a", "text": "Red tent.", "Price": 5}, {"id": "b", "text": "Blue stove."}]
    project.run("index", "index.yml", project.records("shop.jsonl", rows))
    found = project.run("query", "blue", "stove", "--top-k", 1, "--sort", "colour")
    assert found.stderr == "note: no document has the tag `colour`. The tags are: Price.\n"
    assert "Blue stove" in project.run("query", "blue", "stove", "--top-k", 1).stdout
    for option in (
        ["--filter", '{"$or": [{"price": {"$lt": 9}}]}'],
        ["--sort", "-price"],
        ["tent", "--facet", "price"],
    ):
        assert "`price`. Did you mean `Price`?" in project.run("query", *option).stderr
    assert project.run("query", "--filter", '{"Price": 6}').stderr == ""


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("def proces(self, doc): ...", "defines `proces`.*Did you mean `process`"),
        ("def craft(self, doc): ...", "defines `craft`.*The choices are"),
        ("def encode(self, docs, queries): ...", "Subclass `Encoder`"),
        ("def process(self, doc): yield doc", "must not yield"),
    ],
)
def test_an_executor_whose_code_would_never_run_is_refused(project, body, expected):
    project.write("mine.py", f"from flowrt import Executor\nclass Mine(Executor):\n    {body}")
    with pytest.raises(FlowError, match=expected):
        load_spec(project.write("flow.yml", "pods: [{name: mine, uses: 'mine.py:Mine'}]"))


def test_the_test_kit_refuses_a_class_or_a_lone_text():
    with pytest.raises(TypeError, match=r"such as Upper\(\)"):
        testing.run(Upper, ["hello"])
    with pytest.raises(TypeError, match="pass a list"):
        testing.run(Upper(), "hello")


def test_a_variable_that_built_the_workspace_is_asked_for_again(project):
    project.run(
        "index", "index.yml", project.records("a.jsonl", [{"text": "A"}]), "--set", "SHARDS=3"
    )
    assert (
        "built with `--set SHARDS=3`"
        in project.run("index", "index.yml", "a.jsonl", status=2).stderr
    )


def test_a_misspelt_variable_a_folder_for_a_flow_and_half_an_id_are_named(project):
    assert "Did you mean `SHARDS`?" in project.run("check", "index.yml", "--set", "SHRADS=3").stderr
    assert project.run("check", "index.yml", "--set", "FOR_QUERIES=3").stderr == ""
    note = project.write("notes/plan.md", "Plant oaks.")
    assert "Name a flow first" in project.run("index", "notes", status=2).stderr
    project.run("index", "index.yml", "notes")
    assert f"Did you mean '{note}'?" in project.run("show", "plan.md", status=2).stderr
