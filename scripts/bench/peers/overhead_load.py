"""The documents of the overhead benchmark, and the timings that every contestant reports."""

import json
import statistics
import sys
import time

import numpy as np

TEXT = "word " * 40
VECTOR = np.arange(384, dtype=np.float32)
SECONDS = 2.0


def read(text, embedding):
    """What each pod does with each document."""
    assert len(text) == 200 and len(embedding) == 384


def rate(run, start):
    """Documents per second. `run(count)` returns how many came back; counts grow to fit."""
    count = start
    while True:
        started = time.perf_counter()
        assert run(count) == count
        seconds = time.perf_counter() - started
        if seconds > SECONDS / 2 and count > start:
            return count / seconds
        count = max(count + 1, int(count * SECONDS / seconds))


def median_ms(one):
    times, end = [], time.perf_counter() + SECONDS / 2
    while time.perf_counter() < end or len(times) < 50:
        started = time.perf_counter()
        assert one() == 1
        times.append(time.perf_counter() - started)
    return statistics.median(times) * 1000


def report(send):
    """`send(count, request_size)` pushes documents through three pods. Call it once they run."""
    assert send(1, 1) == 1
    figures = {"launch_s": time.time() - float(sys.argv[1])}
    figures["docs_s"] = rate(lambda count: send(count, 100), 2000)
    figures["requests_s"] = rate(lambda count: send(count, 1), 100)
    figures["p50_ms"] = median_ms(lambda: send(1, 1))
    print(json.dumps(figures))
