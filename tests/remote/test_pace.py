"""The pace against simulated services, in simulated time."""

import heapq
import math
import random
from collections import deque
from itertools import pairwise

import pytest

from flowrt.remote.pace import Pace, Schedule


def bucket(rate, burst):
    level, last = burst, 0.0

    def wait(now, running):
        nonlocal level, last
        level, last = min(burst, level + (now - last) * rate), now
        if level < 1:
            return (1 - level) / rate
        level -= 1
        return 0

    return wait


def window(rate, seconds, fixed):
    seen = deque()

    def wait(now, running):
        start = now - now % seconds if fixed else now - seconds
        while seen and seen[0] < start:
            seen.popleft()
        if len(seen) >= rate * seconds:
            return start + seconds - now if fixed else seen[0] - start + 1e-3
        seen.append(now)
        return 0

    return wait


HEADERS = {"whole seconds": math.ceil, "exact": float, "none": lambda wait: 0}


def simulate(pace, service, header, seconds, tokens=0):
    """Calls accepted per second, and the share that was refused."""
    rng, now, ends, running, accepted, refused = random.Random(1), 0.0, [], 0, 0, 0
    while now < seconds:
        if (wait := pace.wait(now)) < 1e-9:
            ticket = pace.start(now, tokens)
            if denied := service(now, running):
                heapq.heappush(ends, (now + 0.002, ticket, denied))
            else:
                running += 1
                heapq.heappush(ends, (now + rng.uniform(0.08, 0.12), ticket, 0))
        elif ends and ends[0][0] <= now + wait:
            now, ticket, denied = heapq.heappop(ends)
            if denied:
                pace.refuse(ticket, now, header(denied))
            else:
                pace.end(ticket, now, accepted=True)
            running -= not denied
            accepted, refused = accepted + (not denied), refused + bool(denied)
        else:
            now += wait
    return accepted / now, refused / (accepted + refused)


SERVICES = {
    "bucket": lambda rate: bucket(rate, rate),
    "deep bucket": lambda rate: bucket(rate, 20 * rate),
    "shallow bucket": lambda rate: bucket(rate, 2),
    "fixed window": lambda rate: window(rate, 1, fixed=True),
    "sliding window": lambda rate: window(rate, 1, fixed=False),
}


@pytest.mark.parametrize("kind", SERVICES)
def test_a_stated_budget_is_used_and_never_passed(kind):
    rate, refused = simulate(Pace(16, calls_per_second=20), SERVICES[kind](20), math.ceil, 30)
    assert 19 <= rate <= 20 and refused == 0


@pytest.mark.parametrize("busy", [1, 4])
def test_workers_that_share_a_schedule_use_it_all_however_many_are_busy(busy):
    schedule, starts, asking = Schedule(), [], [0.0] * busy
    while len(starts) < 100:
        # A booking takes 2 ms to reach the gateway.
        now = heapq.heappop(asking) + 0.002
        starts.append(now + schedule.book(now, 0.05))
        heapq.heappush(asking, starts[-1])
    assert [b - a for a, b in pairwise(starts)] == pytest.approx([0.05] * 99)


def test_a_token_budget_spaces_calls_by_their_size():
    rate, _ = simulate(Pace(16, tokens_per_second=1000), lambda *_: 0, float, 60, tokens=250)
    assert 3.8 <= rate <= 4


@pytest.mark.parametrize("header", HEADERS)
@pytest.mark.parametrize("kind", SERVICES)
@pytest.mark.parametrize("allowed", [3, 5, 20, 50])
def test_an_unknown_rate_is_learned(allowed, kind, header):
    rate, refused = simulate(Pace(8), SERVICES[kind](allowed), HEADERS[header], 300)
    assert rate >= 0.9 * allowed and refused < 0.02


@pytest.mark.parametrize("header", HEADERS)
@pytest.mark.parametrize("kind", SERVICES)
def test_two_calls_a_second_are_learned(kind, header):
    # Ten minutes, since the eight opening calls alone are over 1% of what five allow.
    rate, refused = simulate(Pace(8), SERVICES[kind](2), HEADERS[header], 600)
    assert rate >= 0.9 * 2 and refused < 0.02


@pytest.mark.parametrize("header", HEADERS)
@pytest.mark.parametrize("kind", SERVICES)
def test_a_slow_rate_is_probed_no_more_often_by_the_call(kind, header):
    # As many calls as five minutes have at five a second.
    rate, refused = simulate(Pace(8), SERVICES[kind](1), HEADERS[header], 1500)
    assert rate >= 0.85 and refused < 0.02


@pytest.mark.parametrize("allowed", [1, 4, 30])
def test_a_limit_on_calls_at_once_is_learned(allowed):
    rate, refused = simulate(Pace(64), lambda _, running: running >= allowed, HEADERS["none"], 600)
    assert rate >= 0.95 * allowed / 0.1 and refused < 0.02


def test_a_limit_that_is_lifted_is_forgotten():
    limited = bucket(5, 5)
    rate, _ = simulate(Pace(8), lambda now, n: now < 30 and limited(now, n), math.ceil, 600)
    assert rate > 60


@pytest.mark.parametrize(("share", "least"), [(0.05, 20), (0.3, 4), (0.5, 2)])
def test_refusals_at_random_do_not_bring_the_rate_down_for_good(share, least):
    rng = random.Random(2)
    rate, _ = simulate(Pace(8), lambda *_: 0.01 * (rng.random() < share), float, 300)
    assert rate > least
