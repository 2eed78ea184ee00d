import base64
import http.client
import json
import socket

import pytest
from prometheus_client.parser import text_string_to_metric_families

from flowrt.server import bodies, guard
from pods import hash_vector

DOCS = [
    {"id": "boat", "text": "A river boat. It has two oars.", "tags": {"year": 2019}},
    {"id": "hut", "text": "A mountain hut.", "tags": {"year": 2021, "title": "Hut"}},
    {"id": "pine", "text": "A lone pine by the river.", "tags": {"year": 2020}},
    {"id": "ferry", "text": "The river ferry.", "collection": "ships"},
]


@pytest.fixture(scope="module")
def server(start_shared, new_project):
    server = start_shared(new_project(), "serve", "index.yml", "--log-format", "json")
    assert server.matches("river") == []
    assert server.index(*DOCS) == ["indexed"] * 4
    return server


def test_a_jinabox_request_gets_every_field_that_it_reads(server):
    reply = server.post("search", data=["mountain hut", "oars"], top_k=2, mode="search")
    first, second = reply["search"]["docs"]
    assert (first["mimeType"], len(first["matches"])) == ("text/plain", 2)
    best = first["matches"][0]
    assert best.pop("score")["value"] > first["matches"][1]["score"]["value"]
    assert [chunk["text"] for chunk in best.pop("chunks")] == ["A mountain hut."]
    assert best == DOCS[1] | {"collection": "default", "uri": "", "mimeType": "text/plain"}
    assert second["matches"][0]["id"] == "boat"


def test_options_reach_the_flow(server):
    everything = server.ids("river")
    assert server.ids("river", top_k=2, offset=1) == everything[1:3]
    assert set(server.ids("river", retrieval="keyword")) == {"boat", "pine", "ferry"}
    assert set(server.ids("river", filter={"year": {"$gte": 2020}})) == {"hut", "pine"}
    assert server.ids("river", collection="ships") == ["ferry"]
    assert server.ids("river", sort="-year")[:3] == ["hut", "pine", "boat"]
    [match] = server.matches("hut", top_k=1, fields=["tags.title"])
    assert (match["text"], match["tags"]) == ("", {"title": "Hut"})


def test_a_link_gives_the_same_answer_as_a_post(server):
    filter = {"year": {"$lt": 2021}}
    link = {"q": "river", "top_k": 1, "offset": 1, "filter": json.dumps(filter)}
    posted = server.post("search", data=["river"], top_k=1, offset=1, filter=filter)
    assert server.http.get("/api/search", params=link).json() == posted


def test_a_query_may_be_a_vector_a_stored_document_or_a_text_file(server):
    assert server.ids({"embedding": hash_vector("A mountain hut.").tolist()})[0] == "hut"
    assert "pine" in server.ids({"id": "ferry", "collection": "ships"})
    text_file = "data:text/plain;charset=utf-8;base64," + base64.b64encode(b"two oars").decode()
    assert server.ids(text_file)[0] == "boat"


@pytest.mark.parametrize("spell", ["{}", "file://{}", "data: {}"])
def test_a_path_is_only_text(server, tmp_path, spell):
    (tmp_path / "x").write_text("mountain")
    text = spell.format(tmp_path / "x")
    for query in (text, {"uri": text}):
        [answer] = server.post("search", data=[query], retrieval="keyword")["search"]["docs"]
        assert (answer["text"], answer["matches"]) == (text, [])


def nested(depth):
    return {"$not": nested(depth - 1)} if depth else {"year": 1}


