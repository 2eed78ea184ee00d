"""Durable `_bulk` of small records: flowrt with no encoder, beside OpenSearch, on 2 shards each.

    python scripts/bench/bulk.py [--records 1000000] [--rounds 3]

The records are made up: a Zipf keyword of 10,000 values, and an integer. Both servers get the same
bodies, made beforehand, and sync each request before they answer it. Each is warmed up first.
"""

import argparse
import contextlib
import http.client
import json
import re
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import orjson
from harness import FLOWRT, ROOT, isolate, print_machine, print_table

sys.path.insert(0, str(ROOT / "tests"))
from services import ask, install_opensearch, running_opensearch

PER_REQUEST = 5000
FLOW = "pods:\n  - {name: doc_idx, uses: DocumentIndexer, shards: 2}\n"
INDEX = {
    "settings": {"number_of_shards": 2, "number_of_replicas": 0},
    "mappings": {"properties": {"tag": {"type": "keyword"}, "value": {"type": "integer"}}},
}


def make_bodies(count):
    random = np.random.default_rng(0)
    weights = 1 / np.arange(1, 10_001)
    tags = random.choice(10_000, count, p=weights / weights.sum()).tolist()
    lines = [
        b'{"index":{"_id":"%d"}}\n{"tag":"t%d","value":%d}\n' % (id, tag, value)
        for id, (tag, value) in enumerate(zip(tags, random.integers(0, 1000, count).tolist()))
    ]
    return [b"".join(lines[at : at + PER_REQUEST]) for at in range(0, count, PER_REQUEST)]


def load(url, index, bodies, clients):
    """Documents a second. The replies are checked once the clock has stopped."""

    def post(body):
        with contextlib.closing(http.client.HTTPConnection(url.removeprefix("http://"))) as link:
            link.request("POST", f"/{index}/_bulk", body, {"Content-Type": "application/x-ndjson"})
            return link.getresponse().read()

    started = time.perf_counter()
    with ThreadPoolExecutor(clients) as pool:
        replies = list(pool.map(post, bodies))
    seconds = time.perf_counter() - started
    created = sum(
        item["index"]["status"] == 201 for each in replies for item in orjson.loads(each)["items"]
    )
    assert created == sum(body.count(b"\n") for body in bodies) // 2
    return created / seconds


def into_opensearch(url, bodies, clients, count):
    ask(url, "PUT", "/records", INDEX)
    rate = load(url, "records", bodies, clients)
    ask(url, "POST", "/records/_refresh")
    assert ask(url, "GET", "/records/_count")["count"] == count
    ask(url, "DELETE", "/records")
    return rate


def into_flowrt(bodies, clients, count):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "index.yml").write_text(FLOW)
        command = [*FLOWRT, "serve", "index.yml", "--port", "0"]
        with subprocess.Popen(command, cwd=folder, stderr=subprocess.PIPE, text=True) as server:
            try:
                url = re.search(r"http://[\d.:]+", server.stderr.readline())[0]
                load(url, "warm", bodies[:1], 1)
                rate = load(url, "records", bodies, clients)
            finally:
                server.send_signal(signal.SIGTERM)
        status = json.loads(subprocess.check_output([*FLOWRT, "status", "--json"], cwd=folder))
        assert status["collections"]["records"] == count
    return rate


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--records", type=int, default=1_000_000)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--clients", type=int, nargs="+", default=[1, 4])
    options = parser.parse_args()
    prefix = install_opensearch()
    isolate()
    print_machine()
    bodies, rows = make_bodies(options.records), []
    with running_opensearch(prefix, heap="2g") as url:
        # The JVM compiles its hot paths only once they have run for a while.
        into_opensearch(url, make_bodies(300_000), 4, 300_000)
        for clients in options.clients:
            job = bodies, clients, options.records
            rates = [(into_opensearch(url, *job), into_flowrt(*job)) for _ in range(options.rounds)]
            theirs, ours = map(statistics.median, zip(*rates))
            rows.append([clients, f"{theirs:,.0f}", f"{ours:,.0f}", f"{ours / theirs:.2f}x"])
    print_table(["clients", "OpenSearch, docs/s", "flowrt, docs/s", "ratio"], rows)


if __name__ == "__main__":
    main()
