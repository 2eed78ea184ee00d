"""Signals and kills. The `project` fixture fails any test that leaves a process behind."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from faults.flows import acted, docs, heal, index, indexing, lone, records, search, stored

from flowrt import Document, Flow
from flowrt.verify import verify
from support import wait_until


def start_and_await_the_misfit(project, flow, texts):
    process = project.start("index", flow, records(project, texts), "--json")
    wait_until(lambda: acted(project))
    return process


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_the_first_signal_lets_work_in_flight_finish(project, launcher, number):
    flow = indexing(project, settings={"prefetch": 2, "request_size": 1})
    process = start_and_await_the_misfit(project, flow, ["wait"] * 1000)
    process.send_signal(number)
    output, errors = process.communicate()
    assert (process.returncode, errors) == (130, "interrupted\n")
    assert 0 < json.loads(output)["indexed"] == len(stored(project.workspace)) < 1000


def test_the_grace_time_ends_for_a_stuck_worker(project, no_process_left):
    process = start_and_await_the_misfit(project, lone(project, "Parent"), ["stuck"] * 5)
    process.send_signal(signal.SIGINT)
    assert process.communicate()[1] == "interrupted\n"
    assert process.returncode == 130 and not no_process_left()


def test_the_second_signal_waits_for_nothing(project, launcher):
    script = "import flowrt.runtime.index_run as m, flowrt.cli; m.GRACE_SECONDS = 1e4"
    arguments = ["index", lone(project, "Parent", timeout=-1), records(project, ["stuck"] * 5)]
    command = [sys.executable, "-c", f"{script}; flowrt.cli.main()", *arguments]
    process = subprocess.Popen(command, cwd=project.folder)
    wait_until(lambda: acted(project))
    while process.poll() is None:
        process.send_signal(signal.SIGINT)
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(0.5)
    assert process.returncode == 130


@pytest.mark.parametrize(("name", "victims"), [("Parent", 1), ("Misfit", 2), ("Misfit", None)])
def test_a_killed_run_leaves_nothing_and_resumes(project, no_process_left, name, victims):
    """The victims are the gateway, then the fork server, then the workers."""
    texts = [f"Note {n}. More on {n}." for n in range(20)]
    texts[10] = "stuck at the eleventh."
    flow = indexing(project, name, {"prefetch": 1, "request_size": 1}, replicas=2)
    process = start_and_await_the_misfit(project, flow, texts)
    gateway = psutil.Process(process.pid)
    family = [gateway, *gateway.children(), *gateway.children()[0].children()][:victims]
    for each in family:
        each.suspend()
    for each in family:
        with contextlib.suppress(psutil.NoSuchProcess):
            each.kill()
    process.communicate()
    wait_until(lambda: not no_process_left())
    assert list(stored(project.workspace).values()) == texts[:10]
    assert len(search(project, "note", top_k=20)) == 10
    heal(project)
    summary = project.json("index", flow, "in.jsonl")
    assert (summary["unchanged"], summary["indexed"]) == (10, 10)
    assert summary["pods"]["encode"]["done"] == 10
    assert list(stored(project.workspace).values()) == texts
    assert verify(project.workspace).problems == []


def test_a_pause_of_the_whole_run_times_nothing_out(project):
    flow = lone(project, settings={"request_size": 1}, timeout=4)
    process = start_and_await_the_misfit(project, flow, ["wait"] * 4)
    gateway = psutil.Process(process.pid)
    family = [gateway, *gateway.children(recursive=True)]
    for each in family:
        each.suspend()
    time.sleep(4.5)
    for each in family:
        each.resume()
        time.sleep(0.05)
    assert json.loads(process.communicate()[0])["pods"]["misfit"]["restarts"] == 0


def test_a_serving_flow_outlives_its_workers_and_fork_server(project, no_process_left):
    index(project, docs(["Ash.", "Elm.", "Oak."]))
    with Flow.load(project.query_flow, project.workspace) as flow:
        [server] = [each for each in no_process_left() if each.ppid() == os.getpid()]
        for victim in [*server.children(), server]:
            victim.kill()
            assert flow.search("elm")[0].matches[0].id == "1"


FORKING_SCRIPT = """
    import multiprocessing, os, time
    from flowrt import Document, Flow

    with Flow.load("index.yml") as flow:
        if not os.fork():
            raise SystemExit
        os.wait()
        assert flow.index([Document(id="a", text="Ash.")]).indexed == 1
        child = multiprocessing.get_context("fork").Process(target=time.sleep, args=[1000])
        child.start()
        print(child.pid, flush=True)
        time.sleep(1000)
"""


def test_a_scripts_forked_child_keeps_neither_workers_nor_the_lock(project, no_process_left):
    command = [sys.executable, project.write("script.py", FORKING_SCRIPT)]
    with subprocess.Popen(command, cwd=project.folder, stdout=subprocess.PIPE) as process:
        child = psutil.Process(int(process.stdout.readline()))
        process.kill()
    wait_until(lambda: no_process_left() == [child])
    assert index(project, docs(["Elm."])).indexed == 1
    child.kill()
    assert stored(project.workspace) == {"a": "Ash.", "0": "Elm."}


def test_eight_flows_start_at_once(project):
    path = project.write("one.yml", project.index_flow.read_text().replace(":-2", ":-1"))

    def run(number):
        with Flow.load(path, project.folder / f"ws{number}") as flow:
            flow.index([Document(id=number, text="Mine.")])
        return stored(project.folder / f"ws{number}")

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(run, range(8))) == [{str(n): "Mine."} for n in range(8)]
