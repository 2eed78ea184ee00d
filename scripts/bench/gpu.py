"""Text to a hybrid index on a GPU, beside sentence-transformers' `encode` alone."""

import argparse
import json
import shutil
import statistics
import tempfile
import time
from pathlib import Path

import harness
import numpy as np
from main_job import PEERS, flowrt_output, write_input

from flowrt import Document, Flow
from flowrt_executors.models import ModelFiles

FLOW = harness.ROOT / "flows/index.yml"
ARTICLES = 18_000


def write_copies(path, count):
    """Each copy's first word becomes a number, so that no vector can be reused."""
    texts = [json.loads(line)["text"] for line in path.read_text().splitlines()]
    rests = [text.split(maxsplit=1)[-1] for text in texts]
    rows = [
        {"id": str(n), "text": f"{n // len(texts)} {rests[n % len(texts)]}"} for n in range(count)
    ]
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return rows


def time_when_warm(rows, workspace, variables):
    with Flow.load(FLOW, workspace=workspace, variables=variables) as flow:
        flow.start()
        started = time.perf_counter()
        report = flow.index(Document(**row) for row in rows)
        seconds = time.perf_counter() - started
    assert report.indexed == len(rows), report
    return seconds


def check_search_on_the_cpu(rows, workspace, model):
    with Flow.load(FLOW.with_name("query.yml"), workspace, {"MODEL": model}) as flow:
        queries = [Document(text=row["text"]) for row in rows[:50]]
        found = flow.search(queries, top_k=1, retrieval="dense")
    assert min(query.matches[0].score for query in found) > 0.95


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with reuters/corpus.jsonl")
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--documents", type=int, default=144_000)
    parser.add_argument("--shards", type=int, nargs="+", default=[2, 4])
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--peer-python", help="an interpreter that has sentence-transformers")
    arguments = parser.parse_args()
    peer = arguments.peer_python or harness.peer_python("gpu", "sentence-transformers")
    files, count = ModelFiles(arguments.model), arguments.documents

    warm, whole = {}, {}
    with tempfile.TemporaryDirectory() as scratch:
        source, target = Path(scratch, "input.jsonl"), Path(scratch, "target")
        write_input(arguments.data, source, ARTICLES, files.tokenizer(), files.window())
        rows = write_copies(source, count)
        for _ in range(arguments.rounds):
            script = PEERS / "gpu_sentence_transformers.py"
            run = harness.measure([peer, script, arguments.model, source], 5)
            theirs = json.loads(run.output)
            assert theirs["count"] == count
            warm.setdefault("sentence-transformers", []).append(theirs["seconds"])
            whole.setdefault("sentence-transformers", []).append(run.seconds)
            for shards in arguments.shards:
                name = f"flowrt, {shards} shards"
                variables = {"MODEL": arguments.model, "SHARDS": str(shards)}
                shutil.rmtree(target, ignore_errors=True)
                warm.setdefault(name, []).append(time_when_warm(rows, target, variables))
                shutil.rmtree(target)
                options = [f"--set={key}={value}" for key, value in variables.items()]
                command = [*harness.FLOWRT, "index", FLOW, source, "-w", target, *options]
                whole.setdefault(name, []).append(harness.measure(command, 5).seconds)
                ours = flowrt_output(target)
                assert ours["count"] == count and np.dot(ours["probe"], theirs["probe"]) > 0.9999
        check_search_on_the_cpu(rows, target, arguments.model)

    def figures(times, name):
        seconds = statistics.median(times[name])
        ratio = statistics.median(times["sentence-transformers"]) / seconds
        return f"{count / seconds:.0f}", f"{ratio:.2f}"

    harness.print_machine()
    harness.print_table(
        ["contestant", "docs/s, model loaded", "ratio", "docs/s, whole command", "ratio"],
        [(name, *figures(warm, name), *figures(whole, name)) for name in warm],
    )


if __name__ == "__main__":
    main()
