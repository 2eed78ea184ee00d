"""A seeded world around the routing core: a random graph, a source, and workers that misbehave.

`Schedule(seed).run()` raises AssertionError at the first step that breaks an invariant.
"""

import random
from collections import Counter
from dataclasses import dataclass, field

from flowrt.batch import Batch
from flowrt.document import Document, Outcome, owner
from flowrt.routing import events as ev
from flowrt.routing.core import Core
from flowrt.routing.order import KeyOrder
from flowrt.routing.plan import Plan, Pool, Stage
from flowrt.routing.request import Request
from flowrt.routing.window import Window

MAX_STEPS = 20_000
FATES = ["pass"] * 14 + ["drop", "fail", "raise", "crash", "hang", "busy", "busy call", "busy once"]
BUSY = Outcome("transient", "busy", retry_after=0.5)


@dataclass(eq=False)
class Write:
    number: int
    key: tuple
    fate: str
    # The pool in which it meets that fate.
    pool: str
    group: list
    # Deaths and refusals that were not its own doing.
    bad_luck: int = 0
    passed: list = field(default_factory=list)
    ended: bool = False


@dataclass(eq=False)
class Process:
    pool: Pool
    shard: int
    ready: bool = False
    hung: bool = False
    tasks: list = field(default_factory=list)


def random_pool(rng, name):
    return Pool(
        name,
        shards=rng.choice([1, 1, 2, 3]),
        replicas=rng.choice([1, 1, 2]),
        concurrency=rng.choice([1, 1, 3]),
        batch_size=rng.choice([1, 3, 100]),
        batch_wait=rng.choice([0, 0, 0.2]),
        batched=rng.random() < 0.4,
        timeout=2,
        retries=rng.choice([1, 2]),
    )


def random_plan(rng, pools):
    """Chains, forks, joins, broadcasts, writes by key, and stages that wait for others."""
    stages, outputs = [Stage("gateway")], [0]

    def add(pool, needs, **more):
        stages.append(Stage(f"s{len(stages)}", needs, pool, call=str(len(stages)), **more))
        return len(stages) - 1

    for pool in [*pools, *rng.sample(pools, rng.randint(0, 1))]:
        source = rng.choice([outputs[-1], *outputs])
        if len(outputs) > 1 and rng.random() < 0.25:
            source = add(None, tuple(rng.sample(outputs, 2)))
        if pool.shards > 1 and rng.random() < 0.4:
            parts = tuple(add(pool.name, (source,), shard=n) for n in range(pool.shards))
            outputs.append(add(None, parts, base=source))
        else:
            after = (rng.choice(outputs),) if rng.random() < 0.2 else ()
            shard = None if pool.shards > 1 else 0
            outputs.append(add(pool.name, (source,), shard=shard, after=after))
    return Plan(tuple(stages), returns=rng.random() < 0.5)


