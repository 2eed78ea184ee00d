"""The peak memory of a run with a fast source and a slow encoder. As a program, it is that run."""

import os
import re
import subprocess
import sys
from pathlib import Path

import psutil
from faults.flows import pod

from flowrt import Document, Flow
from support import ROOT

# Bytes per document, and whether a segmenter makes a hundred copies of it.
CASES = {"small": (1000, False), "5 MB": (5_000_000, False), "inflated": (1000, True)}


def peak_memory(folder, case, operation, count, settings="{}"):
    """The sum of each process's own peak of resident bytes."""
    size, inflates = CASES[case]
    pods = [pod("Inflate").replace('"misfit"', '"inflate"')] * inflates + [pod("SlowEncoder")]
    folder.mkdir(parents=True)
    (folder / "flow.yml").write_text(f"with: {settings}\npods: [{', '.join(pods)}]")
    command = [sys.executable, "-m", "faults.memory", operation, str(count), str(size)]
    environment = os.environ | {"PYTHONPATH": str(ROOT / "tests")}
    return int(subprocess.check_output(command, cwd=folder, env=environment))


def _run(operation, count, size):
    docs = (Document(id=number, text=str(number).ljust(size)) for number in range(count))
    with Flow.load("flow.yml") as flow:
        done = flow.index(docs).indexed if operation == "index" else sum(1 for _ in flow.map(docs))
        assert done == count
        family = [psutil.Process(), *psutil.Process().children(recursive=True)]
        facts = "".join(Path(f"/proc/{each.pid}/status").read_text() for each in family)
    return 1024 * sum(map(int, re.findall(r"VmHWM:\s*(\d+)", facts)))


if __name__ == "__main__":
    print(_run(sys.argv[1], int(sys.argv[2]), int(sys.argv[3])))
