"""What the benchmarks share: peers' environments, isolation, timing, memory and tables."""

import contextlib
import json
import os
import platform
import subprocess
import sys
import time
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import psutil

ROOT = Path(__file__).resolve().parents[2]
# Environments and prepared inputs are kept here between runs.
CACHE = Path(os.environ.get("FLOWRT_BENCH_CACHE", ROOT / ".bench"))
FLOWRT = [sys.executable, "-m", "flowrt"]

_QUIET = {
    "HF_HUB_OFFLINE": "1",
    "JINA_OPTOUT_TELEMETRY": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    "ANONYMIZED_TELEMETRY": "False",
}


def peer_python(name: str, *requirements: str) -> str:
    """The interpreter of an environment that holds only this peer."""
    folder = CACHE / "envs" / name
    python, stamp = folder / "bin/python", folder / "requirements"
    if not stamp.exists() or stamp.read_text() != " ".join(requirements):
        subprocess.run([sys.executable, "-m", "venv", "--clear", folder], check=True)
        subprocess.run([python, "-m", "pip", "install", "--quiet", *requirements], check=True)
        stamp.write_text(" ".join(requirements))
    return str(python)


def isolate() -> None:
    """Start this script again with loopback as its only network, since peers call home.

    Install peers and fetch models first. It needs `unshare` and `ip`.
    """
    if os.environ.get("FLOWRT_BENCH_ISOLATED"):
        return
    unshare = ["unshare", "--net", *(["--map-root-user"] if os.geteuid() else [])]
    shell = ["bash", "-c", 'ip link set lo up && exec "$@"', "--"]
    environment = os.environ | _QUIET | {"FLOWRT_BENCH_ISOLATED": "1"}
    environment.pop("PYTHONDONTWRITEBYTECODE", None)
    sys.stdout.flush()
    os.execvpe("unshare", [*unshare, *shell, sys.executable, *sys.argv], environment)


class Run(NamedTuple):
    seconds: float
    # The peak of the summed proportional set size of all its processes.
    megabytes: float
    output: str


def measure(command: Sequence[object], sample_seconds: float = 1.0, **options: Any) -> Run:
    """Time a whole command. Its standard output must be short."""
    started, peak = time.perf_counter(), 0
    with subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE, **options) as process:
        while True:
            try:
                output = process.communicate(timeout=sample_seconds)[0]
                break
            except subprocess.TimeoutExpired:
                peak = max(peak, family_memory(process.pid))
    if process.returncode:
        raise SystemExit(f"{command} exited with status {process.returncode}")
    return Run(time.perf_counter() - started, peak / 1e6, output.decode())


def family_memory(pid: int) -> int:
    total = 0
    with contextlib.suppress(psutil.Error):
        for process in [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]:
            with contextlib.suppress(psutil.Error):
                total += process.memory_full_info().pss
    return total


def reuters(data: Path) -> list[dict[str, Any]]:
    with (data / "reuters/corpus.jsonl").open() as file:
        return [json.loads(line) for line in file]


def print_machine() -> None:
    info = Path("/proc/cpuinfo").read_text()
    model = next(line for line in info.splitlines() if line.startswith("model name"))
    vnni = "with" if "vnni" in info else "without"
    cores = len(os.sched_getaffinity(0))
    print(f"{model.split(': ')[1]}, {cores} cores, {vnni} VNNI, Python {platform.python_version()}")


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Markdown, ready for docs/performance.md."""
    for row in (headings, ["---"] * len(headings), *rows):
        print("| " + " | ".join(map(str, row)) + " |")
    print(flush=True)
