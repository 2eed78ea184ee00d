"""The read path: pin a commit, route the queries, and cut out the page that was asked for."""

from collections.abc import Callable, Sequence
from typing import Any

from flowrt.batch import Batch
from flowrt.document import Document
from flowrt.errors import DocumentError, UsageError
from flowrt.filters import Node, parse, passes
from flowrt.query import SKIPPED, Query
from flowrt.routing.plan import Plan
from flowrt.routing.request import Request
from flowrt.runtime.gateway import Gateway
from flowrt.runtime.trace import is_tracing, log_routes
from flowrt.store.timeline import ReadPoints


class Search:
    """One request of queries. `on_done` is called once, in the gateway's thread."""

    def __init__(
        self,
        gateway: Gateway,
        plan: Plan,
        points: ReadPoints | None,
        docs: Sequence[Document],
        query: Query,
        on_done: Callable[["Search"], None],
        trace: bool = False,
        commit: int | None = None,
    ) -> None:
        # Whoever names a commit has pinned it.
        points = points if commit is None else None
        self._gateway, self._points, self._query, self._on_done = gateway, points, query, on_done
        self._ids = [doc.id for doc in docs]
        self._commit = points.pin() if points else commit or 0
        given = {name: value for name, value in vars(query).items() if value is not None}
        if query.scope:
            # A store that left tags out would leave nothing to check the scope against.
            given.pop("fields", None)
        options = given | {"commit": self._commit}
        try:
            batch = Batch.of([doc.copy(parameters=doc.parameters | options) for doc in docs])
        except (TypeError, ValueError) as error:
            self._release()
            raise UsageError(f"this query cannot be sent: {error}") from None
        self.request = Request(plan, batch, self._finish, trace or is_tracing())
        gateway.submit(self.request)

    def cancel(self) -> None:
        self._gateway.cancel(self.request)

    def _release(self) -> None:
        if self._points:
            self._points.release(self._commit)

    def _finish(self, request: Request) -> None:
        self._release()
        self._on_done(self)

    def answers(self) -> list[Document]:
        """Each query with its page of matches. A query that a pod dropped has none."""
        request = self.request
        if request.error:
            raise request.error
        log_routes(request)
        answers = request.results()
        for row, (kind, reason, pod, _) in sorted(request.outcomes.items()):
            if kind != "dropped":
                raise DocumentError(self._ids[row], pod, reason, kind == "permanent")
            answers.insert(row, request.batch.documents()[row])
        query = self._query
        scope = parse(query.scope) if query.scope else None
        for answer in answers:
            if scope:
                _keep_within(answer, scope)
            cut_page(answer, query)
        return answers


def cut_page(answer: Document, query: Query) -> None:
    matches = answer.matches
    if query.min_score is not None:
        matches = [match for match in matches if match.score >= query.min_score]
    start = query.offset - answer.parameters.pop(SKIPPED, 0)
    answer.matches = matches[start : start + query.top_k]
    if query.fields is not None:
        for match in answer.matches:
            _keep_fields(match, query.fields)


def _keep_within(doc: Document, scope: Node) -> None:
    """A user's own store may ignore the scope, and may put matches at any level."""
    doc.matches = [match for match in doc.matches if passes(scope, match.tags)]
    for inner in (*doc.chunks, *doc.matches):
        _keep_within(inner, scope)


def _keep_fields(match: Document, fields: Sequence[str]) -> None:
    for name, field in (("text", "text"), ("uri", "uri"), ("mimeType", "mime_type")):
        if name not in fields:
            setattr(match, field, "")
    if "chunks" not in fields:
        match.chunks = []
    if "tags" not in fields:
        match.tags = _picked(match.tags, "tags", set(fields))


def _picked(value: Any, path: str, wanted: set[str]) -> Any:
    """The parts of a value that are wanted, nested as they were. Empty if there are none."""
    if isinstance(value, list):
        return [part for each in value if (part := _picked(each, path, wanted))]
    picked = {}
    for name, inner in value.items() if isinstance(value, dict) else ():
        if f"{path}.{name}" in wanted:
            picked[name] = inner
        elif part := _picked(inner, f"{path}.{name}", wanted):
            picked[name] = part
    return picked
