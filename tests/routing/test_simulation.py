from collections import Counter

import pytest
from routing.simulation import BUSY, Schedule

from flowrt.routing.core import Core
from flowrt.routing.failures import Failures
from flowrt.routing.lane import Lane
from flowrt.routing.order import KeyOrder
from flowrt.routing.traffic import Traffic
from flowrt.routing.window import Window


def simulate(schedules):
    return sum((Schedule(seed).run() for seed in range(schedules)), Counter())


def test_invariants_hold_after_every_step():
    seen = simulate(1000)
    kinds = ["passed", "dropped", "failed", "kills", "crashes", "hangs", "cancels"]
    assert all(seen[kind] > 100 for kind in [*kinds, "repeated replies", "sends past the budget"])
    assert seen["halts"] < 15


@pytest.mark.parametrize(
    ("owner", "name", "fault"),
    [
        (Traffic, "is_urgent", lambda self, parcel: False),
        (Traffic, "is_urgent", lambda self, parcel: True),
        (Traffic, "sweep", lambda self: None),
        (Failures, "_isolate", lambda self, lane, parcel, pieces: self._fail(lane, parcel, BUSY)),
        (Core, "_on_alive", lambda self, event: None),
        (Lane, "free_worker", lambda self, alone: self.workers[0]),
        (KeyOrder, "enter", lambda self, keys, write_at: range(len(keys))),
        (Window, "admits", lambda self, size=0: True),
    ],
)
def test_the_simulation_notices_a_planted_fault(monkeypatch, owner, name, fault):
    monkeypatch.setattr(owner, name, fault)
    monkeypatch.setattr("routing.simulation.MAX_STEPS", 2000)
    with pytest.raises((AssertionError, KeyError)):
        simulate(1500)
