"""`_bulk`, through OpenSearch's own client, and beside a real OpenSearch."""

import gzip
import json
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
from opensearchpy import OpenSearch, TransportError, helpers

from services import ask, needs_opensearch, opensearch  # noqa: F401
from support import wait_until

PODS = """
from pathlib import Path
from flowrt import Executor

class Sizes(Executor):
    def process_batch(self, docs):
        for doc in docs:
            if "measure" in doc.tags:
                doc.tags["measure"] = len(docs)
"""
TOKENS = """
- {token: reader-0123456789, access: read}
- {token: tenant-a-0123456789, access: write, filter: {tenant: a}}
- {token: tenant-b-0123456789, access: write, filter: {tenant: b}}
"""
OPTIONS = ["none", "enable", "parallel"]


@pytest.fixture(scope="module")
def server(new_project, start_shared):
    return start_shared(new_project(), "serve", "index.yml")


def lines(*values):
    return "".join(json.dumps(value) + "\n" for value in values)


def send(http, index, *values, **parameters):
    reply = http.post(f"/{index}/_bulk", content=lines(*values), params=parameters)
    assert reply.status_code == 200, reply.text
    return [next(iter(item.values())) for item in reply.json()["items"]]


def statuses(*arguments, **parameters):
    return [item["status"] for item in send(*arguments, **parameters)]


def sources(project, collection):
    """The stored documents, as they were sent."""
    found = {}
    for doc in project.json_lines("export"):
        if doc["collection"] == collection:
            text = doc["text"].removeprefix(doc["tags"].get("title", "")).lstrip("\n")
            found[doc["id"]] = doc["tags"] | ({"text": text} if text else {})
    return found


def test_the_helpers_of_opensearch_py_work_and_a_write_is_found_at_once(server):
    client = OpenSearch(server.url, http_compress=True)
    docs = [{"_index": "trees", "_id": n, "text": f"tree number{n}.", "n": n} for n in range(90)]
    assert helpers.bulk(client, docs[:30], refresh="wait_for") == (30, [])
    assert all(ok for ok, _ in helpers.streaming_bulk(client, docs[30:60], chunk_size=7))
    assert all(ok for ok, _ in helpers.parallel_bulk(client, docs[60:], chunk_size=4))
    assert helpers.bulk(client, ['{"text": "twin"}'] * 2, index="trees") == (2, [])
    assert server.ids("number77", collection="trees", filter={"n": {"$gt": 70}})[0] == "77"
    assert len(sources(server.project, "trees")) == 92
    with pytest.raises(helpers.BulkIndexError, match="version_conflict"):
        helpers.bulk(client, [docs[0] | {"_op_type": "create"}])
    with pytest.raises(TransportError, match=r"illegal_argument_exception.*`pipeline`"):
        client.bulk(body=[{"delete": {"_id": "1"}}], pipeline="mine")


@pytest.mark.parametrize("option", OPTIONS)
def test_actions_on_one_id_apply_in_order_and_see_failures(server, option):
    def act(verb, content):
        return {verb: {"_id": "a"}}, content

    items = send(
        server.http,
        option,
        *act("create", {"text": "corrupt"}),
        *act("update", {"doc": {"n": 1}}),
        *act("create", {"title": "Oak", "text": "Tall.", "size": {"high": 20}}),
        *act("create", {"text": "again"}),
        *act("update", {"doc": {"title": "Elm", "size": {"wide": 3}}}),
        *act("update", {"doc": {"text": "Tall."}}),
        *act("update", {"doc": {"text": "buggy", "title": None}}),
        *act("update", {"script": "ctx._source.n++"}),
        {"delete": {"_id": "b"}},
        batch_ingestion_option=option,
        maximum_batch_size=2,
    )
    assert [item["status"] for item in items] == [400, 404, 201, 409, 200, 200, 400, 400, 404]
    assert items[5]["result"] == "noop" and "error" not in items[8]
    assert "moody" in items[0]["error"]["reason"] and "`script`" in items[7]["error"]["reason"]
    stored = {"title": "Elm", "text": "Tall.", "size": {"high": 20, "wide": 3}}
    assert sources(server.project, option) == {"a": stored}


def test_requests_at_once_lose_no_update_and_create_once(server):
    def work(n):
        update = {"doc": {f"field{n}": n}, "doc_as_upsert": True}
        actions = {"create": {"_id": "once"}}, {"n": n}, {"update": {"_id": "all"}}, update
        with server.client() as http:
            return statuses(http, "race", *actions)

    with ThreadPoolExecutor(8) as pool:
        created, updated = map(sorted, zip(*pool.map(work, range(16))))
    assert (created, updated) == ([201] + [409] * 15, [200] * 15 + [201])
    assert len(sources(server.project, "race")["all"]) == 16