@pytest.mark.parametrize(
    ("body", "status", "field", "words"),
    [
        (b"", 400, "body", "Invalid JSON"),
        (b'{"data": ["\\ud800"]}', 400, "body", "Invalid JSON"),
        (b'{"data": ["\xff"]}', 400, "body", "Invalid JSON"),
        (b"[" * 5000, 400, "body", "recursion"),
        (b'{"data": [{"embedding": [NaN]}]}', 400, "data[0].embedding[0]", ""),
        (b"[]", 400, "body", "object"),
        ({"data": None}, 400, "data", "array"),
        ({"data": []}, 400, "data", "at least 1"),
        ({"data": ["a", 5]}, 400, "data[1]", "text or an object"),
        ({"data": ["a"] * 101}, 400, "data", "at most 100"),
        ({"data": ["a" * 20_001]}, 400, "data[0]", "20000 characters"),
        ({"data": ["data:image/gif;base64,é"]}, 400, "data[0]", "base64"),
        ({"data": [{"parameters": {"scope": None}}]}, 400, "data[0].parameters", "no such field"),
        ({"data": ["a"] * 100, "top_k": 1000}, 409, "data", "fewer queries"),
        ({"data": ["a"] * 100, "filter": {"n": {"$in": [7] * 20_000}}}, 409, "data", "2 MiB"),
        ({"data": ["data:image/gif;base64,AAAA"]}, 415, "data[0]", "image/gif"),
        ({"data": ["data:application/pdf;base64,AAAA"]}, 409, "data[0]", "cannot be read"),
        ({"data": ["data:text/plain;charset=nope;base64,AAAA"]}, 400, "data[0]", "'nope'"),
        ({"data": ["data:text/plain;charset=utf-8;base64,/w=="]}, 400, "data[0]", "'utf-8'"),
        ({"data": [{"id": "nobody", "text": " "}]}, 404, "data[0]", "not in the index"),
        ({"topk": 3}, 400, "topk", "Did you mean `top_k`"),
        ({"scope": {}}, 400, "scope", "no such field"),
        ({"top_k": "3"}, 400, "top_k", "integer"),
        ({"top_k": True}, 400, "top_k", "integer"),
        ({"top_k": bodies.MAX_TOP_K + 1}, 400, "top_k", "1000"),
        ({"offset": -1}, 400, "offset", "0"),
        ({"retrieval": "fuzzy"}, 400, "retrieval", "hybrid"),
        ({"filter": {"year": {"$gtt": 1}}}, 400, "filter", "`$gt`"),
        ({"filter": nested(100)}, 400, "filter", "nested"),
        ({"fields": ["title"]}, 400, "fields", "One tag is `tags.NAME`"),
        ({"sort": "-"}, 400, "sort", "a tag's name"),
        (b'{"query": "a"}', 400, "data", 'missing; an example is ["oil prices"]'),
        ({"data": ["a", {"embedding": [1, 2]}]}, 409, "data[1]", "dimensions"),
        ({"data": [{"id": "nobody"}]}, 404, "data[0]", "not in the index"),
        ({"data": ["corrupt"]}, 409, "data[0]", "corrupt"),
        ({"data": ["a", "buggy"]}, 502, "data[1]", "failed in moody: KeyError"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_an_error_names_its_field_and_keeps_jinabox_running(server, body, status, field, words):
    content = body if isinstance(body, bytes) else json.dumps({"data": ["a"]} | body)
    reply = server.http.post("/api/search", content=content)
    error = reply.json()["error"]
    assert (reply.status_code, error["field"]) == (status, field)
    assert f"`{field}`" in error["message"] and words in error["message"]
    assert reply.json()["search"] == {"docs": []}


@pytest.mark.parametrize(
    ("method", "path", "status", "field"),
    [
        ("GET", "/api/search", 400, "q"),
        ("GET", "/api/search?q=a&top_k=x", 400, "top_k"),
        ("GET", "/api/search?q=a&filter={", 400, "filter"),
        ("GET", "/api/search?q=a&filter=1", 400, "filter"),
        ("GET", "/api/search?q=a&topk=1", 400, "topk"),
        ("GET", "/api/media", 400, "id"),
        ("GET", "/api/nothing", 404, "path"),
        ("GET", "/static/..%2fapp.py", 404, "path"),
        ("DELETE", "/api/search", 405, "method"),
    ],
)
def test_a_wrong_link_is_refused_in_json(server, method, path, status, field):
    reply = server.http.request(method, path)
    assert (reply.status_code, reply.json()["error"]["field"]) == (status, field)


def test_a_large_body_is_refused_whether_or_not_it_gives_its_length(server):
    block = b" " * (1 << 20)
    blocks = [block] * (guard.MAX_BODY_BYTES // len(block) + 1)
    for content in (b"".join(blocks), iter(blocks)):
        reply = server.http.post("/api/search", content=content)
        assert (reply.status_code, reply.json()["error"]["field"]) == (413, "body")
    assert server.ids("hut")[0] == "hut"


@pytest.mark.parametrize(
    "start",
    [b"hello\r\n", b"GET /?q=" + b"a" * 65530, b"GET / HTTP/1.1\r\nX: " + b"a" * 65520],
    ids=["garbage", "url", "header"],
)
def test_what_is_not_http_or_never_ends_is_refused_in_json(server, start):
    with socket.create_connection(("127.0.0.1", server.port)) as connection:
        connection.sendall(start)
        reply = http.client.HTTPResponse(connection)
        reply.begin()
        assert (reply.status, json.load(reply)["error"]["field"]) == (400, "headers")


def test_a_trace_gives_the_time_in_each_pod(server):
    assert "trace" not in server.post("search", data=["pear"])
    [route] = server.post("search", data=["pear"], trace=True)["trace"]
    times = {hop["pod"]: hop["ms"] for hop in route}
    assert {"gateway", "encode", "chunk_idx-head", "ranker"} < times.keys()
    assert times["moody"] >= 50


def test_metrics_count_per_pod_and_per_route(server):
    def sample(name, **labels):
        families = text_string_to_metric_families(server.http.get("/metrics").text)
        samples = [each for family in families for each in family.samples]
        return sum(each.value for each in samples if (each.name, each.labels) == (name, labels))

    def counts():
        return [
            sample("flowrt_pod_done_total", flow="query", pod="encode"),
            sample("flowrt_pod_failed_total", flow="query", pod="moody"),
            sample("flowrt_http_request_seconds_count", route="/api/search", status="200"),
        ]

    before = counts()
    server.post("search", data=["a", "b", "c"])
    server.post("search", 502, data=["buggy"])
    assert [new - old for new, old in zip(counts(), before)] == [3, 1, 1]
    assert sample("flowrt_pod_ready", flow="index", pod="chunk_idx") == 2


def test_json_logs_have_a_line_per_request_without_the_query(server):
    server.http.get("/api/search?q=confidential")
    assert server.http.get("/health").json() == {"ok": True}
    assert server.http.get("/ready").json() == {"ready": True}
    lines = [json.loads(line) for line in server.log.split("\n")[:-1]]
    requests = [(each["method"], each["path"], each["status"]) for each in lines if "path" in each]
    assert ("GET", "/api/search", 200) in requests[-3:]
    assert "confidential" not in server.log