class Schedule:
    def __init__(self, seed):
        self.rng = rng = random.Random(seed)
        self.pools = [random_pool(rng, f"p{n}") for n in range(rng.choice([1, 1, 2, 2, 3]))]
        self.plan = random_plan(rng, self.pools)
        self.core = Core(self.pools, byte_budget=rng.choice([1, 1000, 1 << 20]))
        self.window = Window(rng.randint(1, 3), rng.choice([1, 3, 100]))
        self.order = KeyOrder()
        self.writes, self.unsent = [], []
        for _ in range(rng.randint(1, 3)):
            self.unsent.append(group := [])
            for _ in range(rng.choice([1, 1, 2, 3, 5])):
                key, pool = ("default", rng.choice("abcdef")), rng.choice(self.pools).name
                group.append(Write(len(self.writes), key, rng.choice(FATES), pool, group))
                self.writes.append(group[-1])
        self.processes, self.requests, self.replies, self.cancelled = {}, {}, [], set()
        self.now, self.seen = 0.0, Counter()

    def run(self):
        """Returns how often each kind of thing happened."""
        while self.unsent or self.requests or self._busy() or self.core.failures.backing_off:
            self.seen["steps"] += 1
            assert self.seen["steps"] < MAX_STEPS, "no end in sight"
            self._step()
        assert all(write.ended for write in self.writes)
        assert (self.window.requests, self.window.bytes) == (0, 0)
        assert not any(self.core.traffic.held.values())
        self.seen["halts"] += bool(self.core.error)
        return self.seen

    # What the world does

    def _busy(self):
        return [id for id, each in self.processes.items() if each.tasks or not each.ready]

    def _step(self):
        rng, dice = self.rng, self.rng.random()
        able = [id for id in self._busy() if not self.processes[id].hung]
        if dice < 0.02 and self.processes:
            self._kill(rng.choice(list(self.processes)))
        elif dice < 0.05 and self.replies:
            self.seen["repeated replies"] += 1
            assert not self._handle(rng.choice(self.replies), repeated=True)
        elif dice < 0.06 and self.requests:
            self.seen["cancels"] += 1
            self.cancelled.add(request := rng.choice(list(self.requests)))
            self._handle(ev.Cancel(request))
        elif (dice < 0.5 or not able) and self.unsent and self.window.admits(len(self.unsent[0])):
            group = self.unsent.pop(0)
            self.window.take(len(group))
            rows = self.order.enter([write.key for write in group], group.__getitem__)
            self._submit([group[row] for row in rows])
        elif dice < 0.92 and able:
            self._work(rng.choice(able))
        else:
            self._pass_time(able)

    def _pass_time(self, able):
        self.now += self.rng.choice([0.05, 0.3, 3] if able else [0.6, 3])
        for id in able:
            if id not in self.processes or not self.processes[id].ready:
                continue
            if self.rng.random() < 0.03:
                # Silent for so long that it may be taken for hung.
                self._blame(self.processes[id], 2)
            else:
                self._handle(ev.Alive(id))
        self._handle(ev.Tick())

    def _kill(self, id):
        self.seen["kills"] += 1
        self._blame(self.processes[id], 1)
        self._handle(ev.Lost(id, "was killed"))

    def _blame(self, process, amount):
        for _, groups in process.tasks:
            for doc in (doc for group in groups for doc in group):
                self._write_of(doc).bad_luck += amount

    def _write_of(self, doc):
        return self.writes[int(doc.uri)]

    def _fate(self, doc, process):
        write = self._write_of(doc)
        return write.fate if write.pool == process.pool.name else "pass"

    def _submit(self, writes):
        if writes:
            docs = [Document(id=write.key[1], uri=str(write.number)) for write in writes]
            request = Request(self.plan, Batch.of(docs), print, trace=self.rng.random() < 0.1)
            self.requests[request] = writes
            self._handle(ev.Submit(request))

    def _work(self, id):
        process = self.processes[id]
        if not process.ready:
            process.ready = True
            return self._handle(ev.Ready(id))
        send, groups = task = self.rng.choice(process.tasks)
        fates = {self._fate(doc, process) for group in groups for doc in group}
        if "crash" in fates:
            self.seen["crashes"] += 1
            return self._handle(ev.Lost(id, "crashed"))
        if "hang" in fates:
            self.seen["hangs"] += 1
            process.hung = True
            return None
        process.tasks.remove(task)
        if "raise" in fates or "busy call" in fates:
            reply = ev.Raised(id, send.task, Outcome("failed", "no") if "raise" in fates else BUSY)
        else:
            total = sum(map(len, groups))
            left, parts = self.rng.choice([total, total, self.rng.randint(1, total)]), []
            for group in groups:
                if left > 0:
                    parts.append(self._part(group[:left], process, send.call))
                left -= len(group)
            reply = ev.Done(id, send.task, parts, self.rng.choice([0.001, 0.001, 1]))
        self.replies.append(reply)
        return self._handle(reply)

    def _part(self, docs, process, stage):
        outcomes, passed = {}, []
        for row, doc in enumerate(docs):
            fate, write = self._fate(doc, process), self._write_of(doc)
            if fate in ("drop", "fail"):
                outcomes[row] = Outcome("dropped" if fate == "drop" else "failed", fate)
            elif fate.startswith("busy"):
                outcomes[row] = BUSY
                if fate == "busy once":
                    # Its retries may have gone on a call that it shared with a busy one.
                    shared = any(each.fate == "busy call" for each in self.writes)
                    write.fate, write.bad_luck = "pass", write.bad_luck + 2 * shared
            else:
                doc.tags[stage] = "x" * self.rng.choice([1, 1, 600])
                write.passed.append(int(stage))
                passed.append(doc)
        return ev.Part(len(docs), Batch.of(passed) if passed else None, outcomes)

    # What the core does

    def _handle(self, event, repeated=False):
        orders = self.core.handle(event, self.now)
        finished = []
        for order in orders:
            if type(order) is ev.Spawn:
                self.processes[order.worker] = Process(self.core.pools[order.pool], order.shard)
            elif type(order) is ev.Kill:
                process = self.processes.pop(order.worker)
                # A reply that was on its way when the worker was given up.
                self.replies += [ev.Raised(order.worker, s.task, BUSY) for s, _ in process.tasks]
            elif type(order) is ev.Send:
                self._check_send(order)
            else:
                finished.append(order.request)
        self._check_books()
        for request in finished:
            self._finish(request)
        return finished if repeated else None

    def _check_send(self, send):
        process, stage = self.processes[send.worker], self.plan.stages[int(send.call)]
        groups = [batch.documents() for batch in send.batches]
        process.tasks.append((send, groups))
        pool, traffic = process.pool, self.core.traffic
        assert process.ready and len(process.tasks) <= pool.concurrency
        assert stage.pool == pool.name
        assert not pool.batched or sum(map(len, groups)) <= pool.batch_size
        for doc in (doc for group in groups for doc in group):
            assert not self._write_of(doc).ended
            wanted = owner(doc.key, pool.shards) if stage.shard is None else stage.shard
            assert process.shard == wanted
        # Cutting parcels up adds a few bytes after the decision to send.
        if traffic.held[pool.name] > self.core.heads.share + 100:
            self.seen["sends past the budget"] += 1
            oldest = next(iter(traffic.requests))
            lane = self.core.workers[send.worker].lane
            first = self.core.workers[send.worker].tasks[send.task].parcels[0]
            assert first.request is oldest or lane.deaths_in_a_row

    def _finish(self, request):
        writes, following = self.requests.pop(request), []
        if request.error:
            assert request in self.cancelled or request.error is self.core.error
        else:
            self._check_outcomes(request, writes)
        for write in writes:
            assert not write.ended
            assert all(w.ended for w in self.writes[: write.number] if w.key == write.key)
            write.ended = True
            if all(each.ended for each in write.group):
                self.window.release(len(write.group))
            following += self.order.leave([write.key])
        self._submit(following)

    def _check_outcomes(self, request, writes):
        calls = [index for index, stage in enumerate(self.plan.stages) if stage.pool]
        for row, write in enumerate(writes):
            outcome = request.outcomes.get(row)
            self.seen[outcome.kind if outcome else "passed"] += 1
            assert len(write.passed) == len(set(write.passed))
            if outcome is None:
                assert write.fate == "pass" and sorted(write.passed) == calls
            elif write.bad_luck < 2:
                assert write.fate not in ("pass", "busy once"), f"innocent, but {outcome}"
                kind = "dropped" if write.fate == "drop" else "failed"
                assert (outcome.kind, outcome.pod) == (kind, write.pool)
        if self.plan.returns:
            survivors = [write for row, write in enumerate(writes) if row not in request.outcomes]
            results = request.results()
            assert list(map(self._write_of, results)) == survivors
            assert all(doc.tags.keys() == self._feeders(-1) for doc in results)

    def _feeders(self, index):
        stage = self.plan.stages[index]
        return set([stage.call] if stage.pool else []).union(*map(self._feeders, stage.needs))

    def _check_books(self):
        core, window = self.core, self.window
        assert window.requests <= window.max_requests
        assert window.bytes <= window.max_bytes or window.requests == 1
        assert core.workers.keys() == self.processes.keys()
        parcels = [entry[3] for entry in core.failures.backing_off]
        gauges = {name: [0, 0, 0] for name in core.pools}
        for lane in core.lanes.values():
            gauge = gauges[lane.pool.name]
            for parcel in lane.queue:
                assert lane in core.traffic.waiting and not parcel.request.error
                gauge[0] += len(parcel.piece.rows)
                parcels.append(parcel)
            for worker in lane.workers:
                gauge[2] += worker.ready
                for task in worker.tasks.values():
                    assert len(worker.tasks) == 1 or not task.parcels[0].suspect
                    gauge[1] += task.rows
                    parcels += task.parcels
        for name, stats in core.stats.items():
            assert [stats.queued, stats.running, stats.ready] == gauges[name]
        held = dict.fromkeys(core.traffic.held, 0)
        unanswered = {request: [0] * len(request.open) for request in core.traffic.requests}
        for parcel in parcels:
            held[parcel.piece.pool] += parcel.piece.batch.nbytes
            if not parcel.request.error:
                unanswered[parcel.request][parcel.stage] += 1
        for request, counts in unanswered.items():
            for stage in request.closed_barriers:
                counts[stage] += 1
            assert request.open == counts and any(counts)
            for pieces in request.outputs.values():
                for piece in pieces:
                    held[piece.pool] += piece.batch.nbytes
        assert held == core.traffic.held
        if unanswered:
            assert core.needs_ticks
            assert core.failures.backing_off or self._busy(), "deadlock"
