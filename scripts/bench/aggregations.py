"""Two aggregations over HTTP, beside a real OpenSearch: `aggregations.py [--records N ...]`.

Each record has a Zipf keyword of 10,000 values and an integer. Both servers have 2 shards and no
result cache. OpenSearch takes part at the first size; further sizes show how flowrt scales.
The records are made here, so no data folder is read. Workspaces are kept between runs,
and `--prepare` only builds them.
"""

import argparse
import contextlib
import http.client
import json
import re
import shutil
import statistics
import subprocess
import sys
import time
from urllib.parse import urlsplit

import harness
import numpy as np

from flowrt import Document, Flow

sys.path.append(str(harness.ROOT / "tests"))
from services import ask, install_opensearch, running_opensearch

KEYWORDS, NUMBERS, BULK = 10_000, 1000, 5000
FOLDER = harness.CACHE / "aggregations"
FLOW = """!Flow
with: {request_size: 5000}
sql: {engine: "${ENGINE:-datafusion}"}
pods:
  - {name: records, uses: DocumentIndexer, shards: 2}
"""
TASKS = "top 10 terms", "filter, terms and average"


def make_records(count):
    random = np.random.default_rng(0)
    weights = 1 / np.arange(1, KEYWORDS + 1)
    keywords = random.choice(KEYWORDS, count, p=weights / weights.sum())
    return keywords, random.integers(0, NUMBERS, count)


def tags_of(records):
    for start in range(0, len(records[0]), BULK):
        keywords, numbers = (each[start : start + BULK].tolist() for each in records)
        yield start, [{"keyword": f"k{k}", "number": n} for k, n in zip(keywords, numbers)]


def expected(records, least):
    """The ten commonest keywords, each with its count and, under a filter, its mean."""
    keywords, numbers = (each[records[1] >= (least or 0)] for each in records)
    counts, sums = np.bincount(keywords), np.bincount(keywords, numbers)
    best = sorted(np.flatnonzero(counts), key=lambda k: (-counts[k], f"k{k}"))[:10]
    return [(f"k{k}", counts[k], least and round(sums[k] / counts[k], 6)) for k in best]


def workspace_of(records):
    workspace = FOLDER / str(len(records[0]))
    if not (workspace / "complete").exists():
        shutil.rmtree(workspace, ignore_errors=True)
        docs = (
            Document(id=str(number), tags=tags)
            for start, group in tags_of(records)
            for number, tags in enumerate(group, start)
        )
        with Flow.load(FOLDER / "flow.yml", workspace) as flow:
            report = flow.index(docs)
        print(f"indexed {report.indexed:,} in {report.seconds:.0f} s", file=sys.stderr)
        (workspace / "complete").touch()
    return workspace


class Client:
    def __init__(self, url):
        self.connection = http.client.HTTPConnection(urlsplit(url).netloc)

    def post(self, path, body):
        self.connection.request("POST", path, body, {"Content-Type": "application/json"})
        reply = self.connection.getresponse()
        answer = json.loads(reply.read())
        assert reply.status == 200, answer
        return answer


