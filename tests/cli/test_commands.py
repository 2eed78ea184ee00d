"""The commands, as a user runs them."""

import json
import os
import subprocess
import sys

import pytest

from flowrt.cli import main
from support import PODS

NOTES = [
    {"id": "oil", "title": "Crude", "text": "Oil prices rose. Traders cheered.", "year": 2020},
    {"id": "tea", "text": "Green tea is calming."},
    {"id": 7, "text": "Seven swans swim."},
]


@pytest.fixture
def indexed(project):
    project.run("index", "index.yml", project.records("notes.jsonl", NOTES))
    return project


def test_init_copies_the_flows_and_never_overwrites(project):
    project.write("flows/index.yml", "mine")
    project.run("init")
    assert (project.folder / "flows/index.yml").read_text() == "mine"
    assert project.json("check", "flows/query.yml")["ok"]


def test_check_lists_mistakes_with_status_2(project):
    project.write("bad.yml", "pods:\n  - shrads: 2\n    pooling: all\n")
    errors = project.run("check", "bad.yml", status=2).stderr
    assert "bad.yml:2: unknown key `shrads`" in errors
    assert "bad.yml:3: unknown key `pooling`" in errors
    assert not project.workspace.exists()


def test_graph_draws_the_fork_and_the_join(project):
    lines = project.run("graph", "index.yml").stdout.splitlines()
    assert lines[1] == "├─╮"
    assert lines[-2:] == ["├─╯", "●    join       join"]
    assert "n4 --> n5" in project.run("graph", "index.yml", "--mermaid").stdout


def test_a_second_run_changes_nothing_and_status_adds_up(indexed):
    summary = indexed.json("index", "index.yml", "notes.jsonl")
    assert (summary["indexed"], summary["unchanged"], summary["failed"]) == (0, 3, 0)
    status = indexed.json("status")
    assert [status[key] for key in ("documents", "chunks", "failed", "shards")] == [3, 4, 0, 2]
    assert "3 documents, 4 chunks" in indexed.run("status").stdout


def test_query_show_and_export(indexed):
    best = indexed.json("query", "oil prices", "--top-k", 1)["search"]["docs"][0]["matches"]
    assert [(match["id"], match["tags"]["year"]) for match in best] == [("oil", 2020)]
    assert "Green tea is calming." in indexed.run("query", "green tea").stdout.splitlines()[1]
    assert len(indexed.json("show", "oil")["chunks"]) == 2
    assert "no document with the id 'gas'" in indexed.run("show", "gas", status=2).stderr
    exported = {row["id"]: row for row in indexed.json_lines("export")}
    assert exported.keys() == {"oil", "tea", "7"}
    assert exported["tea"] == {
        "collection": "default",
        "id": "tea",
        "text": "Green tea is calming.",
        "uri": "",
        "tags": {},
    }


def test_a_malformed_line_fails_alone_by_file_and_line(project):
    project.write(
        "mixed.jsonl", '{"id": "a", "text": "One."}\n{"id": \n{"id": "b", "text": "Two."}\n'
    )
    done = project.run("index", "index.yml", "mixed.jsonl", "--json", status=3)
    assert "mixed.jsonl:2" in done.stderr
    assert [json.loads(done.stdout)[key] for key in ("indexed", "failed")] == [2, 1]


def test_run_streams_from_standard_input_and_stores_nothing(project):
    lines = "".join(json.dumps(note) + "\n" for note in NOTES)
    docs = project.json_lines("run", "index.yml", "-", "--limit", 2, input=lines)
    assert [doc["id"] for doc in docs] == ["oil", "tea"]
    assert len(docs[1]["chunks"][0]["embedding"]) == 32
    early = project.json_lines("run", "index.yml", "-", "--until", "chunk_seg", input=lines)
    assert "embedding" not in early[0]["chunks"][0]
    assert not project.workspace.exists()


def test_verbose_logs_the_route(project):
    notes = project.records("notes.jsonl", NOTES)
    log = project.run("index", "index.yml", notes, "-v").stderr
    assert "gateway▸chunk_seg▸encode▸chunk_idx-head▸chunk_idx-" in log


