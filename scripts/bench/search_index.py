"""The vector index alone, on 100,000 sentence vectors: flowrt, Chroma and bare faiss.

usage: search_index.py DATA
"""

import contextlib
import sys
import tempfile
from pathlib import Path

import harness
import search_data
from search_data import FOLDER, QUERIES
from search_runs import Contestant, Timings


def main():
    chroma = harness.peer_python("search-chroma", "chromadb")
    corpus = search_data.load(Path(sys.argv[1]))
    search_data.export(corpus)
    harness.isolate()
    harness.print_machine()
    with contextlib.ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=FOLDER)))
        commands = {
            "flowrt": (sys.executable, "search_flowrt.py", FOLDER, scratch / "flowrt"),
            "Chroma": (chroma, "search_chroma.py", FOLDER, scratch / "chroma"),
            "bare faiss, in memory": (sys.executable, "search_bare.py", FOLDER),
        }
        running = {name: stack.enter_context(Contestant(*each)) for name, each in commands.items()}
        timings = {name: Timings() for name in running}
        for start in range(0, QUERIES, 200):
            for name, contestant in running.items():
                timings[name].add(*contestant.time(start, start + 200))
    scores = corpus.query_vectors @ corpus.vectors.T
    builds = {name: float(each.first_line) for name, each in running.items()}
    rows = [
        (
            name,
            f"{each.p50:.2f} ms",
            f"{timings['Chroma'].p50 / each.p50:.1f}x",
            f"{search_data.recall(each.found, scores):.4f}",
            f"{builds[name]:.1f} s",
            f"{builds['Chroma'] / builds[name]:.1f}x",
        )
        for name, each in timings.items()
    ]
    harness.print_table(("index", "p50", "vs Chroma", "recall@10", "build", "vs Chroma"), rows)


if __name__ == "__main__":
    main()
