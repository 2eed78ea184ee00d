"""An index of OpenSearch as an input."""

import json
import random

import pytest
from aiohttp import web
from snapshots.states import sentences

from flowrt.errors import UsageError
from flowrt.sources.search_index import SearchIndex
from mock_services import serving
from services import ask, opensearch  # noqa: F401

SINK = '{{pods: [{{name: sink, uses: OpenSearchSink, with: {{url: "{url}"}}}}]}}'


def exported(project, workspace):
    return sorted(project.json_lines("export", "-w", workspace), key=lambda doc: doc["id"])


@pytest.mark.opensearch
@pytest.mark.xdist_group("opensearch")
def test_to_opensearch_and_back(project, opensearch):  # noqa: F811
    rng = random.Random(1)
    records = [
        {"id": f"é/{n}", "title": sentences(rng, n % 2), "text": sentences(rng, n % 3), "n": n}
        | {"topics": ["a", "b"][: n % 3], "place": {"lat": n / 7}, "seen": None}
        for n in range(1300)
    ]
    project.run("index", "index.yml", project.records("r.jsonl", records), "--collection", "moved")
    project.run("snapshot", "snapshot")
    sink = project.write("sink.yml", SINK.format(url=opensearch))
    assert project.json("reindex", "snapshot", sink, "-w", "sent")["indexed"] == 1300
    ask(opensearch, "POST", "/moved/_refresh")
    source = opensearch.replace("http", "opensearch") + "/moved"
    assert project.json("index", "index.yml", source, "-w", "back")["indexed"] == 1300
    assert exported(project, "back") == exported(project, "workspace")

    project.run("delete", "é/5")
    assert project.json("cutover", "sent", "--no-switch")["deleted"] == 1
    ask(opensearch, "POST", "/moved/_refresh")
    report = project.json("index", "index.yml", source, "--prune", "-w", "back")
    assert (report["unchanged"], report["deleted"]) == (1299, 1)
    stats = ask(opensearch, "GET", "/moved/_stats/search")["_all"]["total"]["search"]
    assert stats["scroll_current"] == 0
    for missing in ("-none", "-none*"):
        assert (
            "no such index" in project.run("index", "index.yml", source + missing, status=1).stderr
        )


class Scroll:
    """Slice 0 has a page for each hit. `spoil` changes the last one."""

    def __init__(self, hits):
        self.hits, self.spoil, self.cleared = hits, lambda page: None, 0

    async def handle(self, request):
        body = await request.json()
        if request.method == "DELETE":
            self.cleared += 1
            return web.json_response({"succeeded": True})
        hits = [] if body.get("slice", {}).get("id") else self.hits
        at = int(body.get("scroll_id", 0))
        page = {
            "_scroll_id": str(at + 1),
            "_shards": {"total": 2, "successful": 2, "skipped": 0, "failed": 0},
            "hits": {"total": {"value": len(hits)}, "hits": [dict(h) for h in hits[at : at + 1]]},
        }
        if at == len(hits) - 1:
            self.spoil(page)
        return web.json_response(page)


def hit(index, id, /, **source):
    return {"_index": index, "_id": id, "_source": source}


def test_a_partial_page_is_an_error_and_prunes_nothing(project):
    scroll = Scroll([hit("news", str(n), title="Oil", text=f"rose {n}", id=7) for n in range(3)])
    with serving(scroll.handle) as url:
        command = (
            "index",
            "index.yml",
            url.replace("http://", "elasticsearch://me:sesame@") + "/news",
        )
        project.run(*command)
        first = {"collection": "news", "id": "0", "text": "Oil\nrose 0", "uri": ""}
        assert exported(project, "workspace")[0] == first | {"tags": {"title": "Oil", "id": 7}}
        for spoil, said in [
            (lambda page: page["_shards"].update(successful=1), "partial (1 of 2 shards)"),
            (lambda page: page.update(timed_out=True), "timed out"),
            (lambda page: page["hits"].update(hits=[]), "another number of documents"),
            (lambda page: page["hits"]["hits"][0].pop("_source"), "no `_source`"),
            (dict.clear, "no page of a scroll"),
        ]:
            scroll.spoil = spoil
            error = project.run(*command, "--prune", status=1).stderr
            assert said in error and "sesame" not in error
    assert len(exported(project, "workspace")) == 3 and scroll.cleared == 6
    assert b"sesame" not in (project.workspace / "ledger.db").read_bytes()


def test_a_password_with_a_slash_is_not_shown():
    with pytest.raises(UsageError, match="%2F") as raised:
        SearchIndex("opensearch://me:open/sesame@localhost/news")
    assert "sesame" not in str(raised.value)


def test_one_id_in_two_indexes_is_not_overwritten(project):
    scroll = Scroll([hit("a", "1", text="oil"), hit("b", "1", text="gas"), hit("b", "2", n=1)])
    with serving(scroll.handle) as url:
        source = url.replace("http", "opensearch") + "/a,b"
        done = project.run("index", "index.yml", source, "--collection", "all", "--json", status=3)
    assert json.loads(done.stdout)["failed"] == 2 and "is in a too" in done.stderr
    assert [doc["text"] for doc in exported(project, "workspace")] == ["oil"]
