"""/api/search."""

import asyncio
from collections.abc import Sequence
from typing import Annotated, Any

import fastapi
import orjson
from fastapi import APIRouter, Request, Response
from pydantic import BaseModel, ConfigDict, Field

from flowrt.document import Document, weigh
from flowrt.errors import DocumentError, UsageError
from flowrt.query import MAX_FIELDS, Query, Retrieval
from flowrt.runtime.searches import Search
from flowrt.server import bodies, media
from flowrt.server.access import caller
from flowrt.server.openapi import SearchReply
from flowrt.server.replies import search_reply
from flowrt.server.service import Patience, Served, Service, resolver
from flowrt.server.wire import SEARCH_PATH, Json, Refusal, malformed

_OPTIONS = ("top_k", "offset", "retrieval", "collection", "fields", "sort", "min_score")


class SearchParameters(BaseModel):
    model_config = ConfigDict(extra="forbid")

    q: str = Field(max_length=bodies.MAX_QUERY_CHARACTERS, description="The query, as text.")
    top_k: bodies.TopK = 10
    offset: bodies.Offset = 0
    retrieval: Retrieval = "hybrid"
    filter: str | None = Field(None, description="A filter, as JSON.")
    collection: bodies.Name | None = None
    fields: list[bodies.FieldName] = Field([], max_length=MAX_FIELDS)
    sort: bodies.Sort | None = None
    min_score: bodies.Number | None = None
    trace: bool = False


def add_routes(router: APIRouter, service: Service) -> None:
    @router.post(SEARCH_PATH, response_model=SearchReply)
    async def search(request: Request, body: bodies.SearchBody) -> Response:
        """Search with one or more queries. Matches are documents, best first."""
        docs = [bodies.query_document(item, f"data[{n}]") for n, item in enumerate(body.data)]
        if len(docs) * (body.offset + body.top_k) > bodies.MAX_MATCHES:
            message = f"`data` times `offset` plus `top_k` may be at most {bodies.MAX_MATCHES}"
            raise Refusal(409, f"{message}; send fewer queries at once", "data")
        return await _answer(service, request, docs, _query(request, body, body.filter), body.trace)

    @router.get(SEARCH_PATH, response_model=SearchReply)
    async def search_by_link(
        request: Request, given: Annotated[SearchParameters, fastapi.Query()]
    ) -> Response:
        """Search with one text."""
        try:
            filter = None if given.filter is None else orjson.loads(given.filter)
        except orjson.JSONDecodeError as error:
            raise malformed("filter", f"invalid JSON: {error}") from None
        query = _query(request, given.model_copy(update={"fields": given.fields or None}), filter)
        return await _answer(service, request, [Document(text=given.q)], query, given.trace)


def _query(request: Request, given: BaseModel, filter: object) -> Query:
    options = {name: getattr(given, name) for name in _OPTIONS}
    if "uri" in (fields := options["fields"] or ()):
        # The type decides whether `uri` is a link to this server.
        options["fields"] = list({*fields, "mimeType"})
    try:
        return Query.checked(**options, filter=filter, scope=caller(request).filter)
    except UsageError as error:
        # Each of these messages starts by quoting its field.
        raise Refusal(400, str(error), str(error).split("`")[1]) from None


async def _answer(
    service: Service, request: Request, docs: Sequence[Document], query: Query, trace: bool
) -> Response:
    if not (served := service.queries):
        raise Refusal(404, "this server has no query flow; start it with --query-flow")
    async with Patience(request.receive, service.timeout):
        search = await _run(served, docs, query, trace)
    try:
        answers = search.answers()
    except DocumentError as error:
        raise _failure(error, search, docs) from None
    reply = search_reply(answers, lambda match: media.link(request, match))
    if trace:
        reply["trace"] = _trace(search)
    return Json(reply)


async def _run(served: Served, docs: Sequence[Document], query: Query, trace: bool) -> Search:
    size = sum(map(weigh, docs))
    await served.take_credit(size)
    try:
        done: asyncio.Future[Search] = asyncio.get_running_loop().create_future()
        search = served.flow.submit_search(docs, query, resolver(done), trace)
        try:
            return await done
        except asyncio.CancelledError:
            search.cancel()
            raise
    finally:
        served.return_credit(size)


def _failure(error: DocumentError, search: Search, docs: Sequence[Document]) -> Refusal:
    outcomes = search.request.outcomes
    row = min((row for row in outcomes if outcomes[row].kind != "dropped"), default=0)
    doc, field = docs[row], f"data[{row}]"
    if not error.permanent:
        return Refusal(502, f"`{field}` failed in {error.pod}: {error.error}", field)
    by_id = doc.id and not doc.text and doc.blob is None and doc.embedding is None
    return Refusal(404 if by_id else 409, f"`{field}`: {error.error}", field)


def _trace(search: Search) -> list[list[dict[str, Any]]]:
    return [
        [
            {"pod": name, "waited_ms": round(waited * 1e3, 3), "ms": round(seconds * 1e3, 3)}
            for name, waited, seconds in route
        ]
        for route in search.request.routes
    ]
