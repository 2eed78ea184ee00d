"""Executors that raise, crash, hang, print and fork."""

import json

import pytest
from faults.flows import acted, docs, heal, index, indexing, lone, records, stored

from flowrt import Document, DocumentError, Flow, Query, RunError

pytestmark = pytest.mark.usefixtures("launcher")


@pytest.mark.parametrize("name", ["Misfit", "BatchMisfit", "AsyncMisfit"])
def test_only_the_guilty_documents_fail(project, name):
    reasons = {
        "raise": "ValueError: no good (misfits.py:",
        "corrupt": "it is corrupt",
        "exit": "exited with status 7",
        "sys.exit": "exited with status 0",
        "segfault": "Segmentation fault",
        "killed": "out of memory?",
    }
    texts = [text for act in reasons for text in (*["fine"] * 20, act)]
    report = index(project, docs(texts), indexing(project, name, replicas=2))
    assert (report.indexed, report.failed) == (120, 6)
    for id, pod, error, _ in report.failures:
        assert pod == "misfit" and reasons[texts[int(id)]] in error
    assert list(stored(project.workspace).values()) == ["fine"] * 120


@pytest.mark.parametrize("act", ["raise", "exit"])
def test_map_raises_in_the_failed_documents_turn(project, act):
    with Flow.load(lone(project), project.workspace) as flow:
        results = flow.map(docs(["one", act, "three"]))
        assert next(results).text == "one"
        with pytest.raises(DocumentError, match="'1' failed in misfit"):
            next(results)
        assert [doc.text for doc in flow.map(docs(["four"]))] == ["four"]


def test_a_hung_file_times_out_by_name(project):
    for number, text in enumerate(["one", "two", "sleep", "four", "five"]):
        project.write(f"notes/{number}.txt", text)
    done = project.run("index", indexing(project, timeout=2), "notes", status=3)
    assert "2.txt: in misfit: the worker timed out after 2 s" in done.stderr
    assert sorted(stored(project.workspace).values()) == ["five", "four", "one", "two"]


@pytest.mark.parametrize(
    ("act", "keys", "reason"),
    [
        ("stuck", {"timeout": 1}, "timed out"),
        ("frozen", {"timeout": 1}, "timed out"),
        ("hog", {"memory_limit": "200MB"}, "`memory_limit` of 200 MB"),
    ],
)
def test_a_worker_past_its_limit_is_replaced(project, act, keys, reason):
    report = index(project, docs([act, "fine", "fine"]), lone(project, **keys))
    assert report.indexed == 2
    assert report.failures[0].id == "0" and reason in report.failures[0].error


@pytest.mark.parametrize(
    ("act", "keys", "said"),
    [
        ("raise", {}, "ValueError: no good"),
        ("exit", {}, "status 7\nIts last output:\nloading the model"),
        ("stuck", {"timeout_ready": 1000}, "not ready after 1 s"),
    ],
)
def test_a_worker_that_cannot_start_ends_the_run(project, act, keys, said):
    flow = lone(project, "Stillborn", **{"with": {"act": act}}, **keys)
    with pytest.raises(RunError, match="misfit cannot start") as caught:
        index(project, docs(["one"]), flow)
    assert said in str(caught.value)


def test_a_worker_that_dies_on_any_input_ends_the_run(project):
    with pytest.raises(RunError, match=r"(?s)misfit keeps dying.*last output.*misfits.py"):
        index(project, docs(["segfault"] * 500), lone(project))
    assert len(acted(project)) == 20


def test_a_run_of_crashing_documents_does_not_end_the_run_or_the_next(project):
    texts = ["exit"] * 15 + ["fine"] * 85
    first = index(project, docs(texts), lone(project))
    assert (first.failed, first.indexed) == (15, 85)
    second = index(project, docs(texts), lone(project))
    assert (second.failed, second.unchanged) == (15, 85)


def test_queries_that_crash_a_worker_never_end_the_flow(project):
    with Flow.load(lone(project), project.workspace) as flow:
        for _ in range(12):
            with pytest.raises(DocumentError, match="status 7"):
                flow.search("exit")
        assert flow.search("fine")[0].text == "fine"


def test_a_transient_error_is_tried_again(project):
    report = index(project, docs("abc"), lone(project, "Flaky", **{"with": {"refusals": 2}}))
    assert (report.indexed, report.pods["misfit"].retried) == (3, 6)


@pytest.mark.parametrize("name", ["Misfit", "BatchMisfit"])
def test_retries_are_bounded_and_fail_only_the_guilty(project, name):
    report = index(project, docs(["one", "busy", "three"]), lone(project, name, retries=1))
    assert report.indexed == 2
    assert report.failures[0][:3] == ("1", "misfit", "try later (tried 2 times)")


def test_the_error_budget_stops_a_run_and_a_rerun_gets_further(project):
    flow = lone(project, settings={"prefetch": 1})
    texts = ["raise"] * 350 + ["fine"] * 150
    with pytest.raises(RunError, match=r"200 of the last 200 .*no good"):
        index(project, docs(texts), flow)
    assert len(acted(project)) == 200
    report = index(project, docs(texts), flow)
    assert (report.failed, report.indexed) == (350, 150)
    heal(project)
    assert index(project, docs(texts), flow).indexed == 350


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_an_executor_may_leave_pools_and_threads_running(project, no_process_left, method):
    with Flow.load(lone(project, "Pooled", **{"with": {"method": method}})) as flow:
        assert [doc.text for doc in flow.map(docs(["ash", "elm"]))] == ["ASH", "ELM"]
    assert not no_process_left()


def test_what_an_executor_prints_goes_to_the_log_only(project):
    done = project.run("run", lone(project, "Chatty"), records(project, ["ash", "elm"]))
    assert [json.loads(line)["text"] for line in done.stdout.splitlines()] == ["ash", "elm"]
    for line in ("checking", "\ufffd\ufffd raw", "from a child"):
        assert done.stderr.count(f"[misfit] {line}\n") == 2


def test_a_callback_that_raises_harms_no_other_request(project):
    with Flow.load(lone(project), project.workspace) as flow:
        flow.submit_search([Document(text="one")], Query.checked(), lambda search: 1 / 0)
        assert flow.search("two")[0].text == "two"
