import json

import pytest
from snapshots.states import encoded

from flowrt.store.withholding import is_secret
from support import INDEX_FLOW, PODS

KEYED = """
    from flowrt import Encoder

    class Keyed(Encoder):
        def __init__(self, api_key: str, server: str, headers: dict[str, str]):
            pass

        def encode(self, docs, queries):
            with open("encoded.log", "a") as log:
                log.writelines(f"{doc.text}\\n" for doc in docs)
            return [[1, len(doc.text)] for doc in docs]
"""
POD = """keyed.py:Keyed", with: {api_key: "${API_KEY:-none}", server: "${SERVER:-}",
    headers: {Authorization: Bearer sesame-3}}"""
SETTINGS = "--set", "API_KEY=sesame-1", "--set", "SERVER=db://me:sesame-2@host"


def test_no_secret_reaches_a_workspace_or_a_snapshot(project):
    project.write("keyed.py", KEYED)
    flow = project.write("index.yml", INDEX_FLOW.replace(f'{PODS}:HashEncoder"', POD))
    rows = project.records("rows.jsonl", [{"id": "a", "text": "oil."}])
    project.run("index", flow, rows, *SETTINGS)
    # As an earlier release wrote it.
    fields = json.loads((path := project.workspace / "manifest.json").read_text())
    assert "sesame" not in path.read_text()
    fields["encoders"][0]["api_key"] = "sesame-1"
    fields["variables"]["SERVER"] = "db://me:sesame-2@host"
    path.write_text(json.dumps(fields))
    project.run("snapshot", "snapshot")
    assert "sesame" not in (project.folder / "snapshot/snapshot.json").read_text()

    encoded(project)
    other = project.write("other.yml", flow.read_text().replace("chunk_seg", "renamed"))
    project.run("reindex", "snapshot", other, *SETTINGS, "-w", "new")
    assert not encoded(project)
    project.records("rows.jsonl", [{"id": "b", "text": "gas."}])
    project.run("index", flow, rows, *SETTINGS)
    # The flow's defaults would do, and would be wrong.
    for command in (["cutover", "new"], ["retry"], ["delete", "a"]):
        assert "--set API_KEY=... --set SERVER=..." in project.run(*command, status=2).stderr
    assert project.json("cutover", "new", *SETTINGS)["indexed"] == 1
    said = project.run(
        "index", other, rows, *SETTINGS, "--set", "API_KEY=sesame-4", status=2
    ).stderr
    assert "--set API_KEY=..." in said and "sesame" not in said


@pytest.mark.parametrize(
    ("name", "value", "expected"),
    [
        ("SOURCE", "opensearch+https://me:a/b@host/index", True),
        ("SOURCE", "https://host/file?signature=abc", True),
        ("AUTHORIZATION", "abc", True),
        ("HF_TOKEN", "abc", True),
        ("SOURCE", "s3://bucket/me@2024/*.txt", False),
        ("MAX_TOKENS", "128", False),
        ("PASSAGE_PREFIX", "passage: ", False),
        ("AUTHOR", "me", False),
    ],
)
def test_what_counts_as_a_secret(name, value, expected):
    assert is_secret(name, value) == expected
