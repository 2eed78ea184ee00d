"""The core's timing, which the simulation leaves open."""

import pytest

from flowrt.batch import Batch
from flowrt.document import Document, Outcome
from flowrt.routing import events as ev
from flowrt.routing.core import Core
from flowrt.routing.plan import Plan, Pool, Stage
from flowrt.routing.request import Request

PLAN = Plan((Stage("gateway"), Stage("pod", (0,), "pod")), returns=False)


def started(**settings):
    core = Core([Pool("pod", batched=True, timeout=10, **settings)], 1 << 20)
    [spawn] = core.handle(ev.Start(["pod"]), 0)
    core.handle(ev.Ready(spawn.worker), 0)
    return core


def submit(core, size=1, now=0):
    batch = Batch.of([Document(id=number) for number in range(size)])
    return core.handle(ev.Submit(Request(PLAN, batch, print)), now)


def refuse(core, send, now, retry_after=0.0):
    outcome = Outcome("transient", "busy", retry_after=retry_after)
    return core.handle(ev.Raised(send.worker, send.task, outcome), now)


def done(core, send, now):
    return core.handle(ev.Done(send.worker, send.task, [ev.Part(1, None, {})]), now)


def test_back_off_doubles_and_ends():
    core, now = started(retries=3), 0
    [send] = submit(core)
    for delay in (0.25, 0.5, 1):
        assert refuse(core, send, now) == []
        assert core.handle(ev.Tick(), now + delay - 0.01) == []
        [send] = core.handle(ev.Tick(), now := now + delay)
    [finish] = refuse(core, send, now)
    assert finish.request.outcomes[0].reason == "busy (tried 4 times)"


def test_the_halves_of_a_refused_batch_also_wait_as_asked():
    core = started(retries=0)
    [send] = submit(core, size=4)
    assert refuse(core, send, 0, retry_after=2) == []
    assert core.handle(ev.Tick(), 1.9) == []
    [send] = core.handle(ev.Tick(), 2)
    assert send.batches[0].size == 2


@pytest.mark.parametrize("seconds", [86400, float("inf")])
def test_an_endless_retry_after_fails_instead_of_hanging(seconds):
    core = started()
    [finish] = refuse(core, submit(core)[0], 0, retry_after=seconds)
    assert "asked to wait" in finish.request.outcomes[0].reason


def test_the_timeout_leaves_out_time_in_the_queue():
    core = started()
    [first], _ = submit(core), submit(core)
    done(core, first, 9)
    assert core.handle(ev.Tick(), 18) == []
    assert core.handle(ev.Tick(), 20)[0] == ev.Kill(first.worker)


def test_one_tasks_reply_does_not_cut_short_anothers_announced_wait():
    core = started(concurrency=2)
    [first], [second] = submit(core), submit(core)
    core.handle(ev.Alive(second.worker, wait=100), 0)
    done(core, first, 1)
    assert core.handle(ev.Tick(), 105) == []
    assert core.handle(ev.Tick(), 111)[0] == ev.Kill(second.worker)


def test_an_idle_flow_needs_no_ticks():
    core = started()
    [send] = submit(core)
    assert core.needs_ticks
    done(core, send, 1)
    assert not core.needs_ticks


@pytest.mark.parametrize("size", [1, 40])
def test_losing_a_few_hosts_blames_no_document(size):
    core = started()
    [send] = submit(core, size)
    for _ in range(3):
        _, spawn = core.handle(ev.Lost(send.worker, "lost its node", blameless=True), 0)
        [send] = core.handle(ev.Ready(spawn.worker), 0)
        assert send.batches[0].size == size


def test_a_document_that_brings_down_every_host_fails_in_the_end():
    core = started()
    [send] = submit(core)
    for now in range(4):
        _, spawn = core.handle(ev.Lost(send.worker, "lost its node", blameless=True), now)
        [send] = core.handle(ev.Ready(spawn.worker), now)
    *_, finish = core.handle(ev.Lost(send.worker, "lost its node", blameless=True), 4)
    assert finish.request.outcomes[0].reason == "the worker lost its node"


