"""Query `flowrt search` from many clients while another process indexes and deletes.

    .venv/bin/python scripts/soak.py [--clients 64] [--seconds 300] [--pause 0.5]

It uses the tests' flows, which need no model. It fails on any error, on a reply that is not the
client's own, on a half-written document, and on memory that grows.
"""

import argparse
import http.client
import itertools
import json
import multiprocessing
import random
import re
import statistics
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
sys.path.insert(0, str(Path(__file__).parent / "bench"))

from harness import family_memory

from flowrt import Document, Flow
from support import Project

CHANGING = 1000
MAX_GROWTH = 0.10


def changing(number: int, edition: int) -> Document:
    text = f"Shared topic{number % 50} of edition{edition}. Shared ending of edition{edition}."
    return Document(id=f"changing{number}", text=text, tags={"edition": edition})


def write(project: Project, deadline: float, rounds) -> None:
    chance = random.Random(0)
    with Flow.load(project.index_flow, project.workspace) as flow:
        while time.monotonic() < deadline:
            rounds.value += 1
            numbers = chance.sample(range(CHANGING), 30)
            assert flow.index(changing(n, rounds.value) for n in numbers[:20]).indexed == 20
            assert not flow.delete(f"changing{n}" for n in numbers[20:]).failed
            time.sleep(0.5)


def fault_in(answer: dict, text: str, client: int, retrieval: str) -> str | None:
    ids = [match["id"] for match in answer["matches"]]
    if answer["text"] != text or (retrieval != "dense" and f"client{client}" not in ids):
        return "wrong reply"
    for match in answer["matches"]:
        texts = [match["text"], *(chunk["text"] for chunk in match["chunks"])]
        editions = {int(n) for each in texts for n in re.findall(r"edition(\d+)", each)}
        if not match["text"] or editions - {match["tags"].get("edition")}:
            return "half-written document"
    return None


def query(port: int, client: int, deadline: float, pause: float) -> tuple[Counter, list, int]:
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=60)
    chance, ends, seconds, newest = random.Random(client), Counter(), [], 0
    for number in itertools.count():
        time.sleep(chance.uniform(0, 2 * pause))
        if (started := time.monotonic()) > deadline:
            break
        text = f"client{client} topic{chance.randrange(50)} call{number}"
        retrieval = chance.choice(["hybrid", "dense", "keyword"])
        body = {"data": [text], "retrieval": retrieval, "top_k": 30}
        connection.request("POST", "/api/search", json.dumps(body).encode())
        response = connection.getresponse()
        answers = json.load(response)["search"]["docs"]
        seconds.append(time.monotonic() - started)
        if response.status != 200:
            ends[f"status {response.status}"] += 1
            continue
        ends[fault_in(answers[0], text, client, retrieval) or "right"] += 1
        newest = max([newest, *(each["tags"].get("edition", 0) for each in answers[0]["matches"])])
    return ends, seconds, newest


def soak(project: Project, server: int, port: int, options: argparse.Namespace) -> bool:
    deadline = time.monotonic() + options.seconds
    processes = multiprocessing.get_context("spawn")
    rounds = processes.Value("i")
    writer = processes.Process(target=write, args=(project, deadline, rounds))
    writer.start()
    memory = []
    with ThreadPoolExecutor(options.clients) as pool:
        clients = [
            pool.submit(query, port, n, deadline, options.pause) for n in range(options.clients)
        ]
        while time.monotonic() < deadline:
            memory.append(family_memory(server) / 1e6)
            time.sleep(options.seconds / 50)
    writer.join()
    ends, seconds, newest = zip(*(client.result() for client in clients))
    total = sum(ends, Counter())
    cuts = statistics.quantiles(itertools.chain(*seconds), n=100)
    size = len(memory) // 5
    fifths = [statistics.median(memory[n * size : (n + 1) * size]) for n in range(5)]
    print(f"replies: {dict(total)}; p50 {cuts[49] * 1e3:.1f} ms, p99 {cuts[98] * 1e3:.1f} ms")
    print(f"rounds of 20 writes and 10 deletes: {rounds.value}; the newest seen: {max(newest)}")
    print("the server's memory (PSS) by fifth of the run:", *(f"{each:.0f} MB" for each in fifths))
    # The first fifth is the warm-up.
    is_flat = fifths[-1] <= fifths[1] * (1 + MAX_GROWTH)
    return list(total) == ["right"] and is_flat and writer.exitcode == 0 and max(newest) > 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--clients", type=int, default=64)
    parser.add_argument("--seconds", type=float, default=300)
    parser.add_argument("--pause", type=float, default=0.5, help="a client's mean rest, in seconds")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        project = Project(Path(folder))
        with Flow.load(project.index_flow, project.workspace) as flow:
            flow.index(Document(id=f"client{n}", text=f"client{n}") for n in range(options.clients))
            flow.index(changing(number, 0) for number in range(CHANGING))
        with project.start("search", "--port", 0) as server:
            try:
                port = int(re.search(r"serving on .*:(\d+)", server.stderr.readline())[1])
                passed = soak(project, server.pid, port, options)
            finally:
                server.terminate()
                print(server.stderr.read().removesuffix("interrupted\n"), end="", file=sys.stderr)
    sys.exit(0 if passed else "the soak failed")


if __name__ == "__main__":
    main()
