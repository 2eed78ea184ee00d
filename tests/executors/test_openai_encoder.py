import asyncio
import json
import os
import socket
from itertools import pairwise

import numpy as np
import pytest
from aiohttp import web

from flowrt import Document, DocumentError, Flow, RunError
from mock_services import Embeddings, refusal, serving
from pods import hash_vector
from support import PODS, QUERY_FLOW

KEY = "sk-very/secret+key"


def flow_file(project, url, arguments=None, indexes=True, **keys):
    encoder = {"uses": "OpenAIEncoder", "with": {"model": "m", "url": url, **(arguments or {})}}
    pods = [{"name": "cut", "uses": f"{PODS}:Sentences"}, {"name": "encode", **encoder, **keys}]
    pods += [{"name": "chunk_idx", "uses": "ChunkIndexer"}] * indexes
    return project.write("remote.yml", json.dumps({"pods": pods}))


def load(project, url, arguments=None, workspace="workspace", **keys):
    return Flow.load(flow_file(project, url, arguments, **keys), project.folder / workspace)


def docs(count):
    return [Document(id=n, text=f"word{n} " + "more " * (n % 7)) for n in range(count)]


@pytest.mark.parametrize("floats", [False, True])
def test_vectors_return_to_their_chunks_from_calls_that_span_requests(project, floats):
    async def slowly(texts, request):
        await asyncio.sleep(0.1)

    service = Embeddings(slowly, floats)
    with serving(service.handle) as url, load(project, url, concurrency=2) as flow:
        flow.index(docs(120), request_size=1)
        assert len(service.texts) == 120 and len(service.calls) < 60
        results = list(flow.map([*docs(50), Document(id="blank", text=" ")]))
    assert [doc.id for doc in results] == [*map(str, range(50)), "blank"]
    for doc in results[:50]:
        assert np.allclose(doc.chunks[0].embedding, hash_vector(doc.text), atol=1e-6)


def test_scenario_29_retries_wait_as_told_and_store_each_document_once(project):
    async def twice(texts, request):
        return refusal(429, headers={"Retry-After": "2"}) if len(service.arrivals) <= 2 else None

    service = Embeddings(twice)
    with serving(service.handle) as url, load(project, url, concurrency=1) as flow:
        report = flow.index(docs(6))
    assert (report.indexed, report.failed) == (6, 0)
    assert all(later - earlier >= 1.99 for earlier, later in pairwise(service.arrivals[:3]))
    assert len(service.texts) == 6
    assert project.json("status")["chunks"] == 6


def test_scenario_29_endless_refusals_end_with_a_list_of_failures(project):
    async def always(texts, request):
        return refusal(429, "slow down", {"retry-after-ms": "20", "Retry-After": "100"})

    service = Embeddings(always)
    project.records("in.jsonl", [{"id": doc.id, "text": doc.text} for doc in docs(6)])
    with serving(service.handle) as url:
        assert project.json("index", flow_file(project, url), "in.jsonl", status=3)["failed"] == 6
    failures = project.json_lines("failed", "--json")
    assert len(failures) == 6 and len(service.arrivals) <= 6 * 8
    assert all("429: slow down (tried 8 times)" in each["error"] for each in failures)


def test_scenario_30_a_slow_batch_finishes_in_smaller_ones(project):
    async def slowly(texts, request):
        await asyncio.sleep(len(texts))

    service = Embeddings(slowly)
    text = " ".join(f"Sentence {n}." for n in range(8))
    with serving(service.handle) as url, load(project, url, timeout=3, batch_size=8) as flow:
        report = flow.index([Document(id="long", text=text)])
    assert (report.indexed, report.pods["encode"].restarts) == (1, 0)
    assert len(set(service.texts)) == 8


def test_scenario_30_a_text_that_is_too_slow_alone_names_the_timeout(project):
    async def never(texts, request):
        await asyncio.sleep(60)

    with serving(Embeddings(never).handle) as url, load(project, url, timeout=0.5, retries=1) as f:
        [failure] = f.index(docs(1)).failures
    assert "timed out after 0.5 s (the pod's `timeout`) (tried 2 times)" in failure.error


@pytest.mark.parametrize("status", [400, 413, 422])
def test_a_batch_cap_is_learned_and_a_bad_text_fails_alone(project, status):
    async def capped(texts, request):
        if len(texts) > 32:
            return refusal(status, "batch too big")
        return refusal(400, "input too long") if "poison" in texts else None

    service = Embeddings(capped)
    with serving(service.handle) as url, load(project, url, concurrency=1) as flow:
        report = flow.index([*docs(1500), Document(id="bad", text="poison")])
    assert report.indexed == 1500 == len(service.texts)
    assert [(each.id, "too long" in each.error) for each in report.failures] == [("bad", True)]
    assert len(service.arrivals) - len(service.calls) < 25


@pytest.mark.parametrize(
    ("answer", "said"),
    [
        ({"status": 401, "message": f"Incorrect API key provided: {KEY}"}, "the key is"),
        ({"status": 429, "type": "insufficient_quota", "code": None}, "quota is spent"),
        ({"status": 429, "headers": {"Retry-After": "86400"}}, "a wait of 86400 s"),
        ({"status": 404, "message": "model not found"}, "model not found"),
        ({"status": 400, "param": "model", "message": "no such model"}, "no such model"),
        ({"status": 307, "headers": {"Location": "/elsewhere"}}, "check `url`"),
    ],
)
def test_what_no_retry_can_mend_stops_the_run_at_once(project, monkeypatch, answer, said):
    async def refuse(texts, request):
        return refusal(**answer)

    monkeypatch.setenv("MY_KEY", KEY)
    service = Embeddings(refuse)
    with (
        serving(service.handle) as url,
        load(project, url, {"api_key_env": "MY_KEY"}, concurrency=2) as flow,
        pytest.raises(RunError, match=said) as caught,
    ):
        flow.index(docs(3000))
    assert len(service.arrivals) <= 4 and KEY not in str(caught.value)


