"""The last line of `flowrt index` names the real cause, and advises only what helps."""

import pytest

from flowrt.routing.lane import PodStats
from flowrt.runtime import bottleneck
from flowrt.runtime.index_run import Report
from flowrt.spec.loader import load_spec

PODS = """
from flowrt import Executor
from flowrt.executor import Sizing

class Plain(Executor):
    def process(self, doc): ...

class OnCard(Plain):
    @classmethod
    def sizing(cls, *given):
        return Sizing(4, 512)
"""


@pytest.mark.parametrize(
    ("uses", "workers", "starting", "busy", "seconds", "expected"),
    [
        ("Plain", 1, 8, 5, 14, "start-up; work took 8.0 s to start"),
        ("Plain", 1, 6.5, 7, 14, "work, busy 93% of the time; give it `replicas: 4`"),
        ("Plain", 1, 1, 2, 11, "reading the input; the busiest pod, work, worked 20%"),
        ("Plain", 16, 0, 10, 10, "`replicas: 32`"),
        ("Plain", 32, 0, 10, 10, "a worker on each of 32 cores"),
        ("OnCard", 2, 0, 10, 10, "`replicas: 4`"),
        ("OnCard", 4, 0, 10, 10, "as many `replicas` as are likely to help"),
        ("Plain", 1, 0.5, 0.1, 0.9, None),
    ],
)
def test_the_advice(project, monkeypatch, uses, workers, starting, busy, seconds, expected):
    monkeypatch.setattr(bottleneck, "usable_cores", lambda: 32)
    project.write("work.py", PODS)
    spec = load_spec(project.write("flow.yml", f"pods: [{{name: work, uses: 'work.py:{uses}'}}]"))
    stats = PodStats(workers, busy_seconds=busy * workers, starting_seconds=starting)
    line = bottleneck.bottleneck_line(Report(pods={"work": stats}, seconds=seconds), spec)
    assert expected in line if expected else line is None
