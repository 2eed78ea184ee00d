import json
import re

import pytest
from aiohttp import web

from flowrt import Document, Flow, RunError, testing
from mock_services import serving
from support import ROOT

PODS = """
import asyncio, pathlib, time
from flowrt import Executor, FatalError, TransientError

class Meet(Executor):
    '''No call returns before `party` are under way.'''
    def __init__(self, party: int):
        self.party, self.running, self.peak = party, 0, 0

    async def open(self, context):
        self.met = asyncio.Event()

    async def process(self, doc):
        self.running += 1
        self.peak = max(self.peak, self.running)
        if self.running == self.party:
            self.met.set()
        await self.met.wait()
        await asyncio.sleep(0.001 * (hash(doc.id) % 5))
        doc.tags["peak"] = self.peak
        self.running -= 1

class Obey(Executor):
    def open(self, context):
        self.context, self.tried = context, set()

    async def process(self, doc):
        if doc.text == "sleep":
            await asyncio.sleep(600)
        elif doc.text == "block":
            time.sleep(600)
        elif doc.text == "deaf":
            while True:
                try:
                    await asyncio.sleep(600)
                except asyncio.CancelledError:
                    pass
        elif doc.text == "wait":
            self.context.alive(5)
            await asyncio.sleep(2.5)
        elif doc.text == "raise":
            raise ValueError("bad")
        elif doc.text == "cancel":
            raise asyncio.CancelledError
        elif doc.text == "fatal":
            raise FatalError("all is lost")
        elif doc.text == "flaky" and doc.id not in self.tried:
            self.tried.add(doc.id)
            raise TransientError
        doc.text = doc.text.upper()

class ObeyInBatches(Obey):
    async def process_batch(self, docs):
        for doc in docs:
            await self.process(doc)

class Journal(Executor):
    def __init__(self, path: pathlib.Path):
        self.path, self.pending = path, []

    async def index(self, docs):
        assert not self.pending
        self.pending = [f"put {doc.id} {doc.text}" for doc in docs]
        await asyncio.sleep(0.002)

    async def delete_documents(self, docs):
        self.pending = [f"delete {doc.collection}/{doc.id}" for doc in docs]

    async def commit(self):
        await asyncio.sleep(0.002)
        self.write(*self.pending)
        self.pending = []

    async def close(self):
        self.write("closed")

    def write(self, *lines):
        with self.path.open("a") as file:
            file.writelines(line + "\\n" for line in lines)
"""


def load(project, name, arguments=None, **keys):
    project.write("waiting.py", PODS)
    pod = {"name": "pod", "uses": f"waiting.py:{name}", "with": arguments or {}, **keys}
    return Flow.load(project.write("flow.yml", json.dumps({"pods": [pod]})), project.workspace)


def outcomes(flow, texts):
    errors = {}
    docs = [Document(id=number, text=text) for number, text in enumerate(texts)]
    passed = flow.map(docs, on_failure=lambda error: errors.update({int(error.id): error.error}))
    return [doc.text for doc in passed], errors


@pytest.mark.parametrize("concurrency", [1, 7, 300])
def test_exactly_concurrency_calls_run_and_order_holds(project, concurrency):
    with load(project, "Meet", {"party": concurrency}, concurrency=concurrency) as flow:
        results = list(flow.map((Document(id=n, text="x") for n in range(400)), request_size=100))
    assert [doc.id for doc in results] == list(map(str, range(400)))
    assert max(doc.tags["peak"] for doc in results) == concurrency


@pytest.mark.parametrize("name", ["Obey", "ObeyInBatches"])
def test_each_fault_fails_only_its_document_and_costs_no_worker(project, name):
    with load(project, name, timeout=1) as flow:
        passed, errors = outcomes(flow, ["a", "sleep", "raise", "cancel", "flaky", "b"])
        assert flow.stats["pod"].restarts == 0
        assert flow.search("query")[0].text == "QUERY"
    assert passed == ["A", "FLAKY", "B"]
    assert "timed out after 1 s" in errors[1] and "ValueError: bad" in errors[2]
    assert "cancelled" in errors[3]


def test_an_announced_wait_extends_only_its_own_call(project):
    with load(project, "Obey", timeout=1.5) as flow:
        passed, errors = outcomes(flow, ["wait", "sleep"])
    assert passed == ["WAIT"] and list(errors) == [1]


@pytest.mark.parametrize("fault", ["block", "deaf"])
def test_a_worker_that_cannot_end_a_call_is_replaced(project, fault):
    with load(project, "Obey", timeout=0.6) as flow:
        passed, errors = outcomes(flow, ["a", fault, "b"])
        assert flow.stats["pod"].restarts >= 1
    assert passed == ["A", "B"] and "timed out" in errors[1]


def test_a_fatal_error_stops_the_run(project):
    with load(project, "Obey") as flow, pytest.raises(RunError, match="all is lost"):
        outcomes(flow, ["sleep", "fatal"])


def test_no_write_comes_between_another_and_its_commit(project):
    with load(project, "Journal", {"path": "journal"}, batch_size=3) as flow:
        report = flow.index((Document(id=n % 10, text=str(n)) for n in range(50)), request_size=4)
        flow.delete(["3"], collection="trees")
    lines = (project.folder / "journal").read_text().splitlines()
    assert (report.indexed, lines[-2:]) == (50, ["delete trees/3", "closed"])
    assert [line for line in lines if line.startswith("put 3 ")] == [
        f"put 3 {n}" for n in range(3, 50, 10)
    ]


def test_the_executor_in_the_manual_runs_in_the_test_kit(monkeypatch):
    async def label(request):
        said = f"{request.headers['Authorization']} {(await request.json())['text']}"
        return web.json_response({"label": said})

    page, names = (ROOT / "docs/remote.md").read_text(), {}
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], names)
    monkeypatch.setenv("LABEL_KEY", "mine")
    with serving(label) as url:
        docs = testing.run(names["Label"](url), ["oak", "elm"])
    assert [doc.tags["label"] for doc in docs] == ["Bearer mine oak", "Bearer mine elm"]
