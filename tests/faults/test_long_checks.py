"""Short rounds of scripts/crash and scripts/memory."""

import pytest
from faults.crash import CrashRun
from faults.memory import peak_memory


def test_nothing_acknowledged_is_lost_doubled_or_stale(project):
    seen = CrashRun(project, seed=1).run(kills=10)
    assert seen["writes indexed"] and seen["writes deleted"] and seen["writes in flight"]


@pytest.mark.parametrize("operation", ["index", "map"])
@pytest.mark.parametrize(("case", "count"), [("5 MB", 8), ("inflated", 200)])
def test_memory_does_not_follow_the_input(project, case, count, operation):
    settings = "{prefetch: 4, request_size: 10, prefetch_bytes: 8MB}"
    small, large = (
        peak_memory(project.folder / str(n), case, operation, n, settings)
        for n in (count, 10 * count)
    )
    assert large < 1.15 * small
