"""The write path. A submission's writes wait for their keys, and then take a turn.

A turn is judged, sent through the flow, settled and published. Only then is a write answered.
"""

from __future__ import annotations

import logging
import threading
from collections import Counter
from collections.abc import Sequence
from itertools import count, groupby
from operator import attrgetter
from queue import SimpleQueue
from typing import NamedTuple, Protocol

from flowrt.document import Key, Outcome
from flowrt.errors import FlowrtError, RunError
from flowrt.routing.order import KeyOrder
from flowrt.routing.plan import Plan
from flowrt.routing.request import Request
from flowrt.runtime.contents import Hasher
from flowrt.runtime.gateway import Gateway
from flowrt.runtime.judging import judge
from flowrt.runtime.planner import Operation, is_encoder, is_indexer
from flowrt.runtime.settling import settle
from flowrt.runtime.trace import is_tracing, log_routes
from flowrt.runtime.turn import Turn, Waiting
from flowrt.runtime.writes import BAD_VALUE, Submission, Writes
from flowrt.spec.model import FlowSpec, PodSpec
from flowrt.store.ledger import Changes, Failure, Ledger

log = logging.getLogger("flowrt")

# A key's next turn takes up to this many times the writes that its last turn ended. So a hot key
# needs few commits, and the work that a failure wastes stays in proportion.
_GROWTH = 4
# The writer takes messages together until they hold this many rows. Large requests would gain
# nothing from sharing a commit, and would reach each later step at the same time.
_ROWS_TOGETHER = 4096


class Plans(Protocol):
    def __call__(self, operation: Operation, redo: bool, route: str) -> Plan | None:
        """None if no pod would store the documents.

        `route` is their collection if the flow routes that one apart, and else "".
        """


class _Reply(NamedTuple):
    request: Request
    turn: Turn
    operation: Operation
    rows: Sequence[int]


