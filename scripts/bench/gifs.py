"""GIF search with the shipped flows: accuracy, speed beside PyTorch, and memory.

    gifs.py accuracy|speed|memory DATA

DATA holds gifs/, video/, photos/ and formats/exif-orientation/. It needs the `vision` extra.
"""

import argparse
import json
import os
import random
import shutil
import statistics
import sys
import tempfile
from pathlib import Path

import gifs_copies
import harness
import numpy as np

from flowrt import Document, Flow

INDEX, QUERY = (harness.ROOT / "flows/gif" / name for name in ("index.yml", "query.yml"))
# Each of these pairs shows one clip.
TWINS = {
    "bagel.gif": "spiderman-bagel.gif",
    "thats-not-how-this-works.mp4": "thats-not-how-this-works.gif",
}


def index(workspace, inputs, expected, *options):
    command = [*harness.FLOWRT, "index", INDEX, *inputs, "-w", workspace, "--json", *options]
    run = harness.measure(command)
    if (indexed := json.loads(run.output)["indexed"]) != expected:
        raise SystemExit(f"{indexed} of {expected} files were indexed")
    return run


def names(flow, blobs, top_k=10):
    queries = [Document(blob=blob) for blob in blobs]
    answers = flow.search(queries, top_k=top_k)
    return [[Path(match.id).name for match in answer.matches] for answer in answers]


def accuracy(options, scratch):
    data, copies = options.data, gifs_copies.queries(options.data)
    originals = {path.name: path for path in gifs_copies.originals(data)}
    turned = sorted((data / "formats/exif-orientation").glob("*.jpg"))
    folders = [*(data / name for name in ("gifs", "video", "photos")), *turned]
    found = {}
    for shards in (8, 1):
        workspace = scratch / str(shards)
        index(workspace, folders, len(originals) + len(turned), "--set", f"SHARDS={shards}")
        with Flow.load(QUERY, workspace) as flow:
            found[shards] = names(flow, copies.values())
            twins = names(flow, [originals[name].read_bytes() for name in TWINS], 2)
            upright = names(flow, [path.read_bytes() for path in turned], len(turned))
    misses = {name: best[0] for name, best in zip(copies, found[8]) if best[0] != name}
    photos = {path.name for path in turned}
    harness.print_table(
        ["check", "passed", "of"],
        [
            ("an altered copy finds its original first", len(copies) - len(misses), len(copies)),
            ("a twin is among the first two", sum(map(list.count, twins, TWINS.values())), 2),
            ("a turned photo finds all eight", sum(set(n) == photos for n in upright), len(turned)),
            ("1 and 8 shards give one top 10", sum(map(list.__eq__, *found.values())), len(copies)),
        ],
    )
    print("missed:", misses)


def speed(options, scratch):
    """The peer is handed the frames that flowrt samples, and stores nothing."""
    real, folder = sorted((options.data / "gifs").iterdir()), scratch / "gifs"
    with Flow.load(INDEX, scratch / "unused", lazy=True) as flow:
        docs = list(flow.map(Document(uri=path.resolve().as_uri()) for path in real))
    ours = np.array([chunk.embedding for doc in docs for chunk in doc.chunks] * options.repeat)
    sampled = {}
    for number in range(options.repeat):
        shutil.copytree(options.data / "gifs", folder / str(number))
        for path, doc in zip(real, docs):
            sampled[str(folder / str(number) / path.name)] = [c.tags["frame"] for c in doc.chunks]
    (scratch / "frames.json").write_text(json.dumps(sampled))
    peer = [sys.executable, Path(__file__).with_name("gifs_peer.py"), scratch / "frames.json"]
    quiet = os.environ | {"HF_HUB_DISABLE_PROGRESS_BARS": "1"}
    results = {}
    for turn in range(options.rounds):
        run = index(scratch / f"workspace-{turn}", [folder], len(sampled))
        results.setdefault("flowrt", []).append((run.seconds, run.seconds, run.megabytes, 1))
        for size in options.peer_sizes:
            run = harness.measure([*peer, size, scratch / "peer.npy"], env=quiet)
            agreement = float((np.load(scratch / "peer.npy") * ours).sum(1).mean())
            if agreement < 0.5:
                raise SystemExit(f"the peer's vectors are unlike flowrt's: cosine {agreement}")
            row = (run.seconds, float(run.output), run.megabytes, agreement)
            results.setdefault(f"PyTorch, {size} pixels", []).append(row)
    print(f"{len(sampled)} GIFs, {len(ours)} frames")
    rows = []
    for name, runs in results.items():
        whole, loop, megabytes, agreement = map(statistics.median, zip(*runs))
        rates = (f"{len(sampled) / seconds:.1f}" for seconds in (whole, loop))
        rows.append((name, *rates, round(megabytes), f"{agreement:.3f}"))
    harness.print_table(["", "GIFs/s", "less the peer's start-up", "MB", "cosine to flowrt"], rows)


def memory(options, scratch):
    """The GIFs have up to four frames of 95 pixels, and the model sees 28, to keep it short."""
    rng, rows = random.Random(0), []
    clips = [
        [(image.resize((112, 112)), 250) for image, _ in frames[:: max(1, len(frames) // 8)][:8]]
        for frames in map(gifs_copies.read_halved, sorted((options.data / "gifs").iterdir()))
    ]
    small = ["--set", "IMAGE_SIZE=28"]
    # The one-time export is no part of a run's memory.
    index(scratch / "export", [min((options.data / "gifs").iterdir())], 1, *small)
    for count in (400, 4000):
        folder, workspace = scratch / f"gifs-{count}", scratch / f"workspace-{count}"
        folder.mkdir()
        for n in range(count):
            (folder / f"{n}.gif").write_bytes(gifs_copies.altered(clips[n % len(clips)], rng))
        run = index(workspace, [folder], count, *small)
        rows.append((count, round(run.megabytes), round(gifs_copies.megabytes_in(workspace))))
    harness.print_table(["GIFs", "peak MB, all processes", "MB on disk"], rows)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (accuracy, speed, memory)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("data", type=Path)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--repeat", type=int, default=2, help="times that each GIF is timed")
    parser.add_argument("--peer-sizes", type=int, nargs="+", default=[224, 112])
    arguments = parser.parse_args()
    harness.print_machine()
    with tempfile.TemporaryDirectory() as temporary:
        parts[arguments.part](arguments, Path(temporary))
