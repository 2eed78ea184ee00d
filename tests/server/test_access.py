import json
import os
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from flowrt.errors import UsageError
from flowrt.server.access import load_tokens
from support import wait_until

TOKENS = {
    "admin": {"access": "write"},
    "reader": {"access": "read"},
    "red": {"access": "write", "filter": {"team": "red"}},
    "blue": {"access": "write", "filter": {"team": "blue"}},
}
FRIEND = "https://app.example"


def secret(name):
    return name.ljust(20, "-")


def doc(id, team, text="secret plan"):
    return {"id": id, "text": text, "tags": {"team": team}}


@pytest.fixture(scope="module")
def server(start_shared, new_project):
    project = new_project(replicas=2)
    entries = [{"token": secret(name), "name": name} | more for name, more in TOKENS.items()]
    project.write("tokens.yml", json.dumps(entries))
    options = ["--tokens", "tokens.yml", "--allow-origin", FRIEND, "--allow-host", "find.example"]
    server = start_shared(project, "serve", "index.yml", *options)
    server.http = server.client(secret("admin"))
    server.index(doc("r", "red"), doc("b", "blue"))
    return server


@pytest.fixture(scope="module")
def red(server):
    return server.client(secret("red"))


@pytest.mark.parametrize("token", [None, "wrong", secret("admin") + "x"])
def test_without_a_valid_token_only_the_page_and_the_probes_answer(server, token):
    client = server.client(token)
    paths = client.get("/openapi.json").json()["paths"]
    assert len(paths) >= 8
    for path, operations in paths.items():
        for method in operations:
            expected = 200 if path in ("/health", "/ready") else 401
            assert client.request(method, path).status_code == expected, path
    assert client.get("/").status_code == 200


def test_a_token_for_reading_cannot_write(server):
    reader = server.client(secret("reader"))
    server.post("index", 403, reader, data=["x"])
    server.post("delete", 403, reader, ids=["r"])
    assert {"r", "b"} <= set(server.ids("plan", client=reader))


@pytest.mark.parametrize("retrieval", ["hybrid", "dense", "keyword"])
def test_a_filter_binds_what_a_token_sees(server, red, retrieval):
    options = {"client": red, "retrieval": retrieval, "collection": "default"}
    assert server.ids("plan", **options) == ["r"]
    assert server.ids("plan", filter={"team": "blue"}, **options) == []
    assert server.ids("", filter={"team": {"$exists": True}}, **options) == ["r"]
    link = red.get("/api/search", params={"q": "plan", "collection": "default"}).json()
    assert [match["id"] for match in link["search"]["docs"][0]["matches"]] == ["r"]


def test_a_hidden_document_is_like_one_that_is_not_there(server, red):
    hidden, absent = (server.post("search", 404, red, data=[{"id": id}]) for id in ("b", "zz"))
    assert hidden == absent
    assert [red.get(path).status_code for path in ("/metrics", "/api/graph")] == [403, 403]


def test_a_filter_binds_writes_and_deletes(server, red):
    here = {"collection": "writes"}
    server.index(doc("theirs", "blue"), doc("mine", "red"), **here)
    attempts = [doc("new", "red"), doc("out", "blue"), doc("theirs", "red"), doc("mine", "blue")]
    assert server.index(*attempts, "no tags", client=red, **here) == ["indexed"] + ["failed"] * 4
    ends = server.post("delete", client=red, ids=["theirs", "new"], **here)["delete"]["docs"]
    assert [each["status"] for each in ends] == ["absent", "deleted"]
    ends = server.post("delete", client=red, filter={"team": {"$ne": "x"}}, **here)["delete"][
        "docs"
    ]
    assert [each["id"] for each in ends] == ["mine"]
    assert [(m["id"], m["tags"]) for m in server.matches("plan", **here)] == [
        ("theirs", {"team": "blue"})
    ]


def test_a_write_in_flight_cannot_be_overwritten_by_another_team(server, red):
    hold, here = server.project.write("hold-slow", ""), {"collection": "race"}
    with ThreadPoolExecutor() as pool:
        first = pool.submit(server.index, doc("x", "blue", "slow plan"), **here)
        wait_until((server.project.folder / "held").exists)
        second = pool.submit(server.index, doc("x", "red"), client=red, **here)
        wait_until(lambda: server.flow("index")["running"] == 2)
        hold.unlink()
    assert (first.result(), second.result()) == (["indexed"], ["failed"])


