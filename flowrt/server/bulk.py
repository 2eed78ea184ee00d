"""OpenSearch's `_bulk`.

A body becomes actions (`bulk_actions`), those become writes (`bulk_writes`), and the writer's
results become the reply's items (`bulk_items`).
"""

import asyncio
import gzip
import io
import zlib
from collections.abc import Callable
from time import monotonic
from typing import Any, Literal

from fastapi import APIRouter, Request, Response
from pydantic import BaseModel, Field, ValidationError

from flowrt.document import DEFAULT_COLLECTION
from flowrt.flow import Flow
from flowrt.runtime.writes import Result, Writes
from flowrt.server import bulk_actions, bulk_items
from flowrt.server.access import caller
from flowrt.server.bulk_actions import Actions
from flowrt.server.bulk_writes import Translation
from flowrt.server.guard import MAX_BODY_BYTES
from flowrt.server.scopes import OVERLOADED, Scope
from flowrt.server.service import Service
from flowrt.server.wire import RETRY_SOON, Json, Refusal, invalid
from flowrt.server.writing import Applier, read_only
from flowrt.sources.records import Layout
from flowrt.spec.model import GATEWAY

PATHS = ("/_bulk", "/{index}/_bulk")
# Of bodies once they are unpacked. As objects they take about ten times as much.
MAX_HELD_BYTES = 64 << 20

# They shape a reply, or tune a cluster.
_IGNORED = (
    *("timeout", "wait_for_active_shards", "routing", "filter_path", "pretty", "human"),
    *("error_trace", "pipeline", "require_alias", "_source"),
)


class Parameters(BaseModel, extra="forbid"):
    # A write can be found as soon as it is answered, so every value is met.
    refresh: Literal["", "true", "false", "wait_for"] = "false"
    batch_ingestion_option: Literal["none", "enable", "parallel"] = "parallel"
    maximum_batch_size: int | None = Field(None, ge=1)


class Bulk:
    def __init__(self, flow: Flow, applier: Applier) -> None:
        self._flow, self._apply = flow, applier.apply
        mapped = [each for each in flow.spec.inputs.values() if each.text_fields or each.template]
        self._layouts = {each.collection: Layout(each, False) for each in reversed(mapped)}
        keepers = [pod for pod in flow.spec.pods if pod.holds == "documents"]
        self._keeps_as_given = {pod.needs for pod in keepers} == {(GATEWAY,)}
        # The bytes of all bodies that are being applied.
        self._held, self._unpacking = 0, asyncio.Lock()

    async def answer(self, request: Request) -> Response:
        try:
            return await self._answer(request)
        except Refusal as refusal:
            kinds = {403: "security_exception", 429: "rejected_execution_exception"}
            cause = {
                "type": kinds.get(refusal.status, bulk_actions.ILLEGAL),
                "reason": refusal.message,
            }
            body = {"error": {"root_cause": [cause], **cause}, "status": refusal.status}
            return Json(body, refusal.status, refusal.headers)

    async def _answer(self, request: Request) -> Response:
        started, token = monotonic(), caller(request)
        token.require_writing()
        parameters, body = _parameters(request), await request.body()
        async with self._unpacking:
            body = await _unpacked(body, request.headers.get("content-encoding", "identity"))
            if self._held + len(body) > MAX_HELD_BYTES:
                raise _overloaded()
            self._held += len(body)
        try:
            collection = request.path_params.get("index", DEFAULT_COLLECTION)
            with Scope(self._flow.workspace, token.filter) as scope:
                actions, writes = await asyncio.to_thread(self._read, body, collection, scope)
                results = await self._results(request, writes, len(body), parameters)
            reply = await asyncio.to_thread(bulk_items.reply, actions, results)
        finally:
            self._held -= len(body)
        return Json({"took": round((monotonic() - started) * 1000), **reply})

    def _read(self, body: bytes, collection: str, scope: Scope) -> tuple[Actions, Writes]:
        actions = bulk_actions.parse(body, collection)
        writes = Translation(scope, self._layouts, self._keeps_as_given).writes(actions)
        return actions, self._flow.writer.prepared(writes)

    async def _results(
        self, request: Request, writes: Writes, nbytes: int, parameters: Parameters
    ) -> list[Result]:
        """Apply the writes all at once or, if the parameters ask for it, batch after batch."""
        option = parameters.batch_ingestion_option
        size = 1 if option == "none" else parameters.maximum_batch_size or 0
        step = size if size and option != "parallel" else writes.size
        results: list[Result] = []
        while (done := len(results)) < writes.size:
            rows = range(done, min(done + step, writes.size))
            batch = writes.take(rows) if step < writes.size else writes
            try:
                results += await self._apply(
                    request, batch, nbytes * len(rows) // writes.size, size
                )
            except Refusal as refusal:
                if refusal.status not in (503, 504):
                    raise
                if not done:
                    raise _overloaded() from None
                # All that follow, so that none overtakes an action on its id.
                results += [OVERLOADED] * (writes.size - done)
        return results


def add_routes(router: APIRouter, service: Service, applier: Applier | None) -> None:
    served = service.writes
    endpoint: Callable[..., Any] = (
        Bulk(served.flow, applier).answer if served and applier else read_only
    )
    # OpenAPI cannot describe lines of JSON.
    for path in PATHS:
        router.add_api_route(
            path, endpoint, methods=["POST", "PUT"], response_model=None, include_in_schema=False
        )


def _parameters(request: Request) -> Parameters:
    given = dict(request.query_params)
    if reason := bulk_actions.refused_by_name(given):
        raise Refusal(400, reason)
    try:
        return Parameters.model_validate({k: v for k, v in given.items() if k not in _IGNORED})
    except ValidationError as error:
        raise invalid(error.errors()[0], Parameters.model_fields) from None


async def _unpacked(body: bytes, encoding: str) -> bytes:
    if encoding.lower() == "identity":
        return body
    if encoding.lower() != "gzip":
        raise Refusal(415, "send the body as it is, or with `Content-Encoding: gzip`")
    try:
        with gzip.open(io.BytesIO(body)) as packed:
            body = await asyncio.to_thread(packed.read, MAX_BODY_BYTES + 1)
    except (OSError, EOFError, zlib.error) as error:
        raise Refusal(400, f"the body is not valid gzip: {error}") from None
    if len(body) > MAX_BODY_BYTES:
        raise Refusal(413, f"unpacked, the body may hold at most {MAX_BODY_BYTES >> 20} MiB")
    return body


def _overloaded() -> Refusal:
    return Refusal(429, "the flow is busy, and nothing was applied; send it again", "", RETRY_SOON)
