"""Stateless workers on Ray: where they go, what they are given, and the loss of a node."""

import ipaddress
import json
import os
import re
import signal
import subprocess
import sys

import pytest
from cluster.work import documents, index_around, write_flow
from snapshots.states import answers, state_of

from flowrt import Document, Flow, RunError, UsageError
from flowrt.runtime.binding import Binding
from flowrt.spec.loader import load_spec
from support import FLOWRT, wait_until

pytestmark = pytest.mark.ray

WHERE = """
import os, sys
from pathlib import Path
from flowrt import Executor
from tools.names import FIRST

class Where(Executor):
    def __init__(self, model: Path | None = None):
        self.model = model
    def open(self, context):
        self.context = context
    def process(self, doc):
        import late
        doc.tags[self.context.pod] = {
            "node": os.readlink("/proc/self/ns/pid"), "threads": self.context.threads,
            "cards": os.environ.get("CUDA_VISIBLE_DEVICES"), "secret": os.environ.get("API_KEY"),
            "names": FIRST + late.LAST, "file": __file__,
        }
"""

BOOM = """
import time, psutil
from flowrt import Executor

class Boom(Executor):
    def process(self, doc):
        if doc.text == "boom":
            psutil.Process().parent().parent().kill()
            time.sleep(60)
"""


@pytest.fixture(autouse=True)
def own_imports(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    for name in ("tools", "tools.names"):
        sys.modules.pop(name, None)


def load(project, *pods, **options):
    project.write("where.py", WHERE)
    project.write("tools/names.py", "FIRST = 'ash'")
    project.write("late.py", "LAST = 'elm'")
    pods = [{"uses": "where.py:Where"} | pod for pod in pods]
    return Flow.load(
        project.write("flow.yml", json.dumps({"with": {"timeout_ready": 60_000}, "pods": pods})),
        **options,
    )


def tags(flow):
    return next(flow.map([Document(text="one")])).tags


@pytest.fixture
def far_node(on_ray, tmp_path_factory):
    """It sees none of the tests' files."""
    hidden = [("-t", "tmpfs", "none", tmp_path_factory.getbasetemp())]
    node = on_ray.add(cpus=4, labels={"role": "far"}, mounts=hidden)
    yield node
    on_ray.remove(node)


def test_files_travel_and_workers_follow_the_cluster(project, far_node):
    far = {"placement": {"labels": {"role": "far"}}}
    pods = [
        {"name": "far", "env": {"API_KEY": "sesame"}, **far},
        {"name": "reserved", "resources": {"cpus": 2}, "replicas": "auto", **far},
        {"name": "home", "placement": "gateway"},
        {"name": "with_model", "with": {"model": "late.py"}},
    ]
    with load(project, *pods) as flow:
        found = tags(flow)
        assert flow.stats["reserved"].workers == 2
    assert found["far"]["names"] == "ashelm" and found["far"]["secret"] == "sesame"
    assert found["far"]["node"] == found["reserved"]["node"] != os.readlink("/proc/self/ns/pid")
    assert found["reserved"]["threads"] == 2
    for name in ("home", "with_model"):
        assert found[name]["file"] == str(project.folder / "where.py")
    with load(project, {"name": "auto", "replicas": "auto"}, lazy=True) as flow:
        assert flow.stats["auto"].workers == 2 + 4
    with load(project, {"name": "alone", **far}) as flow:
        assert tags(flow)["alone"]["threads"] == 4


def test_a_worker_sees_only_the_cards_that_ray_gives_it(project, on_ray):
    pods = [{"name": name, "resources": {"gpus": 1}} for name in "ab"]
    with load(project, *pods, {"name": "c"}) as flow:
        found = tags(flow)
    assert sorted(each["cards"] for each in found.values()) == ["", "0", "1"]


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ({"resources": {"gpus": 3}}, "3 GPU on a node. Such nodes, busy or not: 1 with .*2 GPU"),
        ({"placement": {"labels": {"role": "moon"}}}, "'moon'.*: none"),
    ],
)
def test_what_the_cluster_cannot_give_is_an_error(project, on_ray, keys, said):
    with pytest.raises(RunError, match=f"(?s)greedy cannot start.*`timeout_ready`.*{said}"):
        load(project, {"name": "greedy", "timeout_ready": 4000, **keys}).__enter__()


def test_a_node_that_is_lost_in_mid_run_changes_no_result(project, on_ray, far_node, monkeypatch):
    path, docs = write_flow(project), documents()

    def lose_the_node():
        wait_until(lambda: flow.stats["slow"].running >= 4)
        far_node.kill()

    with Flow.load(path, project.folder / "cluster") as flow:
        report = index_around(flow, docs, lose_the_node)
    assert (report.indexed, report.failed) == (len(docs), 0)
    assert report.pods["slow"].restarts >= 2
    found = answers(project, "cluster")
    monkeypatch.delenv("FLOWRT_RAY")
    with Flow.load(path, project.folder / "local") as flow:
        flow.index(docs)
    assert state_of(project.folder / "cluster") == state_of(project.folder / "local")
    assert found == answers(project, "local")


def test_pods_share_the_cluster_and_outlive_a_node_that_they_fill(project, on_ray, far_node):
    filling = {"replicas": "auto", "resources": {"cpus": 1}}
    pods = {"name": "a", **filling}, {"name": "b", **filling}, {"resources": {"cpus": 2}}
    with load(project, *pods, lazy=True) as flow:
        assert [each.workers for each in flow.stats.values()] == [2, 2, 1]
    with load(project, pods[0]) as flow:
        assert flow.stats["a"].ready == 6
        far_node.kill()
        wait_until(lambda: flow.stats["a"].workers == 2 and flow.is_ready)
        assert tags(flow)["a"]["names"] == "ashelm"