def test_eval_scores_a_beir_folder(indexed):
    queries = [{"_id": "q1", "text": "green tea"}, {"_id": "q2", "text": "oil prices"}]
    indexed.records("beir/queries.jsonl", queries)
    indexed.write("beir/qrels/test.tsv", "query-id\tcorpus-id\tscore\nq1\ttea\t1\nq2\tgone\t1\n")
    scores = indexed.json("eval", "beir")
    assert (scores["ndcg@10"], scores["recall@100"], scores["queries"]) == (0.5, 0.5, 2)


@pytest.mark.parametrize("command", [["status"], ["query", "x"], ["search"], ["export"]])
def test_a_missing_workspace_is_one_message(project, command):
    error = project.run(*command, status=2).stderr
    assert error.startswith("error: there is no workspace at")
    assert len(error.splitlines()) == 1


def test_another_encoder_is_refused_by_name(indexed):
    same = f'uses: "{PODS}:HashEncoder"'
    other = indexed.query_flow.read_text().replace(same, same + ", with: {seed: 1}")
    error = indexed.run("query", "tea", "--flow", indexed.write("q.yml", other), status=2).stderr
    assert "seed=0" in error
    assert "seed=1" in error


def test_a_model_that_cannot_be_fetched_is_one_message_and_binds_nobody(project):
    project.run("init")
    notes = project.records("notes.jsonl", NOTES)
    arguments = ("index", "flows/index.yml", notes)
    offline = os.environ | {"HF_HUB_OFFLINE": "1"}
    error = project.run(*arguments, "--set", "MODEL=no/such", status=1, env=offline).stderr
    assert error.count("cannot fetch the model no/such") == 1
    assert "Traceback" not in error
    assert project.json(*arguments)["indexed"] == 3


def test_help_imports_no_heavy_library():
    command = [sys.executable, "-X", "importtime", "-m", "flowrt", "--help"]
    report = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    imported = {line.rpartition("|")[2].strip() for line in report.splitlines()}
    assert "click" in imported
    assert not imported & {"numpy", "pydantic", "zmq", "rich", "yaml", "fastapi"}


def test_help_lists_each_command_on_one_line(project):
    lines = project.run("--help").stdout.splitlines()
    for name, command in main.commands.items():
        summary = command.help.splitlines()[0]
        assert [name, summary] in [line.split(None, 1) for line in lines]


@pytest.mark.parametrize("words", [["serch"], ["-w", "x"], ["index"], ["query", "--top-k", 0]])
def test_wrong_usage_reads_like_any_other_error(project, words):
    error, advice = project.run(*words, status=2).stderr.splitlines()
    assert error.startswith("error: ")
    assert advice.endswith(" --help`.")


@pytest.mark.parametrize("words", [["export"], ["status"], ["status", "--json"], ["show", "tea"]])
def test_a_closed_pipe_is_no_error_but_a_full_disk_is(indexed, words):
    buffered = {name: value for name, value in os.environ.items() if name != "PYTHONUNBUFFERED"}
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer) as closed, open("/dev/full", "w") as full:
        ends = [indexed.start(*words, stdout=file, env=buffered) for file in (closed, full)]
    errors = [each.communicate()[1] for each in ends]
    assert errors == ["", "error: [Errno 28] No space left on device\n"]
    assert [each.returncode for each in ends] == [0, 1]


@pytest.mark.parametrize("more", [[], ["--json"], ["-v"]])
def test_a_run_that_nobody_listens_to_finishes_and_tells_of_its_failures(project, more):
    project.write("notes/broken.pdf", "no PDF")
    project.write("notes/plan.md", "Plant oaks.")
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer) as closed:
        run = project.start("index", "index.yml", "notes", *more, stdout=closed, stderr=closed)
    assert run.wait() == 3
    assert project.json("status")["documents"] == 1


def test_sql_rows_too_wide_for_a_terminal_come_as_blocks(indexed):
    terminal = os.environ | {"TTY_COMPATIBLE": "1", "TERM": "xterm", "COLUMNS": "30"}
    query = "SELECT id, text AS a, text AS b, text AS c FROM documents WHERE id = 'tea'"
    assert indexed.run("sql", query, env=terminal).stdout.startswith("id  tea\na   ")
    assert indexed.run("sql", query).stdout.split()[:4] == ["id", "a", "b", "c"]
