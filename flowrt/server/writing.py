"""/api/index and /api/delete."""

import asyncio
from collections import Counter
from collections.abc import Sequence
from typing import Any

import xxhash
from fastapi import APIRouter, Request, Response

from flowrt import codec
from flowrt.document import DEFAULT_COLLECTION, Document, Key, weigh
from flowrt.errors import UsageError, WorkspaceError
from flowrt.flow import Flow
from flowrt.runtime.writes import Result, Submission, Write, Writes
from flowrt.server import bodies, uploads
from flowrt.server.access import caller
from flowrt.server.openapi import DeleteReply, IndexReply
from flowrt.server.scopes import Filter, Scope
from flowrt.server.service import Patience, Served, Service, resolver
from flowrt.server.wire import Json, Refusal, hints_field
from flowrt.store.catalog import keys_to_delete
from flowrt.store.hints import Hint


class Applier:
    """Applies writes for any route."""

    def __init__(self, service: Service, served: Served) -> None:
        self._service, self._served = service, served

    async def apply(
        self, request: Request, writes: Writes, size: int, batch_size: int = 0
    ) -> list[Result]:
        """Returns once each write is durable or has failed. Once begun, it outlasts its client."""
        async with Patience(request.receive, self._service.timeout):
            await self._served.take_credit(size)
        try:
            return await self._submit(writes, batch_size)
        finally:
            self._served.return_credit(size)

    async def apply_under(
        self, request: Request, filter: Filter | None, docs: Sequence[Document], delete: bool
    ) -> list[Result]:
        """Index or delete those documents that the filter covers."""
        flow = self._served.flow
        with Scope(flow.workspace, filter) as scope:
            decide = scope.guarded(deletes=delete) if filter else None
            writes = [Write(doc, "delete" if delete else "index", decide=decide) for doc in docs]
            prepared = await asyncio.to_thread(flow.writer.prepared, Writes.of(writes))
            return await self.apply(request, prepared, sum(map(weigh, docs)))

    async def _submit(self, writes: Writes, batch_size: int) -> list[Result]:
        done: asyncio.Future[Submission] = asyncio.get_running_loop().create_future()
        self._served.flow.writer.submit(Submission(writes, resolver(done), batch_size=batch_size))
        submission = await done
        if submission.error:
            self._service.write_error = submission.error
            raise submission.error
        self._served.flow.note_written()
        return list(filter(None, submission.results))


def add_routes(router: APIRouter, service: Service) -> Applier | None:
    """Returns what other routes must write through, if this server writes."""
    if not (served := service.writes):
        router.add_api_route("/api/index", read_only, methods=["POST"], include_in_schema=False)
        router.add_api_route("/api/delete", read_only, methods=["POST"], include_in_schema=False)
        return None
    applier = Applier(service, served)

    @router.post("/api/index", response_model=IndexReply)
    async def index(request: Request, body: bodies.IndexBody) -> Response:
        """Add or replace documents. The reply comes once they are on disk."""
        token = caller(request)
        token.require_writing()
        docs = [
            bodies.new_document(item, body.collection, f"data[{n}]")
            for n, item in enumerate(body.data)
        ]
        async with Patience(request.receive, service.timeout):
            await uploads.read_files(served, docs)
        for doc in docs:
            # Stored ids depend on this hash, which is not the writer's own.
            doc.id = doc.id or _content_id(doc)
        results = await applier.apply_under(request, token.filter, docs, delete=False)
        return Json({"index": _reply([doc.key for doc in docs], results)})

    @router.post("/api/delete", response_model=DeleteReply)
    async def delete(request: Request, body: bodies.DeleteBody) -> Response:
        """Delete documents by id, or all that pass a filter."""
        token = caller(request)
        token.require_writing()
        scope: Filter | None = token.filter
        # A repeated id is taken once.
        ids = dict.fromkeys(body.ids or ())
        keys = [(body.collection or DEFAULT_COLLECTION, id) for id in ids]
        hints: list[Hint] = []
        if body.filter is not None:
            choice = served.flow, body.filter, body.collection, token.filter
            keys, hints = await asyncio.to_thread(_chosen, *choice)
            # A document that is written meanwhile is deleted only if it still passes.
            scope = {"$and": [body.filter, scope]} if scope else body.filter
        results: list[Result] = []
        for start in range(0, len(keys), bodies.MAX_DOCUMENTS):
            group = keys[start : start + bodies.MAX_DOCUMENTS]
            docs = [Document(collection=name, id=id) for name, id in group]
            results += await applier.apply_under(request, scope, docs, delete=True)
        return Json({"delete": _reply(keys, results)} | hints_field(hints))

    return applier


async def read_only() -> None:
    raise Refusal(403, "this server is read-only; `flowrt serve FLOW` also takes writes")


def _chosen(
    flow: Flow, filter: dict[str, Any], collection: str | None, scope: dict[str, Any] | None
) -> tuple[list[Key], list[Hint]]:
    try:
        keys = keys_to_delete(flow.workspace, filter, collection, scope)
    except WorkspaceError:
        raise
    except UsageError as error:
        raise Refusal(400 if filter else 409, str(error), "filter") from None
    return keys, flow.hints.about_filter(filter, scope)


def _content_id(doc: Document) -> str:
    content = [doc.text, doc.blob, doc.mime_type, repr(doc.tags), doc.embedding]
    return xxhash.xxh3_64_hexdigest(codec.dumps(content))


def _reply(keys: Sequence[Key], results: Sequence[Result]) -> dict[str, Any]:
    # To a client, a document that is known to fail has failed.
    statuses = ["failed" if each.status == "known" else each.status for each in results]
    docs = [
        {"id": id, "collection": collection, "status": status, "pod": end.pod, "error": end.error}
        for (collection, id), status, end in zip(keys, statuses, results)
    ]
    return {"docs": docs, "counts": Counter(statuses)}
