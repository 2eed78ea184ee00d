"""The server under load, faults and signals."""

import json
import os
import signal
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from support import wait_until


def send_and_keep_open(server, text):
    body = json.dumps({"data": [text]})
    connection = socket.create_connection(("127.0.0.1", server.port))
    head = f"POST /api/search HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n"
    connection.sendall((head + body).encode())
    return connection


def load(server):
    flow = server.flow("query")
    return flow["running"], flow["waiting"]


@pytest.fixture(scope="module")
def server(start_shared, new_project):
    server = start_shared(new_project(prefetch=4, replicas=2), "serve", "index.yml", "--queue", 50)
    server.index({"id": "pear", "text": "ripe pear"}, {"id": "plum", "text": "ripe plum"})
    return server


@pytest.fixture
def hold(server):
    """Queries that start with "slow" wait in the first pod until this file is removed."""
    (server.project.folder / "held").unlink(missing_ok=True)
    hold = server.project.write("hold-slow", "")
    yield hold
    hold.unlink(missing_ok=True)
    wait_until(lambda: load(server) == (0, 0))


def test_replies_never_reach_the_wrong_client(server):
    """Scenario 8: the slow client leaves halfway."""

    def ask(fruit, number):
        text = f"{fruit} {number}"
        if fruit == "pear" and number >= 25:
            return send_and_keep_open(server, text).close()
        [answer] = server.post("search", data=[text], top_k=1, retrieval="keyword")["search"][
            "docs"
        ]
        assert (answer["text"], answer["matches"][0]["id"]) == (text, fruit)
        return fruit

    with ThreadPoolExecutor(16) as pool:
        asked = [pool.submit(ask, fruit, n) for n in range(50) for fruit in ("pear", "plum")]
        answered = [each.result() for each in asked]
    assert (answered.count("pear"), answered.count("plum")) == (25, 50)
    wait_until(lambda: load(server) == (0, 0))


def test_overload_is_refused_and_a_disconnect_frees_its_place(server, hold):
    connections = [send_and_keep_open(server, f"slow {n}") for n in range(54)]
    wait_until(lambda: load(server) == (4, 50))
    reply = server.http.post("/api/search", json={"data": ["plum"]})
    assert (reply.status_code, reply.headers["retry-after"]) == (503, "1")
    assert reply.json()["search"] == {"docs": []}
    for connection in connections:
        connection.close()
    wait_until(lambda: load(server) == (0, 0))
    encoded = server.flow("query")["pods"][2]["stats"]["done"]
    hold.unlink()
    assert server.ids("plum")[0] == "plum"
    # The abandoned queries go no further.
    assert server.flow("query")["pods"][2]["stats"]["done"] == encoded + 1


def test_a_killed_worker_costs_no_query(server, hold):
    with ThreadPoolExecutor() as pool:
        answer = pool.submit(server.ids, "slow plum")
        wait_until((server.project.folder / "held").exists)
        os.kill(int((server.project.folder / "moody.pid").read_text()), signal.SIGKILL)
        wait_until(lambda: server.flow("query")["pods"][0]["stats"]["restarts"])
        hold.unlink()
        assert answer.result()[0] == "plum"


def test_a_taken_port_is_one_clear_message(server, project):
    """Scenario 3."""
    error = project.run("serve", "index.yml", "--port", server.port, status=2).stderr
    assert error.count("\n") == 1 and f"port {server.port} on 127.0.0.1 is in use" in error
    assert not project.workspace.exists()


def test_a_query_has_a_deadline(start, new_project):
    server = start(new_project(), "serve", "index.yml", "--timeout", 0.3)
    hold = server.project.write("hold-slow", "")
    assert "0.3 s" in server.post("search", 504, data=["slow"])["error"]["message"]
    assert load(server) == (0, 0)
    hold.unlink()


@pytest.mark.parametrize("path", ["search", "index"])
def test_a_halted_flow_ends_the_server_with_its_error(start, new_project, path):
    server = start(new_project(), "serve", "index.yml")
    server.post(path, 503, data=["fatal"])
    assert server.process.wait(60) == 1
    assert "fatal" in server.log.splitlines()[-1]


@pytest.mark.parametrize(("number", "finishes"), [(signal.SIGINT, True), (signal.SIGTERM, False)])
def test_a_signal_gives_requests_a_grace_time(start, new_project, number, finishes):
    server = start(new_project(), "serve", "index.yml", start_new_session=True)
    hold = server.project.write("hold-slow", "")
    with ThreadPoolExecutor() as pool:
        answer = pool.submit(server.post, "search", 200 if finishes else 503, data=["slow"])
        wait_until((server.project.folder / "held").exists)
        os.killpg(server.process.pid, number)
        wait_until(lambda: socket.socket().connect_ex(("127.0.0.1", int(server.port))))
        if finishes:
            hold.unlink()
        assert "search" in answer.result()
    assert server.process.wait(60) == 130


def test_it_is_alive_but_not_ready_while_a_worker_starts(start, project):
    project.write(
        "late.py",
        """
        import os, time
        from flowrt import Executor

        class Late(Executor):
            def open(self, context):
                while not (context.workspace / "go").exists():
                    time.sleep(0.01)

            def process(self, doc):
                pass
        """,
    )
    project.query_flow.write_text(project.query_flow.read_text() + "  - uses: late.py:Late\n")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    server = start(project, "serve", "index.yml", "--port", port, wait=False)
    wait_until(lambda: not socket.socket().connect_ex(("127.0.0.1", port)))
    server.url = f"http://127.0.0.1:{port}"
    assert [server.client().get(path).status_code for path in ("/health", "/ready")] == [200, 503]
    (project.workspace / "go").touch()
    assert server.wait().http.get("/ready").status_code == 200


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["search"], "there is no workspace"),
        (["search", "query.yml", "--port", 0], "there is no workspace"),
        (["serve", "query.yml"], "stores nothing"),
        (["serve", "index.yml", "--allow-origin", "*"], "one site such as"),
    ],
)
def test_a_wrong_start_is_refused(project, arguments, words):
    assert words in project.run(*arguments, status=2).stderr
