"""Snapshots of Reuters: resharding, the cost to a live search, loading OpenSearch, and memory."""

import argparse
import contextlib
import http.client
import json
import random
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import harness
import numpy as np
from harness import FLOWRT

from flowrt import Document, Flow

PARTS = ("reshard", "live", "opensearch", "memory")
NOISE = Path(__file__).parent / "peers/snapshots_noise.py"
INDEX_FLOW = harness.ROOT / "flows/index.yml"
SINK = '{{pods: [{{name: sink, uses: OpenSearchSink, with: {{url: "{url}", index: {index}}}}}]}}'


def flowrt(*arguments: object) -> harness.Run:
    return harness.measure([*FLOWRT, *arguments], sample_seconds=0.1)


def real_index(data: Path) -> tuple[Path, float]:
    """Reuters by the shipped flow, and how long that took. Delete the folder to build it anew."""
    folder = harness.CACHE / "reuters-index"
    workspace, timing = folder / "workspace", folder / "seconds"
    if not timing.exists():
        shutil.rmtree(folder, ignore_errors=True)
        # The model's download is no part of the time.
        corpus = data / "reuters/corpus.jsonl"
        flowrt("run", INDEX_FLOW, corpus, "--limit", 1, "--until", "encode")
        command = [*FLOWRT, "index", INDEX_FLOW, corpus, "--set", "SHARDS=2", "-w", workspace]
        timing.write_text(str(harness.measure(command).seconds))
    return workspace, float(timing.read_text())


def exported(workspace: Path) -> list[str]:
    return sorted(flowrt("export", "-w", workspace).output.splitlines())


def reshard(workspace: Path, snapshot: Path, work: Path, first_run: float, rounds: int) -> None:
    status = json.loads(flowrt("status", "--json", "-w", workspace).output)
    commands = {
        "snapshot": ["snapshot", work / "new", "-w", workspace],
        "reindex": ["reindex", snapshot, INDEX_FLOW, "--set", "SHARDS=8", "-w", work / "new"],
    }
    seconds: dict[str, list[float]] = {name: [] for name in commands}
    for _ in range(rounds):
        for name, command in commands.items():
            shutil.rmtree(work / "new", ignore_errors=True)
            seconds[name].append(flowrt(*command).seconds)
    new = json.loads(flowrt("status", "--json", "-w", work / "new").output)
    assert (new["shards"], new["chunks"]) == (8, status["chunks"])
    assert exported(work / "new") == exported(workspace)
    medians = {name: statistics.median(each) for name, each in seconds.items()}
    medians["both"] = sum(medians.values())
    harness.print_table(
        [f"{status['documents']:,} documents, 2 to 8 shards", "s", f"of {first_run:.0f} s"],
        [(name, f"{each:.1f}", f"{each / first_run:.1%}") for name, each in medians.items()],
    )


@contextlib.contextmanager
def searching(workspace: Path) -> Iterator[http.client.HTTPConnection]:
    command = [*FLOWRT, "search", INDEX_FLOW.with_name("query.yml"), "--port", "0", "-w", workspace]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            yield http.client.HTTPConnection(
                re.findall(r"http://(\S+)", server.stderr.readline())[0]
            )
        finally:
            server.terminate()


def live(workspace: Path, titles: list[str], work: Path, rounds: int) -> None:
    rng = random.Random(0)

    def ask_while(going_on: Callable[[], bool]) -> Iterator[float]:
        while going_on():
            body, started = json.dumps({"data": [rng.choice(titles)]}), time.perf_counter()
            client.request("POST", "/api/search", body, {"Content-Type": "application/json"})
            reply = client.getresponse().read()
            yield 1e3 * (time.perf_counter() - started)
            assert json.loads(reply)["search"]["docs"][0]["matches"]

    def ask_for(seconds: float) -> list[float]:
        deadline = time.monotonic() + seconds
        return list(ask_while(lambda: time.monotonic() < deadline))

    usual, during, seconds = [], [], []
    with searching(workspace) as client:
        ask_for(1)
        for number in range(rounds):
            usual += ask_for(3)
            command, started = [*FLOWRT, "snapshot", work / f"live{number}"], time.monotonic()
            with subprocess.Popen([*command, "-w", workspace], stdout=subprocess.DEVNULL) as taking:
                during += ask_while(lambda: taking.poll() is None)
            assert not taking.returncode
            seconds.append(time.monotonic() - started)
    label = f"during a snapshot of {statistics.median(seconds):.1f} s"
    harness.print_table(
        ["hybrid queries, back to back", "queries", "p50 ms", "p99 ms"],
        [
            (name, len(each), *(f"{ms:.2f}" for ms in np.percentile(each, [50, 99])))
            for name, each in {"usual": usual, label: during}.items()
        ],
    )