def test_a_thousand_updates_of_one_id_lose_nothing_and_pass_over_a_failed_one(server):
    patches = [{f"field{n % 50}": n} for n in range(1000)]
    patches[600] = {"text": "corrupt", "lost": True}
    actions = [({"update": {"_id": 1}}, {"doc": each, "doc_as_upsert": True}) for each in patches]
    expected = [201] + [200] * 599 + [400] + [200] * 399
    assert statuses(server.http, "hot", *(line for each in actions for line in each)) == expected
    assert sources(server.project, "hot") == {"1": {f"field{n}": 950 + n for n in range(50)}}


def test_an_update_keeps_the_text_of_a_document_that_came_another_way(server):
    server.index({"id": "k", "text": "Body.", "tags": {"title": "Head"}}, collection="other")
    assert statuses(server.http, "other", {"update": {"_id": "k"}}, {"doc": {"n": 1}}) == [200]
    [match] = server.matches("Body", collection="other")
    assert (match["text"], match["tags"]) == ("Body.", {"title": "Head", "n": 1})


@pytest.mark.parametrize(
    ("rest", "status", "words"),
    [
        ('{"delete": {"_id": "1"}}', 400, "newline"),
        ('{"index": {}}\n', 400, "line 3: `index` needs a document"),
        ('{"indx": {}}\n{}\n', 400, "`indx` is no action"),
        ('{"index": {"id": 1}}\n{}\n', 400, "unknown key `id`"),
        ('{"delete": {}}\n', 400, "needs an `_id`"),
        (lines({"delete": {"_id": "é" * 257}}), 400, "512 bytes"),
        ('{"update": {"_id": 1}}\n{"n": 1}\n', 400, "unknown key `n`"),
        ("[1]\n", 400, "expected an action"),
        pytest.param(" " * (33 << 20) + "\n", 413, "32 MiB", id="large"),
    ],
)
def test_a_malformed_body_applies_nothing(server, rest, status, words):
    body = gzip.compress((lines({"index": {"_id": "x"}}, {"text": "lost"}) + rest).encode(), 1)
    reply = server.http.put("/bad/_bulk", content=body, headers={"Content-Encoding": "gzip"})
    assert (reply.status_code, words in reply.json()["error"]["reason"]) == (status, True)
    assert server.ids("lost", collection="bad") == []


def test_a_malformed_document_fails_alone(server):
    index = '{"index": {}}\r\n'
    docs = ["{oops", "[]", '{"a":' * 600 + "1" + "}" * 600, '{"a": 1}']
    body = "\n".join(f"{index}{doc}\r\n" for doc in docs) + '{"delete":{"_id":1,"version":2}}\n'
    reply = server.http.post("/_bulk", content=body).json()
    assert [end["status"] for item in reply["items"] for end in item.values()] == [
        400,
        400,
        400,
        201,
        400,
    ]
    assert reply["errors"]


def test_batch_options_bound_a_call_and_an_input_names_the_text(project, start):
    project.write("sizes.py", PODS)
    project.write(
        "only/index.yml",
        """
        inputs: {notes: {source: none.csv, collection: notes, template: "{who}: {what}"}}
        pods: [{uses: "../sizes.py:Sizes"}, {uses: DocumentIndexer}]
        """,
    )
    http = start(project, "serve", "only/index.yml").http
    actions = [{"index": {}}, {"measure": 0}] * 12
    for option in OPTIONS:
        send(http, option, *actions, batch_ingestion_option=option, maximum_batch_size=3)
    send(http, "notes", {"index": {"_id": 1}}, {"who": "Al", "what": "hi"})
    send(http, "notes", {"update": {"_id": 1}}, {"doc": {"what": "bye"}})
    docs = project.json_lines("export")
    sizes = {(doc["collection"], doc["tags"]["measure"]) for doc in docs[:-1]}
    assert sizes == {("none", 1), ("enable", 3), ("parallel", 3)}
    assert docs[-1]["text"] == "Al: bye"


