"""The runtime's own cost: three pods that read every document, beside Jina and Ray Data."""

import argparse
import json
import statistics
import subprocess
import sys
import time
from pathlib import Path

import harness

PEERS = Path(__file__).parent / "peers"
COLUMNS = {
    "docs_s": "docs/s, 100 a request",
    "requests_s": "requests/s, 1 a request",
    "p50_ms": "p50, ms",
    "launch_s": "launch to first reply, s",
}


def run(python, name):
    command = [python, PEERS / f"overhead_{name}.py", str(time.time())]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(f"{name} failed:\n{done.stderr[-3000:]}")
    return json.loads([line for line in done.stdout.splitlines() if line.startswith("{")][-1])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    pythons = {
        "flowrt": sys.executable,
        "bare": sys.executable,
        "jina": harness.peer_python("jina", "jina", "pydantic<2", "fastapi<0.116", "setuptools<80"),
        "ray": harness.peer_python("ray", "ray[data]"),
    }
    harness.isolate()
    rounds = [{n: run(python, n) for n, python in pythons.items()} for _ in range(arguments.rounds)]
    medians = {
        name: {
            key: statistics.median(each[name][key] for each in rounds) for key in rounds[0][name]
        }
        for name in pythons
    }
    rows = []
    for name, figures in medians.items():
        cells = dict.fromkeys(COLUMNS, "")
        for key, value in figures.items():
            cells[key] = f"{value:,.0f}" if value > 100 else f"{value:.2f}"
            if name != "flowrt":
                cells[key] += f" ({medians['flowrt'][key] / value:.2f}x)"
        rows.append([name, *cells.values()])
    harness.print_machine()
    harness.print_table(["contestant (flowrt's ratio)", *COLUMNS.values()], rows)


if __name__ == "__main__":
    main()
