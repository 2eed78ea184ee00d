"""The manual says what the product does."""

import contextlib
import json
import re
import shlex
import shutil
import sqlite3
import subprocess
import sys

import click
import jsonschema_rs
import manual
import pytest
import yaml

from flowrt.errors import FlowError
from support import ROOT, Project

DOCS = ROOT / "docs"
every_page = pytest.mark.parametrize(
    "page", [ROOT / "README.md", *sorted(DOCS.glob("*.md"))], ids=lambda page: page.name
)


@pytest.fixture(scope="session")
def furnished(tmp_path_factory):
    manual.furnish(project := Project(tmp_path_factory.mktemp("furnished")))
    return project.folder


def executors_md(printed, folder):
    *_, rehearsal, _, program = printed
    assert [json.loads(line)["text"] for line in rehearsal.splitlines()] == ["HELLO?", "GOODBYE?"]
    assert program == "ANYONE THERE?\n1 indexed\n"
    with contextlib.closing(sqlite3.connect(folder / "notes.db")) as db:
        assert dict(db.execute("SELECT * FROM notes")) == {"a": "HELLO?", "c": "AGAIN?"}


def http_md(printed, folder):
    """The replies on the page have the fields of the real ones."""
    shown = [each.text for each in manual.blocks_of(DOCS / "http.md") if each.language == "json"]
    assert [shape(json.loads(each)) for each in shown] == [
        shape(json.loads(each)) for each in printed[:2]
    ]


def shape(value):
    if isinstance(value, dict):
        return {key: shape(each) for key, each in value.items() if key != "tags"}
    return shape(value[0]) if isinstance(value, list) else type(value)


# What a page says that its examples give, besides that they succeed.
OUTCOMES = {"executors.md": executors_md, "http.md": http_md}


@every_page
def test_the_examples_work_as_written(page, project, furnished):
    shutil.copytree(furnished, project.folder, dirs_exist_ok=True)
    # Other pages build on this one's files.
    for block in manual.blocks_of(DOCS / "executors.md"):
        if block.name.endswith(".py"):
            project.write(block.name, block.text)
    with manual.Reader(project) as reader:
        reader.follow(page)
    if outcome := OUTCOMES.get(page.name):
        outcome(reader.printed, project.folder)


@every_page
def test_the_commands_and_options_in_sentences_exist(page):
    for mention in re.findall(r"`flowrt ([a-z][^`]*)`", page.read_text()):
        manual.check_command(shlex.split(mention), whole=False)


@pytest.mark.parametrize(
    "example",
    [
        "sh\nflowrt query oil --topk 3",
        "sh\nflowrt index flows/index.yml absent",
        "sh\npip install '.[visoin]'",
        "yaml\n  - {name: split, uses: TextSegmenter, shrads: 2}",
        "json\n{'id': 1}",
        "python\nFlow.open('flows/index.yml')",
    ],
)
def test_a_wrong_example_is_noticed(example, project, furnished):
    shutil.copytree(furnished, project.folder, dirs_exist_ok=True)
    with pytest.raises((AssertionError, ValueError, FlowError, click.UsageError)):
        manual.Reader(project).follow(project.write("page.md", f"```{example}\n```"))


def test_the_reference_pages_are_current(tmp_path):
    subprocess.run([sys.executable, ROOT / "scripts/write_reference.py", tmp_path], check=True)
    written = {page.name: page.read_text() for page in tmp_path.iterdir()}
    assert len(written) == 3
    assert written == {name: (DOCS / name).read_text() for name in written}


@every_page
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\(([^)#:]+)(?:#[^)]*)?\)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_json_schema_takes_the_shipped_flows_and_no_typo(project):
    validator = jsonschema_rs.validator_for(json.loads(project.run("schema").stdout))
    for name in ("index.yml", "query.yml"):
        validator.validate(yaml.safe_load((ROOT / "flows" / name).read_text().replace("!Flow", "")))
    assert not validator.is_valid({"pods": [{"shrads": 2}]})