def test_a_tokens_filter_binds_every_action(project, start):
    server = start(project, "serve", "index.yml", "--tokens", project.write("tokens.yml", TOKENS))
    reader, a, b = (server.client(f"{n}-0123456789") for n in ("reader", "tenant-a", "tenant-b"))
    mine = {"text": "Mine.", "tenant": "a"}
    assert server.http.post("/_bulk", content=lines({"index": {}}, mine)).status_code == 401
    assert reader.post("/_bulk", content=lines({"index": {}}, mine)).status_code == 403
    index, create, update, delete = (
        {verb: {"_id": "1"}} for verb in ("index", "create", "update", "delete")
    )
    own = index, mine, update, {"doc": {"n": 1}}, update, {"doc": {"tenant": "b"}}, index, {"n": 2}
    assert statuses(a, "t", *own) == [201, 200, 403, 403]
    both = {"tenant": ["a", "b"]}
    assert statuses(a, "t", index, both, update, {"doc": both}) == [403, 403]
    theirs = {"tenant": "b"}
    patch, upsert = {"doc": theirs}, {"doc": theirs, "doc_as_upsert": True}
    others = index, theirs, create, theirs, update, patch, update, upsert, delete
    assert statuses(b, "t", *others) == [403, 403, 404, 403, 404]
    assert sources(project, "t") == {"1": mine | {"n": 1}}


def test_a_busy_flow_answers_429_and_the_client_tries_again(new_project, start):
    project = new_project(prefetch=1)
    server, hold = (
        start(project, "serve", "index.yml", "--queue", 0),
        project.write("hold-slow", ""),
    )
    with ThreadPoolExecutor() as pool:
        slow = pool.submit(statuses, server.client(), "t", {"index": {}}, {"text": "slow"})
        wait_until((project.folder / "held").exists)
        refused = server.http.post("/_bulk", content=lines({"index": {}}, {}))
        assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
        retries = {"max_retries": 10_000, "initial_backoff": 0.01, "max_backoff": 0.05}
        docs = [{"_index": "t", "_id": "late", "text": "Late."}]
        late = pool.submit(helpers.bulk, OpenSearch(server.url), docs, **retries)
        wait_until(lambda: server.http.get("/metrics").text.count('"429"') > 1)
        hold.unlink()
        assert (slow.result(), late.result()) == ([201], (1, []))


def random_action(rng):
    def source():
        fields = {
            "text": rng.choice(["One.", "Two."]),
            "title": rng.choice(["Oak", "Elm"]),
            "n": rng.choice([1, 2, None]),
            "list": rng.sample(range(3), rng.randrange(3)),
            "box": {rng.choice("xy"): {rng.choice("pq"): rng.randrange(2)}},
        }
        return dict(rng.sample(sorted(fields.items()), rng.randrange(4)))

    verb = rng.choice(["index", "create", "update", "update", "update", "delete"])
    action = {verb: {"_index": rng.choice(["model-a", "model-b"]), "_id": rng.randrange(12)}}
    if verb == "update":
        forms = [{}, {}, {"doc_as_upsert": True}, {"upsert": source()}, {"detect_noop": False}]
        return [action, {"doc": source()} | rng.choice(forms)]
    return [action] if verb == "delete" else [action, source() if rng.random() < 0.95 else [1]]


def outcomes(reply):
    return reply["errors"], [
        (verb, *map(item.get, ("_index", "_id", "status", "result")), "error" in item)
        for each in reply["items"]
        for verb, item in each.items()
    ]


@pytest.mark.parametrize("seed", [pytest.param(1, marks=needs_opensearch)])
def test_random_actions_end_as_on_opensearch(opensearch, project, start, seed):  # noqa: F811
    rng, ours = (
        random.Random(seed),
        OpenSearch(start(project, "serve", "index.yml").url, timeout=99),
    )
    theirs, seen = OpenSearch(opensearch, timeout=99), set()
    for name in ("model-a", "model-b"):
        ask(opensearch, "PUT", f"/{name}", {"mappings": {"dynamic": False}})
    for _ in range(30):
        body = lines(*(line for _ in range(rng.randint(1, 40)) for line in random_action(rng)))
        options = {"batch_ingestion_option": rng.choice(OPTIONS), "maximum_batch_size": 5}
        expected = outcomes(theirs.bulk(body=body))
        assert outcomes(ours.bulk(body=body, params=options)) == expected, body
        seen |= {item[3] for item in expected[1]}
    assert seen == {200, 201, 400, 404, 409}
    for name in ("model-a", "model-b"):
        ask(opensearch, "POST", f"/{name}/_refresh")
        hits = ask(opensearch, "GET", f"/{name}/_search?size=100")["hits"]["hits"]
        assert sources(project, name) == {hit["_id"]: hit["_source"] for hit in hits}
