import base64
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest


@pytest.fixture(scope="module")
def server(start_shared, new_project):
    return start_shared(new_project(), "serve", "index.yml")


def test_each_document_gets_its_own_result(server):
    docs = [
        {"id": 7, "text": "seven swans"},
        {"id": "bad", "text": "corrupt"},
        "a text with no id",
        {"id": "huge", "text": "x", "tags": {"n": 1 << 70}},
    ]
    reply = server.post("index", data=docs, collection="results")["index"]
    assert [doc["status"] for doc in reply["docs"]] == ["indexed", "failed", "indexed", "failed"]
    assert reply["counts"] == {"indexed": 2, "failed": 2}
    assert (reply["docs"][1]["pod"], reply["docs"][1]["error"]) == ("moody", "corrupt")
    assert "64 bits" in reply["docs"][3]["error"]
    assert set(server.ids("swans", collection="results")) == {"7", reply["docs"][2]["id"]}
    assert server.index(*docs, collection="results") == ["unchanged", "failed"] * 2


def test_a_delete_takes_ids_or_a_filter(server):
    docs = [{"id": f"n{n}", "text": "note", "tags": {"n": n}} for n in range(5)]
    server.index(*docs, collection="notes")
    server.index(*docs, collection="other")
    reply = server.post("delete", ids=["n0", "nobody", "n0"], collection="notes")["delete"]
    assert [doc["status"] for doc in reply["docs"]] == ["deleted", "absent"]
    reply = server.post("delete", filter={"n": {"$gte": 3}}, collection="notes")["delete"]
    assert sorted(doc["id"] for doc in reply["docs"]) == ["n3", "n4"]
    assert server.ids("note", collection="notes") == ["n1", "n2"]
    assert len(server.ids("note", collection="other")) == 5


@pytest.mark.parametrize(
    ("path", "body", "status", "field"),
    [
        ("index", {"data": ["untouched", {"year": 1}]}, 400, "data[1].year"),
        ("index", {"data": ["untouched", {"tags": []}]}, 400, "data[1].tags"),
        ("index", {"data": ["untouched", {"id": []}]}, 400, "data[1].id"),
        ("index", {"data": ["untouched", {"uri": "data:a/b;base64,?"}]}, 400, "data[1].uri"),
        ("delete", {}, 400, "body"),
        ("delete", {"ids": ["a"], "filter": {"a": 1}}, 400, "body"),
        ("delete", {"ids": "a"}, 400, "ids"),
        ("delete", {"filter": {}}, 409, "filter"),
        ("delete", {"filter": {"$gt": 1}}, 400, "filter"),
    ],
)
def test_a_malformed_write_names_its_field_and_changes_nothing(server, path, body, status, field):
    assert server.post(path, status, **body)["error"]["field"] == field
    assert server.ids("untouched", retrieval="keyword") == []


def test_a_text_file_is_decoded(server):
    uri = "data:text/plain;base64," + base64.b64encode("Ein großes Café".encode()).decode()
    server.index({"id": "file", "uri": uri}, collection="files")
    assert server.matches("Café", collection="files")[0]["text"] == "Ein großes Café"


def test_an_answered_write_survives_a_kill(start, project):
    server = start(project, "serve", "index.yml")
    with ThreadPoolExecutor(8) as pool:
        ends = pool.map(lambda n: server.index({"id": n, "text": f"word{n}"}), range(40))
        assert list(ends) == [["indexed"]] * 40
    server.post("delete", ids=[0])
    server.process.send_signal(signal.SIGKILL)
    server.process.wait()
    reader = start(project, "search", "--port", server.port)
    assert sorted(map(int, reader.ids("word", top_k=100))) == list(range(1, 40))
    assert "read-only" in reader.post("index", 403, data=["x"])["error"]["message"]


def test_an_index_flow_with_no_query_flow_still_takes_writes(start, project):
    project.query_flow.unlink()
    server = start(project, "serve", "index.yml")
    assert server.index("some text") == ["indexed"]
    assert "--query-flow" in server.post("search", 404, data=["text"])["error"]["message"]
    assert project.json("status")["documents"] == 1
