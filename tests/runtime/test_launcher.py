"""Choosing a launcher, and starting the fork server ahead of its flow."""

import os
import resource

import pytest

from flowrt import Document, Flow, FlowError, UsageError, WorkspaceError
from flowrt.runtime import fork_client
from flowrt.runtime.thread_launcher import ThreadLauncher
from support import wait_until

WHERE = """
    import os, resource
    from flowrt import Executor

    class Where(Executor):
        def process(self, doc):
            doc.tags = {"pid": os.getpid(), "cwd": os.getcwd(), "mark": os.environ.get("MARK")}
            doc.tags |= {"parent": os.getppid(), "umask": os.umask(0)}
            doc.tags["files"] = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
"""

OWN_LAUNCHER = """
    import os, queue, subprocess, sys, threading
    from flowrt.runtime.launcher import Exit, Launcher

    WORK = "from flowrt.runtime.worker import Worker; Worker({!r}, {}).run()"

    class Plain(Launcher):
        def __init__(self):
            self.address = "ipc://gateway.sock"
            self.workers, self.news, self.bell = {}, queue.SimpleQueue(), os.pipe()
        def spawn(self, worker, pool, shard):
            command = [sys.executable, "-c", WORK.format(self.address, worker)]
            self.workers[worker] = subprocess.Popen(command, env=os.environ | {"MARK": pool})
            threading.Thread(target=self.watch, args=[worker]).start()
        def watch(self, worker):
            self.news.put(Exit(worker, f"exited with status {self.workers[worker].wait()}"))
            os.write(self.bell[1], b"!")
        def kill(self, worker):
            self.workers[worker].kill()
        def fileno(self):
            return self.bell[0]
        def poll(self):
            return [self.news.get() for _ in os.read(self.bell[0], 100)]
        def close(self):
            for worker in self.workers:
                self.kill(worker)
"""


@pytest.fixture
def where(project):
    project.write("where.py", WHERE)
    project.records("in.jsonl", [{"id": "a", "text": "oak"}])
    return project.write("where.yml", "pods: [{name: here, uses: 'where.py:Where'}]")


def tags_from(flow):
    with flow:
        [doc] = flow.map([Document()])
    return doc.tags


def test_a_users_launcher_is_one_class_and_one_variable(project, where):
    project.write("own.py", OWN_LAUNCHER)
    env = os.environ | {"FLOWRT_LAUNCHER": "own:Plain", "PYTHONPATH": str(project.folder)}
    [doc] = project.json_lines("run", where, "in.jsonl", env=env)
    assert doc["tags"]["mark"] == "here"


@pytest.mark.parametrize("name", ["threads", "os:getpid", "flowrt.runtime.launcher:Launcher"])
def test_a_name_that_is_no_launcher_is_refused(project, where, name):
    done = project.run(
        "run", where, "in.jsonl", env=os.environ | {"FLOWRT_LAUNCHER": name}, status=2
    )
    assert f"FLOWRT_LAUNCHER is `{name}`" in done.stderr


def test_a_launcher_may_be_given_in_python(where):
    assert tags_from(Flow.load(where, launcher=ThreadLauncher))["pid"] == os.getpid()


def test_workers_get_the_environment_and_folder_that_hold_when_the_flow_starts(where, monkeypatch):
    flow = Flow.load(where)
    monkeypatch.setenv("MARK", "later")
    assert tags_from(flow)["mark"] == "later"
    flow = Flow.load(where)
    monkeypatch.chdir(where.parent)
    assert tags_from(flow)["cwd"] == str(where.parent)


def test_workers_get_the_umask_and_limits_that_hold_when_the_flow_starts(where, request):
    flow, umask = Flow.load(where), os.umask(0o067)
    request.addfinalizer(lambda: os.umask(umask))
    assert tags_from(flow)["umask"] == 0o067
    flow, (soft, hard) = Flow.load(where), resource.getrlimit(resource.RLIMIT_NOFILE)
    request.addfinalizer(lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard)))
    resource.setrlimit(resource.RLIMIT_NOFILE, (soft - 1, hard))
    assert tags_from(flow)["files"] == soft - 1


def test_the_early_server_is_used_if_nothing_has_changed(where):
    flow = Flow.load(where)
    [early] = fork_client._started_early
    assert tags_from(flow)["parent"] == early._server.pid


def test_a_flow_ends_an_early_server_that_it_has_no_use_for(where, no_process_left):
    flow = Flow.load(where)
    flow.close()
    assert no_process_left() == []
    with Flow.load(where, launcher=ThreadLauncher):
        assert no_process_left() == []


def test_a_flow_that_has_stopped_takes_no_lock(project):
    with Flow.load(project.index_flow, project.workspace) as stopped:
        pass
    with pytest.raises(UsageError, match="has stopped"):
        stopped.sql("SELECT 1")
    with Flow.load(project.index_flow, project.workspace) as flow:
        assert flow.index([Document(id="a", text="oak")]).indexed == 1


def test_a_flow_that_never_starts_leaves_no_process(project, where, no_process_left):
    with pytest.raises(FlowError):
        Flow.load(project.write("wrong.yml", "pods: []"))
    assert no_process_left() == []
    Flow.load(where)
    wait_until(lambda: not no_process_left())


def test_a_flow_that_is_entered_again_takes_the_lock_again(project):
    flow = Flow.load(project.index_flow, project.workspace)
    for id in "ab":
        with flow:
            assert flow.index([Document(id=id, text="oak")]).indexed == 1
            with pytest.raises(WorkspaceError), Flow.load(project.index_flow, project.workspace):
                pass
