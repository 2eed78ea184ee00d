"""flowrt on Ray: the main job, scaling with replicas, and the ceiling of one gateway."""

import argparse
import json
import os
import secrets
import shutil
import statistics
import sys
import tempfile
import time
from pathlib import Path

import harness
import main_job
import numpy as np

from flowrt import Document, Flow

PEERS = Path(__file__).parent / "peers"
PODS = PEERS / "cluster_pods.py"
# What flowrt sets for a private Ray, for the peer too.
PRIVATE = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
LAUNCHERS = {"local": None, "Ray": "local"}


def job(arguments, scratch):
    """Every contestant is a process of its own, which also reports its time after start-up."""
    source, target = scratch / "input.jsonl", scratch / "target"
    main_job.write_input(arguments.data, source, arguments.documents, *arguments.tokenizing)
    ours = [sys.executable, PEERS / "cluster_flowrt.py", harness.ROOT / "flows/index.yml"]
    theirs = [arguments.peer, PEERS / "cluster_ray_data.py", arguments.model, main_job.INT8]
    commands = {
        "flowrt": [*ours, source, target],
        "flowrt on Ray": [*ours, source, target, "local"],
        "Ray Data + LanceDB, int8": [*theirs, source, target],
    }
    runs, reference = {name: [] for name in commands}, None
    for _ in range(arguments.rounds):
        for name, command in commands.items():
            shutil.rmtree(target, ignore_errors=True)
            run = harness.measure(command, env=os.environ | PRIVATE)
            output = json.loads(run.output)
            output |= main_job.flowrt_output(target) if name.startswith("flowrt") else {}
            reference = output["probe"] if reference is None else reference
            assert output["count"] == arguments.documents, name
            assert np.dot(reference, output["probe"]) > 0.95, name
            runs[name].append((output["seconds"], run.seconds, run.megabytes))
    medians = {name: list(map(statistics.median, zip(*runs[name]))) for name in runs}
    harness.print_table(
        ["contestant", "docs/s after start-up", "of local", "start and exit, s", "peak PSS, MB"],
        [
            (
                name,
                f"{arguments.documents / working:.1f}",
                f"{medians['flowrt'][0] / working:.0%}",
                f"{whole - working:.1f}",
                f"{megabytes:.0f}",
            )
            for name, (working, whole, megabytes) in medians.items()
        ],
    )


def flow_of(scratch, pods, ray):
    (scratch / "flow.yml").write_text(json.dumps({"pods": pods}))
    shutil.rmtree(scratch / "workspace", ignore_errors=True)
    return Flow.load(scratch / "flow.yml", scratch / "workspace", ray=ray)


def replicas(arguments, scratch):
    """Each document waits 50 ms. Every other setting is the default."""
    rows, first = [], None
    for count in arguments.replicas:
        pod = {"uses": f"{PODS}:Wait", "with": {"seconds": 0.05}, "replicas": count}
        docs = [Document(id=n, text="x") for n in range(int(count * arguments.seconds / 0.05))]
        loading = time.perf_counter()
        with flow_of(scratch, [pod], "local") as flow:
            started = time.perf_counter()
            assert sum(doc.tags["waited"] for doc in flow.map(docs)) == len(docs)
            rate = len(docs) / (time.perf_counter() - started)
        first = first or rate / count
        rows.append(
            (count, f"{rate:.1f}", f"{rate / count / first:.1%}", f"{started - loading:.1f}")
        )
    harness.print_table(["replicas on Ray", "docs/s", "of linear", "start, s"], rows)


def ceiling(arguments, scratch):
    """The gateway is this process. Its own CPU time gives the rate when workers are elsewhere."""
    text, blob = "word " * 200, np.random.default_rng(0).bytes(1 << 20)
    touch = [{"uses": f"{PODS}:Touch", "replicas": 2}]
    indexing = [
        {"uses": f"{PODS}:Vectors", "replicas": 2},
        {"name": "chunks", "uses": "ChunkIndexer"},
        {"name": "whole", "uses": "DocumentIndexer", "needs": "gateway"},
        {"needs": ["chunks", "whole"]},
    ]
    # Pods, a document's fields, documents in a request, and the bytes that cross for each.
    loads = {
        "requests of one short text": (touch, {"text": "x"}, 1, 1),
        "1 MB blobs, there and back": (touch, {"blob": blob}, 1, 2 * len(blob)),
        "indexing 1 KB texts, 384 floats back": (indexing, {"text": text}, 100, 1000 + 4 * 384),
    }
    rows = []
    for load, (pods, fields, size, nbytes) in loads.items():
        for launcher, ray in LAUNCHERS.items():
            with flow_of(scratch, pods, ray) as flow:
                count, wall, cpu = drive(flow, pods is indexing, fields, size, arguments.seconds)
            rates = count / wall, count / cpu
            volumes = [f"{rate * nbytes / 1e6:,.0f}" if nbytes > 1 else "" for rate in rates]
            rows.append((load, launcher, *(f"{rate:,.0f}" for rate in rates), *volumes))
    headings = ["docs/s", "docs per gateway CPU-s", "MB/s", "MB per gateway CPU-s"]
    harness.print_table(["load", "launcher", *headings], rows)
    ledger = sum(path.stat().st_size for path in scratch.glob("workspace/ledger.db*"))
    print(
        f"The ledger, which stays on the gateway's host: {ledger / count:.0f} bytes a document.\n"
    )


def drive(flow, writes, fields, size, seconds):
    """The count of documents, and the seconds of wall clock and of this process's CPU."""
    sent = 0

    def source():
        nonlocal sent
        while sent % size or time.perf_counter() - started < seconds:
            sent += 1
            yield Document(id=sent, **fields)

    started, cpu = time.perf_counter(), time.process_time()
    if writes:
        done = flow.index(source(), size).indexed
    else:
        done = sum(doc.tags["touched"] for doc in flow.map(source(), size))
    assert done == sent
    return done, time.perf_counter() - started, time.process_time() - cpu


PARTS = {part.__name__: part for part in (job, replicas, ceiling)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with reuters/corpus.jsonl")
    parser.add_argument("part", nargs="?", choices=PARTS, help="by default, all of them")
    parser.add_argument("--documents", type=int, default=2000)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--replicas", type=int, nargs="+", default=[1, 2, 4, 8, 16, 32, 64])
    parser.add_argument("--seconds", type=float, default=5, help="of each other measurement")
    arguments = parser.parse_args()
    if arguments.part in (None, "job"):
        packages = "ray[data]", "onnxruntime", "tokenizers<1", "lancedb"
        arguments.peer = harness.peer_python("ray-index", *packages)
        arguments.model = harness.CACHE / "minilm"
        arguments.tokenizing = main_job.copy_model(arguments.model)
    harness.isolate()
    harness.print_machine()
    for name in [arguments.part] if arguments.part else PARTS:
        with tempfile.TemporaryDirectory() as scratch:
            PARTS[name](arguments, Path(scratch))


if __name__ == "__main__":
    main()
