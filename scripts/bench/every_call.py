"""Time every command, endpoint and Python call on indexes of several sizes, with no model."""

import argparse
import contextlib
import http.client
import itertools
import json
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import harness

from flowrt import Document, Flow

FLOW = "flows/index.yml"
SQL = "SELECT shelf, count(*) AS n FROM documents GROUP BY shelf ORDER BY n DESC LIMIT 10"
ENCODER = """
import zlib
import numpy as np
from flowrt import Encoder

TABLE = np.random.default_rng(0).standard_normal((1 << 12, 384), np.float32)

class Words(Encoder):
    reads_tags = False

    def __init__(self, model: str = ""):
        pass

    def encode(self, docs, queries):
        rows = ([zlib.crc32(word) >> 20 for word in doc.text.encode().split()] for doc in docs)
        return [TABLE[each].sum(0) for each in rows]
"""


def prepare(folder, headlines, size):
    """The shipped flows with an encoder that costs little, and numbered headlines with tags."""
    (folder / "flows").mkdir()
    (folder / "flows/words.py").write_text(ENCODER)
    for name in (FLOW, "flows/query.yml"):
        text = (harness.ROOT / name).read_text()
        (folder / name).write_text(text.replace("TextEncoder", "words.py:Words"))
    with (folder / "all.jsonl").open("w") as file:
        for n, headline in zip(range(size), itertools.cycle(headlines)):
            row = {"id": str(n), "text": f"{headline} {n}", "shelf": f"s{n % 97}", "n": n}
            print(json.dumps(row), file=file)
    (folder / "one.jsonl").write_text('{"id": "new", "text": "cocoa prices rise"}\n')
    (folder / "judged/qrels").mkdir(parents=True)
    (folder / "judged/qrels/test.tsv").write_text("query-id\tcorpus-id\tscore\nq\t0\t1\n")
    (folder / "judged/queries.jsonl").write_text(json.dumps({"_id": "q", "text": headlines[0]}))


def seconds_of(call):
    started = time.perf_counter()
    call()
    return time.perf_counter() - started


def commands():
    for name, *arguments in [
        ("`--help`", "--help"),
        ("`check`", "check", FLOW),
        ("`index`", "index", FLOW, "all.jsonl"),
        ("`index`, unchanged", "index", FLOW, "all.jsonl"),
        ("`index`, one more", "index", FLOW, "one.jsonl"),
        ("`run --limit 3`", "run", FLOW, "all.jsonl", "--limit", "3"),
        ("`status`", "status"),
        ("`show`", "show", "50"),
        ("`query`", "query", "oil prices"),
        ("`eval`", "eval", "judged"),
        ("`sql`", "sql", SQL),
        ("`failed`", "failed"),
        ("`retry`", "retry"),
        ("`export`", "export"),
        ("`verify`", "verify"),
        ("`snapshot`", "snapshot", "snap"),
        ("`restore`", "restore", "snap", "-w", "restored"),
        ("`reindex`", "reindex", "snap", FLOW, "-w", "eight", "--set", "SHARDS=8"),
        ("`delete`", "delete", "51"),
        ("`delete --filter`", "delete", "--filter", '{"n": 52}'),
        ("`cutover --no-switch`", "cutover", "eight", "--no-switch"),
    ]:
        started = time.perf_counter()
        command = [*harness.FLOWRT, *arguments]
        done = subprocess.run(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)
        assert done.returncode == 0, done.stderr
        yield name, time.perf_counter() - started


def searches(headlines):
    """Each is a query for the n-th call, and its options."""
    return {
        "hybrid": lambda n: (headlines[n], {}),
        "dense": lambda n: (headlines[n], {"retrieval": "dense"}),
        "keyword": lambda n: (headlines[n], {"retrieval": "keyword"}),
        "filtered": lambda n: (headlines[n], {"filter": {"shelf": f"s{n}"}}),
        "sorted listing": lambda n: ("", {"filter": {"shelf": f"s{n}"}, "sort": "-n"}),
        "`top_k` 1,000": lambda n: (headlines[n], {"top_k": 1000}),
    }


def median_of(call):
    return statistics.median(seconds_of(lambda n=n: call(n)) for n in range(9))


@contextlib.contextmanager
def serving():
    command = [*harness.FLOWRT, "serve", FLOW, "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            port = next(found[1] for x in process.stderr if (found := re.search(r"1:(\d+)", x)))
            yield http.client.HTTPConnection("127.0.0.1", int(port))
        finally:
            process.terminate()


def endpoints(headlines):
    def search(query, options):
        return {"data": [query], **options}

    def bulk(n):
        return f'{{"index":{{"_index":"b","_id":"{n}"}}}}\n{{"text":"tin {n}"}}\n'

    calls = [
        (f"`/api/search`, {name}", "/api/search", lambda n, make=make: search(*make(n)))
        for name, make in searches(headlines).items()
    ]
    calls += [
        ("`/api/search`, facets", "/api/search", lambda n: search("oil", {"facets": ["shelf"]})),
        ("`/api/search`, by id", "/api/search", lambda n: search({"id": str(n)}, {})),
        ("`/api/sql`", "/api/sql", lambda n: {"query": SQL}),
        ("`/api/index`", "/api/index", lambda n: {"data": [{"id": f"h{n}", "text": f"tea {n}"}]}),
        ("`/api/delete`", "/api/delete", lambda n: {"ids": [f"h{n}"]}),
        ("`/_bulk`", "/_bulk", bulk),
        *((f"`{path}`", path, lambda n: None) for path in ("/", "/ready", "/metrics")),
    ]
    started = time.perf_counter()
    with serving() as connection:
        yield "`serve`, until ready", time.perf_counter() - started

        def request(path, body):
            data = json.dumps(body) if isinstance(body, dict) else body
            connection.request("POST" if body else "GET", path, data)
            reply = connection.getresponse()
            text = reply.read()
            assert reply.status == 200, text

        for name, path, make in calls:
            yield name, median_of(lambda n, path=path, make=make: request(path, make(n)))


def python_calls(headlines):
    with Flow.load("flows/query.yml") as flow:
        yield "`Flow.search`", median_of(lambda n: flow.search([headlines[n]]))
        yield "`Flow.facets`", median_of(lambda n: flow.facets(headlines[n], ["shelf"]))
        yield "`Flow.sql`", median_of(lambda n: flow.sql(SQL))
    with Flow.load(FLOW) as flow:
        yield "`Flow.index`", median_of(lambda n: flow.index([Document(id=f"p{n}", text=f"{n}")]))
        yield "`Flow.delete`", median_of(lambda n: flow.delete([f"p{n}"]))
        yield "`Flow.map`", median_of(lambda n: list(flow.map([Document(text="tea")])))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with reuters/corpus.jsonl")
    parser.add_argument("--sizes", type=int, nargs="+", default=[100, 10_000, 1_000_000])
    arguments = parser.parse_args()
    headlines = [each["title"] for each in harness.reuters(arguments.data) if each["title"]]
    table = {}
    for size in arguments.sizes:
        with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
            prepare(Path(), headlines, size)
            timings = itertools.chain(commands(), endpoints(headlines), python_calls(headlines))
            for name, seconds in timings:
                shown = f"{seconds:.1f} s" if seconds >= 0.1 else f"{seconds * 1000:.1f} ms"
                print(size, name, shown, file=sys.stderr)
                table.setdefault(name, []).append(shown)
    harness.print_machine()
    headings = ["call", *(f"{size:,}" for size in arguments.sizes)]
    harness.print_table(headings, [(name, *cells) for name, cells in table.items()])


if __name__ == "__main__":
    main()