class Writer:
    """One thread owns the ledger. Whatever finishes together is published together."""

    def __init__(
        self, ledger: Ledger, gateway: Gateway, plans: Plans, shape: str, spec: FlowSpec
    ) -> None:
        self._ledger, self._gateway, self._plans = ledger, gateway, plans
        self._shape, self._hasher = shape, Hasher(shape)
        self._routed, self._repeats_keys = spec.routed, all(map(_takes_repeated_keys, spec.pods))
        # None tells the thread to end.
        self._inbox: SimpleQueue[Submission | _Reply | None] = SimpleQueue()
        self._order: KeyOrder[Waiting] = KeyOrder()
        # The unanswered submissions, each with its place in the order of arrival.
        self._open: dict[Submission, int] = {}
        self._arrivals = count()
        # The lowest version of each turn in flight, and the turns that can be published.
        self._first_versions: dict[Turn, int] = {}
        self._ended: list[Turn] = []
        self._error: FlowrtError | None = None
        self._closing, self._closed = threading.Lock(), False
        self._thread = threading.Thread(target=self._run, name="flowrt-writer", daemon=True)
        self._thread.start()

    def prepared(self, writes: Writes) -> Writes:
        """With their ids and hashes. Callers do this, since the writer's thread sets the pace."""
        return Hasher(self._shape).identify(writes)

    def submit(self, submission: Submission) -> None:
        """`on_done` is called exactly once: in the writer's thread, unless that has ended."""
        assert "content" in submission.writes.columns, "the writes are not prepared"
        with self._closing:
            if not self._closed:
                self._inbox.put(submission)
                return
        submission.error = RunError("the flow is closed")
        submission.on_done(submission)

    def close(self) -> None:
        with self._closing:
            self._closed = True
            self._inbox.put(None)
        self._thread.join()

    def _run(self) -> None:
        is_closed = False
        while not is_closed:
            messages = self._next_messages()
            try:
                if not self._error:
                    self._work(messages)
            except FlowrtError as error:
                self._error = error
            except Exception as error:
                log.exception("the writer failed")
                self._error = RunError(f"the writer failed: {error!r}")
            if is_closed := None in messages:
                self._error = self._error or RunError("the flow is closed")
            self._answer()

    def _next_messages(self) -> list[Submission | _Reply | None]:
        messages: list[Submission | _Reply | None] = []
        rows = 0
        while not messages or (rows < _ROWS_TOGETHER and not self._inbox.empty()):
            messages.append(message := self._inbox.get())
            if isinstance(message, Submission):
                self._open[message] = next(self._arrivals)
                rows += message.writes.size
            elif message:
                rows += len(message.rows)
        return messages

    def _answer(self) -> None:
        """The submissions that are complete; after an error, all."""
        for submission in [each for each in self._open if self._error or not each.left]:
            del self._open[submission]
            submission.error = self._error if submission.left else None
            submission.on_done(submission)

    def _work(self, messages: list[Submission | _Reply | None]) -> None:
        """What has succeeded is published even if another request has stopped the run."""
        error = None
        for message in messages:
            if isinstance(message, Submission):
                self._enter(message)
            elif message and message.request.error:
                error = message.request.error
            elif message:
                self._take_reply(message)
        while self._ended:
            self._publish()
        if error:
            raise error

    def _enter(self, submission: Submission) -> None:
        writes = submission.writes
        keys = writes.keys()
        rows = self._order.enter(keys, lambda row: Waiting(submission, row))
        if len(rows) < writes.size:
            writes, keys = writes.take(rows), [keys[row] for row in rows]
        if rows:
            self._start(Turn([(submission, rows)], writes, keys))

    def _start(self, turn: Turn) -> None:
        """No other turn holds any of its keys."""
        to_index, to_delete = judge(turn, self._ledger, self._hasher, self._may_be_half_done)
        if to_index:
            self._first_versions[turn] = turn.versions[to_index[0]]
        self._send(turn, "index", to_index)
        self._send(turn, "delete", to_delete)
        if not turn.open_requests:
            self._ended.append(turn)

    def _may_be_half_done(self, failure: Failure) -> bool:
        """Whether a failed write may have reached a store that cannot take it back."""
        if failure.payload is None:
            return False
        plan = self._plans("delete", False, self._route(failure.collection))
        return plan is not None and bool(plan.pools)

    def _route(self, collection: str) -> str:
        return collection if collection in self._routed else ""

    def _send(self, turn: Turn, operation: Operation, rows: Sequence[int]) -> None:
        """A request for each route, and for each batch of a submission that limits its batches."""
        if not (self._routed or any(each.batch_size for each, _ in turn.parts)):
            if rows:
                self._request(turn, operation, "", rows)
            return
        groups: dict[tuple[str, Submission | None], list[int]] = {}
        for row in rows:
            submission = turn.submissions[row]
            apart = submission if submission.batch_size else None
            groups.setdefault((self._route(turn.keys[row][0]), apart), []).append(row)
        for (route, apart), group in groups.items():
            size = apart.batch_size if apart else len(group)
            for start in range(0, len(group), size):
                self._request(turn, operation, route, group[start : start + size])

    def _request(self, turn: Turn, operation: Operation, route: str, rows: Sequence[int]) -> None:
        plan = self._plans(operation, any(each.redo for each, _ in turn.parts), route)
        if plan is None:
            for row in rows:
                reason = f"no pod takes the collection `{turn.keys[row][0]}`; use that of an input"
                turn.outcomes[row] = Outcome("failed", reason, "gateway")
            return
        try:
            batch = turn.batch_of(rows)
        except BAD_VALUE as error:
            # Sending the rows one by one finds those that cannot be packed.
            for row in rows:
                if len(rows) > 1:
                    self._request(turn, operation, route, [row])
                else:
                    turn.outcomes[row] = Outcome("failed", str(error), "gateway")
                    turn.writes.set("unreadable", row, turn.outcomes[row])
            return

        def reply(request: Request) -> None:
            self._inbox.put(_Reply(request, turn, operation, rows))

        request = Request(plan, batch, reply, is_tracing())
        request.apart = bool(turn.submissions[rows[0]].batch_size)
        if failures := turn.failures:
            request.failed_before = {n for n, row in enumerate(rows) if turn.keys[row] in failures}
        turn.open_requests += 1
        self._gateway.submit(request)

    def _take_reply(self, reply: _Reply) -> None:
        request, turn, operation, rows = reply
        log_routes(request)
        early = {rows[n]: outcome for n, outcome in request.outcomes.items()}
        turn.outcomes |= early
        if operation == "index":
            self._send(turn, "delete", list(filter(turn.withdraws, sorted(early))))
        turn.open_requests -= 1
        if not turn.open_requests:
            self._ended.append(turn)

    def _publish(self) -> None:
        ended, self._ended, changes = self._ended, [], Changes()
        for turn in ended:
            settle(turn, changes)
            self._first_versions.pop(turn, None)
        self._ledger.publish(changes, min(self._first_versions.values(), default=None))
        self._start_waiting([write for turn in ended for write in self._leave(turn)])

    def _start_waiting(self, writes: list[Waiting]) -> None:
        """As one turn, in their order of arrival."""
        writes.sort(key=lambda write: (self._open[write.submission], write.row))
        groups = groupby(writes, attrgetter("submission"))
        if parts := [(each, [write.row for write in group]) for each, group in groups]:
            self._start(Turn.of_waiting(parts))

    def _leave(self, turn: Turn) -> list[Waiting]:
        """Hand out a published turn's results. Returns the writes that waited for its keys."""
        unended = turn.deliver()
        for key, write in reversed(unended):
            self._order.put_back(key, write)
        put_back = Counter(key for key, _ in unended)

        def most(key: Key) -> int:
            ended = turn.repeats.get(key, 1) - put_back[key]
            return _GROWTH * ended if self._repeats_keys else 1

        return self._order.leave(turn.keys, most)


def _takes_repeated_keys(pod: PodSpec) -> bool:
    """An outside store needs a key's writes in order, and a user's batch may be keyed by id."""
    if pod.executor is None or is_indexer(pod):
        return True
    return not pod.stateful and (is_encoder(pod) or not pod.executor.cls.overrides("process_batch"))
