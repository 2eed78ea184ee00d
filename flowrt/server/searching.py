"""/api/search."""

import asyncio
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, Any

import fastapi
import orjson
from fastapi import APIRouter, Request, Response

from flowrt.document import Document, weigh
from flowrt.errors import DocumentError, UsageError
from flowrt.flow import Flow
from flowrt.query import Query, names_stored_document
from flowrt.runtime.searches import Search, cut_page
from flowrt.server import bodies, media, uploads
from flowrt.server.access import caller
from flowrt.server.openapi import SearchReply
from flowrt.server.replies import search_reply
from flowrt.server.service import Patience, Service, resolver
from flowrt.server.wire import SEARCH_PATH, Json, Refusal, hints_field, malformed

if TYPE_CHECKING:
    from flowrt.analytics.session import Session


def add_routes(router: APIRouter, service: Service) -> None:
    @router.post(SEARCH_PATH, response_model=SearchReply)
    async def search(request: Request, body: bodies.SearchBody) -> Response:
        """Search with one or more queries. Matches are documents, best first."""
        docs = [
            bodies.query_document(item, body.collection, f"data[{n}]")
            for n, item in enumerate(body.data)
        ]
        if len(docs) * (body.offset + body.top_k) > bodies.MAX_MATCHES:
            message = f"`data` times `offset` plus `top_k` may be at most {bodies.MAX_MATCHES}"
            raise Refusal(409, f"{message}; send fewer queries at once", "data")
        query = _query(request, body, body.filter)
        if len(docs) > 1 and len(docs) * query.weight > bodies.MAX_FILTER_COPIES:
            most = f"{bodies.MAX_FILTER_COPIES >> 20} MiB"
            message = f"`data` times the size of `filter` and `fields` may be at most {most}"
            raise Refusal(409, f"{message}; send fewer queries at once", "data")
        return await _answer(service, request, docs, query, body)

    @router.get(SEARCH_PATH, response_model=SearchReply)
    async def search_by_link(
        request: Request, given: Annotated[bodies.SearchParameters, fastapi.Query()]
    ) -> Response:
        """Search with one text."""
        try:
            filter = None if given.filter is None else orjson.loads(given.filter)
        except orjson.JSONDecodeError as error:
            raise malformed("filter", f"invalid JSON: {error}") from None
        query = _query(request, given, filter)
        return await _answer(service, request, [Document(text=given.q)], query, given)


def _query(request: Request, given: bodies.SearchOptions, filter: object) -> Query:
    fields = given.fields
    if fields and "uri" in fields:
        # The type decides whether `uri` is a link to this server.
        fields = list({*fields, "mimeType"})
    try:
        return Query.checked(
            top_k=given.top_k,
            offset=given.offset,
            retrieval=given.retrieval,
            filter=filter,
            collection=given.collection,
            fields=fields,
            sort=given.sort,
            min_score=given.min_score,
            scope=caller(request).filter,
        )
    except UsageError as error:
        # Each of these messages starts by quoting its field.
        raise Refusal(400, str(error), str(error).split("`")[1]) from None


async def _answer(
    service: Service,
    request: Request,
    docs: Sequence[Document],
    query: Query,
    given: bodies.SearchOptions,
) -> Response:
    if not (served := service.queries):
        raise Refusal(404, "this server has no query flow; start it with --query-flow")
    async with Patience(request.receive, service.timeout):
        await uploads.read_files(served, docs)
        _check_lengths(docs)
        size = sum(map(weigh, docs)) + len(docs) * query.weight
        await served.take_credit(size)
        try:
            if given.facets:
                search, answers, facets = await _with_facets(served.flow, docs, query, given)
            else:
                search, answers = await _search(served.flow, docs, query, given.trace)
                facets = []
        finally:
            served.return_credit(size)
    reply = search_reply(answers, lambda match: media.link(request, match))
    for doc, counts in zip(reply["search"]["docs"], facets):
        doc["facets"] = counts
    if doubts := served.flow.hints.doubts(query, answers, facets):
        reply |= hints_field(await asyncio.to_thread(served.flow.hints.explain, query, doubts))
    if given.trace:
        reply["trace"] = _trace(search)
    return Json(reply)


def _check_lengths(docs: Sequence[Document]) -> None:
    for row, doc in enumerate(docs):
        if len(doc.text) > (most := bodies.MAX_QUERY_CHARACTERS):
            raise malformed(f"data[{row}]", f"a query may hold at most {most} characters")


async def _with_facets(
    flow: Flow, docs: Sequence[Document], query: Query, given: bodies.SearchOptions
) -> tuple[Search, list[Document], list[Any]]:
    """Each query's facets are those of the commit that the search sees."""
    try:
        session = await asyncio.to_thread(_with_shards, flow)
    except UsageError:
        raise Refusal(409, "`facets` need a flow with a built-in indexer", "facets") from None
    from flowrt.analytics.facets import among, best_of

    best = [best_of(doc, query) for doc in docs]
    if all(best) and best[0] and query.end <= best[0].end and not query.sort:
        # The page lies among the matches that are counted, so one search gives both.
        search, answers = await _search(flow, docs, best[0], given.trace)
        facets = [among(answer.matches, given.facets, given.facet_size) for answer in answers]
        for answer in answers:
            cut_page(answer, query)
        return search, answers, facets
    with session.shards().pinned() as commit:
        search, answers = await _search(flow, docs, query, given.trace, commit)
        options = query, commit, given.facets, given.facet_size
        return search, answers, [await asyncio.to_thread(session.facets, d, *options) for d in docs]


def _with_shards(flow: Flow) -> "Session":
    flow.analytics.shards()
    return flow.analytics


async def _search(
    flow: Flow, docs: Sequence[Document], query: Query, trace: bool, commit: int | None = None
) -> tuple[Search, list[Document]]:
    done: asyncio.Future[Search] = asyncio.get_running_loop().create_future()
    search = flow.submit_search(docs, query, resolver(done), trace, commit)
    try:
        return search, (await done).answers()
    except asyncio.CancelledError:
        search.cancel()
        raise
    except DocumentError as error:
        raise _failure(error, search, docs) from None


def _failure(error: DocumentError, search: Search, docs: Sequence[Document]) -> Refusal:
    outcomes = search.request.outcomes
    row = min((row for row in outcomes if outcomes[row].kind != "dropped"), default=0)
    doc, field = docs[row], f"data[{row}]"
    if not error.permanent:
        return Refusal(502, f"`{field}` failed in {error.pod}: {error.error}", field)
    return Refusal(404 if names_stored_document(doc) else 409, f"`{field}`: {error.error}", field)


def _trace(search: Search) -> list[list[dict[str, Any]]]:
    return [
        [
            {"pod": name, "waited_ms": round(waited * 1e3, 3), "ms": round(seconds * 1e3, 3)}
            for name, waited, seconds in route
        ]
        for route in search.request.routes
    ]