def opensearch(prefix: Path, workspace: Path, snapshot: Path, work: Path, rounds: int) -> None:
    from services import ask, running_opensearch

    originals, ours, theirs = exported(workspace), [], []
    with running_opensearch(prefix, heap="1g") as url:
        # The first round warms the JVM up.
        for n in range(rounds + 1):
            (flow := work / "sink.yml").write_text(SINK.format(url=url, index=f"loaded{n}"))
            ours.append(flowrt("reindex", snapshot, flow, "-w", work / f"sent{n}").seconds)
            ask(url, "POST", "/_refresh")
            copy = {"source": {"index": f"loaded{n}"}, "dest": {"index": f"copied{n}"}}
            started = time.perf_counter()
            ask(url, "POST", "/_reindex", copy)
            theirs.append(time.perf_counter() - started)
            ask(url, "POST", "/_refresh")
            for index in (f"loaded{n}", f"copied{n}"):
                assert ask(url, "GET", f"/{index}/_count")["count"] == len(originals)
        flow.write_text("{pods: [{name: doc_idx, uses: DocumentIndexer}]}")
        source = url.replace("http", "opensearch") + "/loaded0"
        back = flowrt("index", flow, source, "--collection", "default", "-w", work / "back")
    assert exported(work / "back") == originals
    seconds = {
        "flowrt reindex into OpenSearch": statistics.median(ours[1:]),
        "OpenSearch's _reindex": statistics.median(theirs[1:]),
        "flowrt index from OpenSearch, every field equal": back.seconds,
    }
    harness.print_table(
        [f"{len(originals):,} documents", "s", "docs/s"],
        [(name, f"{each:.1f}", f"{len(originals) / each:,.0f}") for name, each in seconds.items()],
    )


def memory(articles: list[dict[str, Any]], work: Path) -> None:
    # One chunk a document, with a random vector as wide as the default model's.
    text = re.sub(r"TextEncoder\n.*\n.*", f"{NOISE}:Noise", INDEX_FLOW.read_text())
    (whole := work / "whole.yml").write_text(re.sub(r"TextSegmenter\n.*\n.*", "_pass", text))
    # This flow differs, so that `reindex` cannot just copy rows.
    (other := work / "other.yml").write_text(whole.read_text().replace("chunk_seg", "renamed"))
    peaks: dict[str, list[str]] = {"snapshot": [], "restore": [], "reindex": []}
    for times in (1, 10):
        old, saved, new = (work / f"{name}{times}" for name in ("old", "saved", "new"))
        with Flow.load(whole, old, lazy=True) as running:
            running.index(
                Document(id=f"{copy}-{n}", text=f"{copy} {each['text']}", tags={"t": each["title"]})
                for copy in range(times)
                for n, each in enumerate(articles)
            )
        for name, arguments in {
            "snapshot": [saved, "-w", old],
            "restore": [saved, "-w", new],
            "reindex": [saved, other, "--replace", "-w", new],
        }.items():
            run = flowrt(name, *arguments, "--json")
            counts = json.loads(run.output)
            assert counts.get("documents", counts.get("indexed")) == times * len(articles)
            peaks[name].append(f"{run.megabytes:.0f}")
    harness.print_table(
        ["peak MB (PSS)", *(f"{times * len(articles):,} documents" for times in (1, 10))],
        [(name, *each) for name, each in peaks.items()],
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(PARTS)}; by default all")
    parser.add_argument("--workspace", type=Path, help="Reuters in 2 shards; by default cached")
    parser.add_argument("--indexing-seconds", type=float, help="how long building it took")
    parser.add_argument("--documents", type=int, default=8000, help="the smaller size for `memory`")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    parts, rounds = options.parts or PARTS, options.rounds
    workspace, first_run = options.workspace, options.indexing_seconds
    if workspace and "reshard" in parts and not first_run:
        parser.error("--workspace needs its --indexing-seconds")
    if not workspace and set(parts) != {"memory"}:
        workspace, first_run = real_index(options.data)
    if "opensearch" in parts:
        sys.path.append(str(harness.ROOT / "tests"))
        from services import install_opensearch

        prefix = install_opensearch()
        harness.isolate()
    harness.print_machine()
    articles = harness.reuters(options.data)
    with tempfile.TemporaryDirectory() as name:
        work = Path(name)
        if "memory" in parts:
            memory(articles[: options.documents], work)
        if set(parts) == {"memory"}:
            return
        flowrt("snapshot", snapshot := work / "snapshot", "-w", workspace)
        if "reshard" in parts:
            reshard(workspace, snapshot, work, first_run, rounds)
        if "live" in parts:
            live(workspace, [each["title"] for each in articles if each["title"]], work, rounds)
        if "opensearch" in parts:
            opensearch(prefix, workspace, snapshot, work, rounds)


if __name__ == "__main__":
    main()