def test_idle_workers_may_be_lost_with_their_hosts_any_number_of_times():
    core = started()
    for _ in range(300):
        _, spawn = core.handle(ev.Lost(*core.workers, "lost its node", blameless=True), 0)
        core.handle(ev.Ready(spawn.worker), 0)
    assert not core.error


@pytest.mark.parametrize("has_a_replica", [True, False])
def test_a_worker_may_wait_for_room_while_another_does_the_work(has_a_replica):
    core = Core([Pool("pod", replicas=2, timeout_ready=5)], 1 << 20)
    first, second = core.handle(ev.Start(["pod"]), 0)
    if has_a_replica:
        core.handle(ev.Ready(first.worker), 0)
    for now in range(1, 20):
        core.handle(ev.Unplaced(second.worker), now)
        core.handle(ev.Tick(), now)
    assert bool(core.error) != has_a_replica
    if has_a_replica:
        stats = core.stats["pod"]
        assert (stats.ready, stats.workers) == (1, 1)
        core.handle(ev.Ready(second.worker), 20)
        assert (stats.ready, stats.workers) == (2, 2)


def test_a_pod_notes_its_slowest_start():
    core = Core([Pool("pod", replicas=2)], 1 << 20)
    first, second = core.handle(ev.Start(["pod"]), 1)
    core.handle(ev.Ready(first.worker), 3)
    core.handle(ev.Ready(second.worker), 8)
    assert core.stats["pod"].starting_seconds == 7


def test_a_request_never_waits_for_an_idle_worker_and_those_that_wait_share_a_task():
    core = started()
    [first] = submit(core)
    assert [submit(core) for _ in range(5)] == [[]] * 5
    _, second = done(core, first, 0)
    assert len(second.batches) == 5


@pytest.mark.parametrize(("seconds", "replicas", "shared"), [(1e-4, 1, 8), (1e-4, 2, 4), (1, 1, 1)])
def test_quick_requests_are_gathered_past_the_batch_size_and_fairly(seconds, replicas, shared):
    core = Core([Pool("pod", batch_size=1, replicas=replicas)], 1 << 20)
    for spawn in core.handle(ev.Start(["pod"]), 0):
        core.handle(ev.Ready(spawn.worker), 0)
    first, *_ = [send for _ in range(replicas + 8) for send in submit(core)]
    _, second = core.handle(ev.Done(first.worker, first.task, [ev.Part(1, None, {})], seconds), 0)
    assert len(second.batches) == shared


@pytest.mark.parametrize("call", ["process", "index", "search", "prepare_search", "tabulate"])
def test_deaths_end_a_run_unless_queries_cause_them(call):
    core = started()
    plan = Plan((Stage("gateway"), Stage("pod", (0,), "pod", call)), returns=False)
    for number in range(30):
        orders = core.handle(ev.Submit(Request(plan, Batch.of([Document(id=number)]), print)), 0)
        while orders:
            match orders.pop(0):
                case ev.Send(worker):
                    orders += core.handle(ev.Lost(worker, "crashed"), 0)
                case ev.Spawn(worker):
                    orders += core.handle(ev.Ready(worker), 0)
    assert bool(core.error) == (call in ("process", "index"))


def test_the_workers_of_one_lost_host_count_once_against_a_document():
    core = Core([Pool("pod", replicas=16)], 1 << 20)
    for spawn in core.handle(ev.Start(["pod"]), 0):
        core.handle(ev.Ready(spawn.worker), 0)
    [send] = submit(core)
    for _ in range(15):
        orders = core.handle(ev.Lost(send.worker, "was lost", blameless=True), 0)
        [send] = [order for order in orders if type(order) is ev.Send]
    [finish] = done(core, send, 0)
    assert not finish.request.outcomes