@pytest.mark.parametrize(
    ("headers", "refused"),
    [
        ({"Host": "localhost:1"}, None),
        ({"Host": "[::1]:1"}, None),
        ({"Host": "FIND.example", "Origin": "https://find.example"}, None),
        ({"Host": "other.example"}, "Host"),
        ({"Host": "127.0.0.1.other.example", "Origin": "http://127.0.0.1.other.example"}, "Host"),
        ({"Host": "localhost@other.example"}, "Host"),
        ({"Origin": "https://other.example"}, "Origin"),
        ({"Origin": FRIEND + ".other.example"}, "Origin"),
        ({"Origin": "http://127.0.0.1:1"}, "Origin"),
        ({"Origin": "null"}, "Origin"),
        ({"Sec-Fetch-Site": "cross-site"}, "Sec-Fetch-Site"),
    ],
)
def test_other_sites_can_neither_read_nor_write(server, headers, refused):
    read = server.http.get("/api/search?q=plan", headers=headers)
    write = server.http.post("/api/delete", json={"ids": ["nobody"]}, headers=headers)
    for reply in (read, write):
        assert reply.status_code == (403 if refused else 200)
        assert reply.json().get("error", {}).get("field") == refused
        assert "access-control-allow-origin" not in reply.headers


def test_an_allowed_site_may_call_and_read_its_errors(server):
    headers, anyone = {"Origin": FRIEND, "Sec-Fetch-Site": "cross-site"}, server.client()
    preflight = anyone.options("/api/search", headers=headers)
    assert "Authorization" in preflight.headers["access-control-allow-headers"]
    replies = [each.get("/api/search?q=a", headers=headers) for each in (server.http, anyone)]
    assert [each.status_code for each in (preflight, *replies)] == [204, 200, 401]
    assert {each.headers["access-control-allow-origin"] for each in (preflight, *replies)} == {
        FRIEND
    }


def test_binding_wider_needs_a_token(project):
    error = project.run("serve", "index.yml", "--host", "0.0.0.0", status=2).stderr
    assert "needs an API token" in error and not project.workspace.exists()


def test_one_token_may_come_from_the_environment(start, project):
    server = start(project, "serve", "index.yml", env=os.environ | {"FLOWRT_TOKEN": secret("e")})
    server.post("index", 401, data=["x"])
    assert server.index("x", client=server.client(secret("e"))) == ["indexed"]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "expected a list"),
        ("- {token: short}", "token 1: `token`: String should have at least 16"),
        ("- {token: SECRET, filtre: {a: 1}}", "`filtre`"),
        ("- {token: SECRET, filter: }", "`filter`: expected an object"),
        ("- {token: SECRET, filter: {}}", "`filter`"),
        ("- {token: SECRET, filter: {a: {$foo: 1}}}", "unknown operator"),
        ("- {token: SECRET}\n- {token: SECRET}", "the same token"),
        ("\n- {token: SECRET", "tokens.yml:2: invalid YAML"),
    ],
)
def test_a_wrong_tokens_file_is_refused_without_quoting_a_token(tmp_path, text, words):
    (tmp_path / "tokens.yml").write_text(text.replace("SECRET", secret("hidden")))
    with pytest.raises(UsageError, match=words.replace("$", r"\$")) as refusal:
        load_tokens(tmp_path / "tokens.yml")
    assert "hidden" not in str(refusal.value)


def test_a_writer_cannot_plant_a_document_among_another_teams(server, red):
    docs = [doc("both", ["red", "blue"], "planted"), doc("twice", ["red", "red"], "planted")]
    assert server.index(*docs, client=red) == ["failed", "indexed"]
    assert server.ids("planted", retrieval="keyword", client=server.client(secret("blue"))) == []
    server.post("delete", ids=["twice"])


@pytest.mark.parametrize(("path", "status"), [("/health", b"405"), ("/api/search", b"401")])
def test_no_body_is_awaited_from_a_caller_with_no_token(server, path, status):
    with socket.create_connection(("127.0.0.1", int(server.port)), timeout=30) as connection:
        head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: 1000\r\n\r\n"
        connection.sendall(head.encode())
        assert connection.recv(100).split()[1] == status


def test_hints_name_only_the_tags_that_a_token_may_see(server, red):
    server.index({"id": "pay", "text": "Pay.", "tags": {"team": "blue", "salary": 9}})

    def hints(path, client=None, **body):
        reply = server.post(path, client=client, **body)
        return [(hint["field"], hint["message"]) for hint in reply.get("hints", [])]

    near = "no document has the tag `salery`. Did you mean `salary`?"
    for field, value in {"filter": {"salery": 1}, "sort": "-salery", "facets": ["salery"]}.items():
        assert hints("search", data=["plan"], **{field: value}) == [(field, near)]
        [(_, message)] = hints("search", red, data=["plan"], **{field: value})
        assert message == "no document has the tag `salery`. The tags are: team."
    assert hints("delete", filter={"salery": 1}) == [("filter", near)]
    assert hints("delete", filter={"salary": 1}) == []
    hidden = "no document has the tag `salary`. The tags are: team."
    assert hints("delete", red, filter={"salary": 9}) == [("filter", hidden)]
    assert server.post("delete", ids=["pay"])["delete"]["counts"] == {"deleted": 1}
