"""/api/sql."""

import asyncio
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import IO, TYPE_CHECKING, Any, Literal

from fastapi import APIRouter, Request, Response
from fastapi.responses import StreamingResponse
from pydantic import BaseModel, Field

from flowrt.analytics.limits import MAX_SQL_CHARACTERS
from flowrt.server.access import caller
from flowrt.server.bodies import Body
from flowrt.server.service import Patience, Served, Service
from flowrt.server.wire import RETRY_SOON, Refusal

if TYPE_CHECKING:
    import pyarrow as pa

    from flowrt.analytics.session import Run

MAX_RESULT_BYTES = 1 << 30
MAX_WAITING = 64

_BLOCK = 1 << 20
_MEDIA_TYPES = {
    None: "application/json",
    "json": "application/x-ndjson",
    "csv": "text/csv",
    "parquet": "application/vnd.apache.parquet",
    "arrow": "application/vnd.apache.arrow.stream",
}


class SqlBody(Body):
    query: str = Field(
        max_length=MAX_SQL_CHARACTERS, examples=["SELECT count(*) AS n FROM documents"]
    )
    format: Literal["json", "csv", "parquet", "arrow"] | None = Field(
        None, description="By default one JSON object. `json` is JSON Lines."
    )


class SqlColumn(BaseModel):
    name: str
    type: str


class SqlReply(BaseModel):
    columns: list[SqlColumn]
    rows: list[dict[str, Any]]


def add_routes(router: APIRouter, service: Service) -> None:
    if not (first := service.queries or service.writes):
        return
    concurrency, admitted = first.flow.spec.sql.concurrency, 0
    threads, turns = ThreadPoolExecutor(concurrency, "flowrt-sql"), asyncio.Semaphore(concurrency)
    others: dict[str, Any] = {kind: {} for name, kind in _MEDIA_TYPES.items() if name}

    @router.post("/api/sql", response_model=SqlReply, responses={200: {"content": others}})
    async def sql(request: Request, body: SqlBody) -> Response:
        """Run one read-only query over the rows that the token may see."""
        nonlocal admitted
        if admitted >= MAX_WAITING:
            raise Refusal(503, "too many queries are waiting; try again", headers=RETRY_SOON)
        admitted += 1
        try:
            async with Patience(request.receive, service.timeout), turns:
                file = await _answered(
                    service.queries or first, body, caller(request).filter, threads
                )
        finally:
            admitted -= 1
        size, kind = file.tell(), _MEDIA_TYPES[body.format]
        if size <= _BLOCK:
            return Response(b"".join(_blocks(file)), media_type=kind)
        return StreamingResponse(_blocks(file), 200, {"content-length": str(size)}, kind)


async def _answered(
    served: Served, body: SqlBody, scope: dict[str, Any] | None, threads: ThreadPoolExecutor
) -> IO[bytes]:
    run = served.flow.analytics.query(body.query, scope=scope)
    # A flow that has given out a credit is not closed by a cut-over.
    await served.take_credit(0)
    try:
        return await asyncio.wrap_future(threads.submit(_result, run, body.format))
    finally:
        run.cancel()
        served.return_credit(0)


def _result(run: "Run", format: str | None) -> IO[bytes]:
    """All of it, so that a late error still gets its status and a slow client holds no engine."""
    import pyarrow as pa

    from flowrt.analytics import engines, output

    def bounded(reader: pa.RecordBatchReader) -> Iterator[pa.RecordBatch]:
        for batch in reader:
            yield batch
            if file.tell() > MAX_RESULT_BYTES:
                raise engines.QueryError(f"the result is over {MAX_RESULT_BYTES >> 20} MiB")

    file = tempfile.SpooledTemporaryFile(_BLOCK)  # noqa: SIM115  The reply closes it.
    try:
        with run.reading() as reader:
            write = output.WRITERS[format] if format else _write_object
            write(pa.RecordBatchReader.from_batches(reader.schema, bounded(reader)), file)
    except engines.TimeLimitError as error:
        raise Refusal(504, str(error), "query") from None
    except engines.MissingEngineError as error:
        raise Refusal(501, str(error)) from None
    except engines.QueryError as error:
        raise Refusal(409, str(error), "query") from None
    return file


def _write_object(reader: "pa.RecordBatchReader", file: IO[bytes]) -> None:
    from flowrt.analytics.output import as_json, json_objects

    columns = [{"name": field.name, "type": str(field.type)} for field in reader.schema]
    file.write(b'{"columns":%b,"rows":[' % as_json(columns))
    for number, batch in enumerate(reader):
        file.write(b"," * bool(number) + b",".join(json_objects(batch)))
    file.write(b"]}")


def _blocks(file: IO[bytes]) -> Iterator[bytes]:
    with file:
        file.seek(0)
        while block := file.read(_BLOCK):
            yield block