def test_a_document_that_gets_its_host_killed_fails_alone(project, on_ray):
    """Ray's memory monitor would end the same process."""
    project.write("boom.py", BOOM)
    with Flow.load(
        project.write("flow.yml", "pods: [{uses: 'boom.py:Boom'}]"), project.workspace
    ) as flow:
        report = flow.index([Document(id=text, text=text) for text in ("boom", "fine")])
    assert report.indexed == 1 and "out of memory?" in report.failures[0].error


def test_the_device_follows_what_ray_gives(project, on_ray):
    def encoder(**keys):
        pod = {"name": "encode", "uses": "TextEncoder", "replicas": "auto", **keys}
        spec = load_spec(project.write("flow.yml", json.dumps({"pods": [pod]})))
        made = Binding(spec, project.workspace).deployments()["encode"]
        return made.setup.recipe["arguments"]["device"], made.pool.replicas

    assert encoder() == ("cpu", 2)
    assert encoder(resources={"gpus": 0.25}) == ("cuda", 8)
    with pytest.raises(UsageError, match=r"flow.yml:1: .*Add `resources: \{gpus: 1\}`"):
        encoder(**{"with": {"device": "cuda"}})


def test_a_ranker_apart_from_its_shards_gives_the_same_answers(project, on_ray):
    with Flow.load(project.index_flow, project.workspace) as flow:
        flow.index(documents(200))
    beside = answers(project, "workspace")
    apart = project.query_flow.read_text().replace("Ranker", "Ranker, resources: {cpus: 0.1}")
    project.write("query.yml", apart)
    assert answers(project, "workspace") == beside


def test_a_killed_command_leaves_no_worker_and_no_secret_in_a_log(project, on_ray):
    project.write("idle.py", "from flowrt import Executor\nclass Idle(Executor): ...")
    project.write("flow.yml", "pods: [{uses: 'idle.py:Idle', env: {API_KEY: open-sesame}}]")

    def fork_servers():
        return [each for each in on_ray.head.commands() if "fork_server" in each]

    with project.start("index", "flow.yml", "-", "-v", stdin=subprocess.PIPE) as command:
        command.stdin.write('{"id": 1, "text": "one"}\n')
        command.stdin.flush()
        wait_until(lambda: len(fork_servers()) == 2)
        command.kill()
        logs = [command.stderr.read().encode()]
    wait_until(lambda: not fork_servers())
    logs += [path.read_bytes() for path in on_ray.folder.rglob("*") if path.is_file()]
    assert not any(b"open-sesame" in log or b"secret_key" in log for log in logs)


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGKILL])
def test_a_private_ray_stays_on_loopback_and_ends_with_the_command(
    project, no_process_left, ending
):
    """With a route to the outside, which leads nowhere, Ray has an address that it would prefer."""
    steps = [
        "ip link set lo up",
        "ip link add out type veth peer name sink",
        "ip address add 192.0.2.1/24 dev out",
        "ip link set out up && ip link set sink up",
        "ip route add default via 192.0.2.2",
    ]
    home = project.folder / "home"
    environment = {k: v for k, v in os.environ.items() if not k.startswith("RAY_")}
    shell = ["unshare", "--net", "sh", "-c", " && ".join([*steps, 'exec "$@"']), "--"]
    with subprocess.Popen(
        [*shell, *FLOWRT, "serve", "index.yml", "--ray", "local", "--port", "0"],
        cwd=project.folder,
        env=environment | {"HOME": str(home)},
        stderr=subprocess.PIPE,
        text=True,
    ) as server:
        try:
            assert any("serving on" in line for line in server.stderr)
            inside = ["nsenter", f"--net=/proc/{server.pid}/ns/net"]
            sockets = subprocess.check_output([*inside, "ss", "-Htuan"], text=True)
            asked = subprocess.check_output([*inside, "ip", "-4", "neighbour"], text=True)
            commands = " ".join(" ".join(each.cmdline()) for each in no_process_left())
        finally:
            server.send_signal(ending)
        if ending == signal.SIGTERM:
            assert (server.wait(60), server.stderr.read()) == (130, "interrupted\n")
    folders = set(re.findall(r"(?:/\w+)+/flowrt-ray-\w+", commands))
    wait_until(lambda: not no_process_left(), seconds=120)
    # Ray's own, and one for the workers of each flow.
    assert len(folders) == 3 and not any(map(os.path.exists, folders))
    hosts = [re.sub(r"^\[(::ffff:)?|\]?:\d+$", "", row.split()[4]) for row in sockets.splitlines()]
    assert len(hosts) > 5 and all(ipaddress.ip_address(host).is_loopback for host in hosts), sockets
    # A single packet for the outside would have made the kernel look for the router.
    assert not asked and not home.exists()


@pytest.mark.parametrize(
    ("address", "status", "said"),
    [("127.0.0.2:9", 1, "cannot join the Ray cluster"), ("ray://127.0.0.2:1", 2, "HOST:PORT")],
)
def test_a_wrong_address_is_refused(project, address, status, said):
    done = project.run("index", "index.yml", "-", "--ray", address, input="", status=status)
    assert said in done.stderr and not project.workspace.exists()
