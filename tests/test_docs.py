"""The manual says what the product does."""

import contextlib
import json
import re
import shlex
import sqlite3
import subprocess
import sys

import jsonschema_rs
import pytest
import yaml

from flowrt.spec.loader import load_spec
from support import ROOT

DOCS = ROOT / "docs"


def test_the_executor_page_runs_as_written(project):
    page = (DOCS / "executors.md").read_text()
    for name, code in re.findall(r"`([\w.]+)`:\n\n```\w+\n(.*?)```", page, re.DOTALL):
        project.write(name, code)
    commands = re.findall(r"^flowrt (.*)", page, re.MULTILINE)
    rehearsal, _ = (project.run(*shlex.split(line, comments=True)).stdout for line in commands)
    assert [json.loads(line)["text"] for line in rehearsal.splitlines()] == ["HELLO?", "GOODBYE?"]
    script = subprocess.check_output([sys.executable, "main.py"], cwd=project.folder, text=True)
    assert script == "ANYONE THERE?\n1 indexed\n"
    with contextlib.closing(sqlite3.connect(project.folder / "notes.db")) as db:
        assert dict(db.execute("SELECT * FROM notes")) == {"a": "HELLO?", "c": "AGAIN?"}


def test_the_flow_on_the_flows_page_loads(project):
    text = re.search(r"```yaml\n(.*?)```", (DOCS / "flows.md").read_text(), re.DOTALL)[1]
    assert len(load_spec(project.write("flow.yml", text)).pods) == 5


def test_the_reference_pages_are_current(tmp_path):
    subprocess.run([sys.executable, ROOT / "scripts/write_reference.py", tmp_path], check=True)
    written = {page.name: page.read_text() for page in tmp_path.iterdir()}
    assert len(written) == 3
    assert written == {name: (DOCS / name).read_text() for name in written}


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *sorted(DOCS.glob("*.md"))], ids=lambda page: page.name
)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\(([^)#:]+)(?:#[^)]*)?\)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_json_schema_takes_the_shipped_flows_and_no_typo(project):
    validator = jsonschema_rs.validator_for(json.loads(project.run("schema").stdout))
    for name in ("index.yml", "query.yml"):
        validator.validate(yaml.safe_load((ROOT / "flows" / name).read_text().replace("!Flow", "")))
    assert not validator.is_valid({"pods": [{"shrads": 2}]})