@contextlib.contextmanager
def flowrt(records, engine):
    command = [*harness.FLOWRT, "search", FOLDER / "flow.yml", "-w", workspace_of(records)]
    command += ["--port", "0", "--set", f"ENGINE={engine}"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            found = (re.search(r"serving on (\S+)", line) for line in server.stderr)
            client = Client(next(filter(None, found))[1])

            def aggregate(least):
                mean = ", avg(number) AS mean" if least else ""
                where = f"WHERE number >= {least}" if least else ""
                query = f"""
                    SELECT keyword, count(*) AS n {mean} FROM documents {where}
                    GROUP BY keyword ORDER BY n DESC, keyword LIMIT 10
                """
                rows = client.post("/api/sql", json.dumps({"query": query}))["rows"]
                return [(row["keyword"], row["n"], least and round(row["mean"], 6)) for row in rows]

            yield aggregate
        finally:
            server.terminate()


@contextlib.contextmanager
def opensearch(records, prefix):
    with running_opensearch(prefix, heap="2g") as url:
        columns = {"keyword": {"type": "keyword"}, "number": {"type": "integer"}}
        settings = {"number_of_shards": 2, "number_of_replicas": 0, "refresh_interval": -1}
        ask(url, "PUT", "/records", {"settings": settings, "mappings": {"properties": columns}})
        client = Client(url)
        for _, group in tags_of(records):
            lines = "".join(f'{{"index":{{}}}}\n{json.dumps(tags)}\n' for tags in group)
            assert not client.post("/records/_bulk?filter_path=errors", lines)["errors"]
        # One segment a shard is its best case.
        ask(url, "POST", "/records/_forcemerge?max_num_segments=1")
        ask(url, "POST", "/records/_refresh")

        def aggregate(least):
            terms = {"terms": {"field": "keyword", "size": 10}}
            body = {"size": 0, "aggs": {"top": terms}}
            if least:
                terms["aggs"] = {"mean": {"avg": {"field": "number"}}}
                body["query"] = {"range": {"number": {"gte": least}}}
            answer = client.post("/records/_search?request_cache=false", json.dumps(body))
            return [
                (each["key"], each["doc_count"], least and round(each["mean"]["value"], 6))
                for each in answer["aggregations"]["top"]["buckets"]
            ]

        yield aggregate


def medians(contestants, records, rounds, warm_up):
    """Milliseconds by contestant and task. The filter passes about half the records.

    It is new in each round, so that no kept plan or cached filter serves it.
    """
    times = {(name, task): [] for name in contestants for task in TASKS}
    for name, aggregate in contestants.items():
        # OpenSearch cuts each shard's list short, so it may miscount where few records pass.
        for least in (None, NUMBERS // 10, *[NUMBERS - 1] * (name != "OpenSearch")):
            assert aggregate(least) == expected(records, least), (name, least)
    bounds = np.random.default_rng(1).permutation(warm_up + rounds) - (warm_up + rounds) // 2
    for bound in (bounds + NUMBERS // 2).tolist():
        for task, least in zip(TASKS, (None, bound)):
            answers = []
            for name, aggregate in contestants.items():
                started = time.perf_counter()
                answers.append(aggregate(least))
                times[name, task].append((time.perf_counter() - started) * 1e3)
            assert all(answer == answers[0] for answer in answers)
    return {key: statistics.median(each[warm_up:]) for key, each in times.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="?", help="Not read.")
    parser.add_argument("--records", type=int, nargs="+", default=[1_000_000, 10_000_000])
    parser.add_argument("--engines", nargs="+", default=["datafusion", "duckdb"])
    parser.add_argument("--rounds", type=int, default=100, choices=range(4, 301), metavar="N")
    parser.add_argument("--no-peer", action="store_true", help="Leave OpenSearch out.")
    parser.add_argument("--prepare", action="store_true", help="Only build the workspaces.")
    given = parser.parse_args()
    prefix = None if given.no_peer or given.prepare else install_opensearch()
    harness.isolate()
    FOLDER.mkdir(parents=True, exist_ok=True)
    (FOLDER / "flow.yml").write_text(FLOW)
    rows, first = [], {}
    for count in given.records:
        records, is_first = make_records(count), count == given.records[0]
        workspace_of(records)
        if given.prepare:
            continue
        with contextlib.ExitStack() as running:
            contestants = {}
            if prefix and is_first:
                contestants["OpenSearch"] = running.enter_context(opensearch(records, prefix))
            for engine in given.engines:
                contestants[f"flowrt, {engine}"] = running.enter_context(flowrt(records, engine))
            # Java compiles its hot code only after many calls.
            rounds = (given.rounds, given.rounds * 2) if is_first else (given.rounds // 4, 3)
            found = medians(contestants, records, *rounds)
        first = first or found
        for name in contestants:
            cells = [f"{found[name, task]:.1f} ms" for task in TASKS]
            if prefix and is_first and name != "OpenSearch":
                ratios = (found["OpenSearch", task] / found[name, task] for task in TASKS)
                cells = [f"{cell} ({ratio:.2f}x)" for cell, ratio in zip(cells, ratios)]
            elif not is_first:
                growth = (found[name, task] / first[name, task] for task in TASKS)
                cells = [
                    f"{cell} ({times:.1f} times as long)" for cell, times in zip(cells, growth)
                ]
            rows.append([f"{count:,}", name, *cells])
    if given.prepare:
        return
    harness.print_machine()
    harness.print_table(["records", "p50 over HTTP", *TASKS], rows)


if __name__ == "__main__":
    main()
