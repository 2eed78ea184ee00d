import json
from collections import Counter

import pytest
from aiohttp import web

from flowrt import Document, Flow, UsageError
from mock_services import serving
from services import ask, needs_opensearch, opensearch  # noqa: F401


def load(project, url, arguments=None, **keys):
    pod = {"uses": "OpenSearchSink", "with": {"url": url, **(arguments or {})}, **keys}
    return Flow.load(project.write("sink.yml", json.dumps({"pods": [pod]})), project.workspace)


class TestOnOpenSearch:
    pytestmark = needs_opensearch

    def test_writes_updates_deletes_and_failures(self, project, opensearch):  # noqa: F811
        def tree(id, height, collection="trees"):
            return Document(id=id, collection=collection, text='a "b"\nc', tags={"height": height})

        def stored(index):
            ask(opensearch, "POST", f"/{index}/_refresh")
            hits = ask(opensearch, "GET", f"/{index}/_search?size=5000")["hits"]["hits"]
            return {hit["_id"]: hit["_source"] for hit in hits}

        mapping = {"mappings": {"properties": {"height": {"type": "integer"}}}}
        ask(opensearch, "PUT", "/sink-trees", mapping)
        docs = [tree(n % 1200, n) for n in range(1500)]
        docs += [tree("bad", "tall"), tree("x" * 513, 1), tree("7", 1, "shrubs"), tree("é/\n", 2)]
        with load(project, opensearch, {"index": "sink-{collection}"}) as flow:
            report = flow.index(docs)
            assert flow.delete(["7", "never"], collection="trees").failed == 0
        errors = {failure.id[:3]: failure.error for failure in report.failures}
        assert "mapper_parsing_exception" in errors.pop("bad") and "512 bytes" in errors.pop("xxx")
        assert (report.indexed, errors) == (1502, {})
        expected = {str(n % 1200): n for n in range(1500) if n % 1200 != 7} | {"é/\n": 2}
        assert {id: row["height"] for id, row in stored("sink-trees").items()} == expected
        assert stored("sink-shrubs") == {"7": {"text": 'a "b"\nc', "height": 1}}


def test_nulls_and_empty_cells_arrive_as_null_and_a_query_is_refused(project):
    rows = []

    async def handle(request):
        rows.extend(map(json.loads, (await request.read()).splitlines()[1::2]))
        return web.json_response({"items": [{"index": {"status": 201}}]})

    record = {"title": "Oak", "text": None, "box": {"n": None}, "list": [1, None]}
    inputs = project.write("a.csv", "id,name,age\n1,Al,\n"), project.records("b.jsonl", [record])
    with serving(handle) as url, load(project, url, batch_size=1) as flow:
        assert [flow.sync([str(path)]).indexed for path in inputs] == [1, 1]
        with pytest.raises(UsageError, match="only writes"):
            flow.search("Oak")
    assert rows == [{"name": "Al", "age": None}, record]


@pytest.mark.parametrize("most", [1000, 8])
def test_only_rejected_items_are_sent_again(project, monkeypatch, most):
    seen = Counter()

    async def handle(request):
        assert request.headers["Authorization"] == "Basic bWU6c2VjcmV0"
        ids = [
            json.loads(line)["index"]["_id"] for line in (await request.read()).splitlines()[::2]
        ]
        if len(ids) > most:
            return web.Response(status=413)
        seen.update(ids)
        busy = [id == "29" or (int(id) % 3 == 0 and seen[id] == 1) for id in ids]
        items = [{"index": {"status": 429 if each else 201}} for each in busy]
        return web.json_response({"items": items}, headers={"retry-after-ms": "1"})

    monkeypatch.setenv("PASSWORD", "secret")
    login = {"user": "me", "password_env": "PASSWORD"}
    with serving(handle) as url, load(project, url, login, retries=1) as flow:
        report = flow.index(Document(id=n, text="x") for n in range(30))
    assert report.indexed == 29 and [failure.id for failure in report.failures] == ["29"]
    assert seen.pop("29") >= 4 and seen == {str(n): 1 + (n % 3 == 0) for n in range(29)}
