import base64
import io
import signal
from concurrent.futures import ThreadPoolExecutor

import docx
import pytest

from flowrt.sources.formats import DOCUMENT_TYPES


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
        ("delete", {"filter": {}, "collection": "default"}, 409, "filter"),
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


@pytest.mark.parametrize(
    ("text", "encoding", "declared"),
    [
        ("€5", "utf-8", ""),
        ("naïve résumé", "cp1252", ""),
        ("привет", "cp1251", ";charset=windows-1251"),
        ("Ã©", "latin-1", ';CHARSET="iso-8859-1"'),
    ],
)
def test_text_is_decoded_by_its_charset(server, data_uri, text, encoding, declared):
    for kind, content in (("text/plain", text), ("text/html", f"<p>{text}</p>")):
        uri = data_uri(content.encode(encoding), kind + declared)
        assert server.post("search", data=[uri])["search"]["docs"][0]["text"] == text


def test_files_are_parsed_for_writes_and_for_queries(server, data_uri):
    word, file = docx.Document(), io.BytesIO()
    word.add_paragraph("Quinces ripen")
    word.save(file)
    pdf = (
        b"%PDF-1.4\n1 0 obj<</Type/Catalog/Pages 2 0 R>>endobj\n"
        b"2 0 obj<</Type/Pages/Kids[3 0 R]/Count 1>>endobj\n"
        b"3 0 obj<</Type/Page/Parent 2 0 R/MediaBox[0 0 300 99]/Contents 4 0 R/Resources"
        b"<</Font<</F<</Type/Font/Subtype/Type1/BaseFont/Helvetica>>>>>>>>endobj\n"
        b"4 0 obj<</Length 36>>stream\nBT /F 9 Tf 9 9 Td (Medlars rot) Tj ET\nendstream endobj\n"
        b"trailer<</Root 1 0 R>>\n%%EOF"
    )
    uris = {
        "Quinces ripen": data_uri(file.getvalue(), DOCUMENT_TYPES["docx"]),
        "Medlars rot": data_uri(pdf, "application/pdf"),
        "Figs dry": data_uri(b"<script>zebra()</script><p>Figs dry</p>", "text/html"),
    }
    assert server.index(*uris.values(), collection="parsed") == ["indexed"] * 3
    for text, uri in uris.items():
        found = server.matches(uri, collection="parsed", retrieval="keyword")
        assert [match["text"].strip() for match in found] == [text]


def test_a_file_that_no_pod_takes_is_refused(server, data_uri, gifs):
    reply = server.post("index", 415, data=["untouched", data_uri(gifs["red"])])
    assert reply["error"]["field"] == "data[1]"
    assert server.ids("untouched", retrieval="keyword") == []


@pytest.mark.parametrize("retrieval", ["hybrid", "dense"])
def test_a_stored_query_is_found_in_the_searched_collection(server, retrieval):
    server.index({"id": "n1", "text": "oil"}, {"id": "n2", "text": "oil"}, collection="news")
    for item in ({"id": "n1"}, {"id": "n1", "text": " \n"}):
        assert server.ids(item, collection="news", retrieval=retrieval) == ["n2"]