def test_a_service_that_never_answered_stops_a_run_but_not_a_search(project):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        with load(project, f"http://127.0.0.1:{closed.getsockname()[1]}", retries=0) as flow:
            with pytest.raises(DocumentError, match="cannot be reached"):
                flow.search("word")
            with pytest.raises(RunError, match="cannot be reached"):
                flow.index(docs(1))


@pytest.mark.parametrize(
    "data", [[], [{"index": 1, "embedding": [1]}], [{"index": 0, "embedding": [0, 0]}], "text"]
)
def test_a_wrong_answer_stores_no_vector(project, data):
    async def wrong(texts, request):
        return web.json_response({"data": data})

    with serving(Embeddings(wrong).handle) as url, load(project, url) as flow:
        assert "vector" in flow.index(docs(1)).failures[0].error


def test_secrets_reach_only_the_service_and_a_new_address_is_the_same_encoder(project):
    seen = set()

    async def echo(texts, request):
        seen.add(request.headers.get("Authorization"))
        said = f"{request.headers.get('Authorization')} at {request.query.get('key')}"
        return refusal(400, said) if "poison" in texts else None

    project.records("in.jsonl", [{"id": "a", "text": "fine"}, {"id": "b", "text": "poison"}])
    service, env = Embeddings(echo), os.environ | {"MY_KEY": KEY, "OPENAI_API_KEY": "sk-other"}
    with serving(service.handle) as url:
        flow = flow_file(
            project, f"{url}/v1?key=in-the-url", {"api_key_env": "MY_KEY"}, cache="text"
        )
        done = project.run("index", flow, "in.jsonl", "--debug", status=3, env=env)
    assert "Bearer *** at ***" in done.stdout + done.stderr
    kept = [path for path in project.folder.rglob("*") if path.is_file() and path != flow]
    everything = b"".join(path.read_bytes() for path in kept) + (done.stdout + done.stderr).encode()
    assert KEY.encode() not in everything and b"in-the-url" not in everything
    with serving(service.handle) as url:
        summary = project.json("index", flow_file(project, url), "in.jsonl", status=3, env=env)
    assert summary["unchanged"] == 1
    assert seen == {f"Bearer {KEY}", None}


def test_a_key_given_in_place_of_its_variable_is_not_shown(project):
    flow = flow_file(project, "http://127.0.0.1:1", {"api_key_env": KEY})
    project.records("in.jsonl", [{"text": "a"}])
    error = project.run("index", flow, "in.jsonl", status=2).stderr
    assert "not its value" in error and KEY not in error


def test_the_cache_pays_for_no_text_twice_in_any_workspace(project):
    service = Embeddings()
    with serving(service.handle) as url:
        for workspace in ("first", "second"):
            with load(project, url, workspace=workspace, cache="text") as flow:
                assert flow.index(docs(40)).indexed == 40
                [chunk] = list(flow.map(docs(40)))[7].chunks
                assert np.allclose(chunk.embedding, hash_vector("word7"), atol=1e-6)
    assert len(service.texts) == 40


def test_a_keyword_query_makes_no_call(project):
    service = Embeddings()
    with serving(service.handle) as url:
        with load(project, url) as flow:
            flow.index(docs(5))
        encoder = f'uses: OpenAIEncoder, with: {{model: m, url: "{url}"}}'
        text = QUERY_FLOW.replace(f'uses: "{PODS}:HashEncoder"', encoder)
        project.write("query.yml", text.replace("- {name: doc_idx, uses: DocumentIndexer}", ""))
        with Flow.load(project.query_flow, project.workspace) as flow:
            for retrieval, calls in [("keyword", 0), ("dense", 1), ("hybrid", 1)]:
                before = len(service.arrivals)
                [answer] = flow.search(["word0"], retrieval=retrieval)
                assert (answer.matches[0].id, len(service.arrivals) - before) == ("0", calls)


def test_replicas_share_one_budget(project):
    service, budget = Embeddings(), {"requests_per_minute": 1200}
    with serving(service.handle) as url, load(project, url, budget, replicas=2, batch_size=1) as f:
        report = f.index(docs(30))
    assert report.indexed == 30
    assert report.seconds >= 28 / 20


def test_one_busy_replica_has_the_whole_budget(project):
    # A call holds a second of what its worker may use: ten of these texts.
    service, budget = Embeddings(), {"tokens_per_minute": 60_000}
    text = " ".join(f"{n:03}{'x' * 293}." for n in range(18))
    with serving(service.handle) as url, load(project, url, budget, replicas=4) as flow:
        report = flow.index([Document(id="long", text=text)])
    assert list(map(len, service.calls)) == [9, 9] and report.seconds >= 0.85


def test_a_token_budget_bounds_each_call_and_the_rate(project):
    service = Embeddings()
    texts = [Document(id=n, text=f"{n:03}" + "x" * 294) for n in range(30)]
    with serving(service.handle) as url, load(project, url, {"tokens_per_minute": 60_000}) as flow:
        report = flow.index(texts)
    assert max(map(len, service.calls)) <= 10 and report.seconds >= 2
