"""What a rerun costs: the Reuters articles as one file each, and as one JSON Lines file.

Targets: with no change, under 1% of the first run and no model loaded; with 1% of the articles
edited, under 3%. `--case memory` reads 100 MB and 1 GB of records, which must take the same memory.
"""

import argparse
import csv
import json
import random
import statistics
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Any

from harness import FLOWRT, ROOT, family_memory, measure, print_machine, print_table, reuters

Article = dict[str, Any]

ADDED = " The zanzibar quince harvest was revised."
QUERY = "OPEC agrees to cut oil output"


def save(case: str, source: Path, articles: list[Article], changed: list[Article]) -> None:
    if case == "jsonl":
        source.write_text("".join(json.dumps(each) + "\n" for each in articles))
        return
    for each in changed:
        path = source / each["date"][:7] / f"{each['_id']}.txt"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"{each['title']}\n{each['text']}")


def flowrt(workspace: Path, *arguments: object) -> list[str]:
    return [*FLOWRT, *map(str, arguments), "-w", str(workspace)]


def rerun_costs(case: str, articles: list[Article], flow: Path, folder: Path) -> list[list[object]]:
    source, workspace = (
        folder / ("articles.jsonl" if case == "jsonl" else "articles"),
        folder / case,
    )
    total = len(articles)

    def index(indexed: int) -> float:
        run = measure(flowrt(workspace, "index", flow, source, "--json"), sample_seconds=3600)
        summary = json.loads(run.output)
        assert (summary["indexed"], summary["unchanged"]) == (indexed, total - indexed), summary
        assert indexed or not any(pod["busy_seconds"] for pod in summary["pods"].values())
        return run.seconds

    save(case, source, articles, articles)
    first = index(total)
    unchanged = statistics.median(index(0) for _ in range(3))
    edited = random.Random(0).sample(articles, max(1, total // 100))
    for article in edited:
        article["text"] += ADDED
    save(case, source, articles, edited)
    after_edits = index(len(edited))
    print(f"{case}: {first:.1f} s, then {unchanged:.2f} s and {after_edits:.2f} s", flush=True)

    # As a phrase, because some articles have one of these words already.
    search = flowrt(workspace, "query", '"zanzibar quince"', "--retrieval", "keyword", "--json")
    reply = json.loads(subprocess.check_output([*search, "--top-k", str(len(edited) + 1)]))
    assert len(reply["search"]["docs"][0]["matches"]) == len(edited)
    for command in (["status"], ["query", QUERY, "--top-k", 3]):
        print(f"$ flowrt {' '.join(map(str, command))}", flush=True)
        subprocess.run(flowrt(workspace, *command), check=True)
    return [
        [case, "first run", f"{first:.1f}", f"{total / first:.0f} docs/s", ""],
        [case, "no change", f"{unchanged:.2f}", f"{unchanged / first:.2%}", "under 1%"],
        [case, "1% edited", f"{after_edits:.2f}", f"{after_edits / first:.2%}", "under 3%"],
    ]


def reading_memory(suffix: str, megabytes: int, text: str, folder: Path) -> list[object]:
    source, flow = folder / f"rows.{suffix}", folder / "pass.yml"
    flow.write_text("pods: [{name: nothing}]")
    rows = megabytes * 1_000_000 // len(text)
    with source.open("w", newline="") as file:
        if suffix == "csv":
            csv.writer(file).writerows([("id", "text"), *((n, text) for n in range(rows))])
        else:
            file.writelines(json.dumps({"id": n, "text": text}) + "\n" for n in range(rows))
    with (
        subprocess.Popen([*FLOWRT, "run", flow, source], stdout=subprocess.PIPE) as run,
        subprocess.Popen(["wc", "-l"], stdin=run.stdout, stdout=subprocess.PIPE) as count,
    ):
        peak = 0
        while run.poll() is None:
            peak = max(peak, family_memory(run.pid))
            time.sleep(0.1)
        assert (run.returncode, int(count.communicate()[0])) == (0, rows)
    source.unlink()
    return [suffix, megabytes, f"{rows:,}", f"{peak / 1e6:.0f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--case", choices=["files", "jsonl", "memory"], action="append")
    parser.add_argument("--articles", type=int, help="use only the first so many")
    parser.add_argument("--flow", type=Path, default=ROOT / "flows/index.yml")
    options = parser.parse_args()
    cases = options.case or ["files", "jsonl", "memory"]
    print_machine()
    with tempfile.TemporaryDirectory() as name:
        for case in cases:
            articles = reuters(options.data)[: options.articles]
            if case == "memory":
                text = " ".join(each["text"] for each in articles[:100])[:10_000]
                sizes = [(suffix, size) for suffix in ("csv", "jsonl") for size in (100, 1000)]
                rows = [reading_memory(*size, text, Path(name)) for size in sizes]
                print_table(["format", "MB read", "rows", "peak MB (PSS)"], rows)
            else:
                rows = rerun_costs(case, articles, options.flow.resolve(), Path(name))
                print_table(["input", "run", "seconds", "against the first", "target"], rows)


if __name__ == "__main__":
    main()
