"""Remote encoders and sinks against a local service, beside LangChain and gql-ingest.

Usage: remote.py DATA_FOLDER [embeddings] [limits] [graphql]
"""

import argparse
import json
import random
import statistics
import subprocess
import sys
import tempfile
import urllib.request
from pathlib import Path
from typing import Any

import harness

HERE = Path(__file__).parent
LATENCY = 0.1
# One text a request takes so long that it gets only a sample, and is scaled up.
SAMPLE = 30
LIMIT, LIMITED_BATCH = 50, 16
MUTATION = "mutation($number: Int!, $seconds: Float!) { add(n: $number, s: $seconds) { id } }"


class Benchmarks:
    def __init__(self, options: argparse.Namespace, url: str, folder: Path) -> None:
        self.options, self.url, self.folder = options, url, folder
        articles = [each["text"] for each in harness.reuters(options.data)]
        self.texts = [text for text in articles if text.strip()]

    def write(self, name: str, content: Any) -> Path:
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(content if isinstance(content, str) else json.dumps(content))
        return path

    def reset(self, per_second: float = 0) -> dict[str, Any]:
        with urllib.request.urlopen(f"{self.url}/reset?per_second={per_second}", b"") as reply:
            return json.load(reply)

    def embed(self, name: str, texts: list[str], keys: Any = None, **arguments: Any) -> harness.Run:
        pod = {"uses": "OpenAIEncoder", "with": {"model": "m", "url": self.url, **arguments}}
        flow = self.write("embed.yml", {"pods": [pod | (keys or {})]})
        python, target = (sys.executable, flow) if name == "flowrt" else (langchain(), self.url)
        file = self.write("texts.json", texts)
        return harness.measure([python, HERE / "remote_clients.py", name, target, file], 60)

    def embeddings(self) -> None:
        runs: dict[str, list[harness.Run]] = {"flowrt": [], "langchain": []}
        for _ in range(self.options.rounds):
            for name, results in runs.items():
                results.append(self.embed(name, self.texts))
        single = float(self.embed("one-by-one", self.texts[:SAMPLE]).output)
        rows = [
            [
                f"one text a request, scaled from {SAMPLE}",
                f"{single / SAMPLE * len(self.texts):.0f}",
                "",
            ]
        ]
        for name, results in runs.items():
            seconds = zip(*((float(run.output), run.seconds) for run in results))
            rows.append([name, *(f"{statistics.median(each):.2f}" for each in seconds)])
        harness.print_table([f"{len(self.texts):,} texts", "s, after imports", "s, command"], rows)

    def limits(self) -> None:
        rows, texts = [], self.texts[: round(self.options.seconds * LIMIT * LIMITED_BATCH)]
        for name, budget in {"stated": {"requests_per_minute": 60 * LIMIT}, "learned": {}}.items():
            self.reset(LIMIT)
            self.embed("flowrt", texts, {"batch_size": LIMITED_BATCH}, **budget)
            seen = self.reset()
            rate = seen["accepted"] / seen["seconds"] / LIMIT
            refused = seen["refused"] / (seen["accepted"] + seen["refused"])
            rows.append([name, seen["accepted"], f"{rate:.1%}", f"{refused:.1%}"])
        harness.print_table([f"limit of {LIMIT}/s", "calls", "of that rate", "refused"], rows)

    def graphql(self) -> None:
        self.write("gql/graphql/rows.graphql", MUTATION)
        rows = []
        for concurrency in self.options.concurrency:
            ideal = concurrency / LATENCY
            # gql-ingest works in lock-step groups at a steady rate, so fewer rows tell as much.
            for name, share in (("flowrt", 1), ("gql-ingest", 0.08)):
                count = concurrency * max(1, round(self.options.seconds * share / LATENCY))
                self._write_rows(count)
                self.reset()
                run = harness.measure(self._sink_command(name, concurrency), 60)
                seen = self.reset()
                assert sorted(seen["rows"]) == list(range(count)), f"{name} lost or repeated rows"
                shares = (count / seconds / ideal for seconds in (seen["seconds"], run.seconds))
                rate = f"{count / seen['seconds']:.0f}"
                rows.append([concurrency, name, count, rate, *(f"{each:.1%}" for each in shares)])
        headings = ["concurrency", "", "rows", "rows/s", "of concurrency/latency", "with start-up"]
        harness.print_table(headings, rows)

    def _write_rows(self, count: int) -> None:
        """Each row names its latency. They are spread exponentially."""
        rng = random.Random(count)
        waits = [rng.expovariate(1) for _ in range(count)]
        scale = LATENCY / statistics.mean(waits)
        lines = (f"{number},{wait * scale:.5f}\n" for number, wait in enumerate(waits))
        self.write("gql/data/rows.csv", "number,seconds\n" + "".join(lines))

    def _sink_command(self, name: str, concurrency: int) -> list[object]:
        url, home = f"{self.url}/graphql", self.folder / "gql"
        if name == "flowrt":
            arguments = {"url": url, "mutation": "graphql/rows.graphql"}
            pod = {"uses": "GraphQLSink", "with": arguments, "concurrency": concurrency}
            flow, workspace = (
                self.write("gql/flow.yml", {"pods": [pod]}),
                tempfile.mkdtemp(dir=home),
            )
            return [
                *harness.FLOWRT,
                "index",
                flow,
                home / "data/rows.csv",
                "-w",
                workspace,
                "--json",
            ]
        files = {"dataFile": "data/rows.csv", "graphqlFile": "graphql/rows.graphql"}
        mapping = {"number": "number", "seconds": "seconds"}
        self.write("gql/mappings/rows.json", files | {"mapping": mapping})
        parallel = {"concurrency": concurrency, "preserveRowOrder": False}
        self.write("gql/config.yaml", {"parallelProcessing": parallel})
        return [gql_ingest(), "--endpoint", url, "--config", home, "--quiet"]


def langchain() -> str:
    return harness.peer_python("langchain", "langchain-openai")


def gql_ingest() -> Path:
    folder = harness.CACHE / "envs/gql-ingest"
    if not (program := folder / "node_modules/.bin/gql-ingest").exists():
        subprocess.run(
            ["npm", "install", "--prefix", folder, "@jackchuka/gql-ingest@3.1.1"], check=True
        )
    return program


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("parts", nargs="*", default=["embeddings", "limits", "graphql"])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=15, help="of each paced run, ideally")
    parser.add_argument("--concurrency", type=int, nargs="+", default=[10, 50, 200])
    options = parser.parse_args()
    langchain()
    gql_ingest()
    harness.isolate()
    harness.print_machine()
    command = [sys.executable, HERE / "remote_server.py"]
    with (
        subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server,
        tempfile.TemporaryDirectory() as folder,
    ):
        try:
            benchmarks = Benchmarks(options, server.stdout.readline().strip(), Path(folder))
            for part in options.parts:
                getattr(benchmarks, part)()
        finally:
            server.kill()


if __name__ == "__main__":
    main()
