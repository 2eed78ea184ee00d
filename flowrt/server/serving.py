"""Serve a flow over HTTP until it is interrupted."""

import asyncio
import socket
import sys
from pathlib import Path
from typing import Any

import uvicorn
from fastapi import FastAPI
from pydantic import BaseModel

from flowrt.document import Document
from flowrt.errors import UsageError
from flowrt.flow import Flow
from flowrt.query import Query, Retrieval
from flowrt.runtime.searches import Search
from flowrt.server.replies import search_reply
from flowrt.spec.model import FlowSpec

DEFAULT_PORT = 45678


class SearchBody(BaseModel):
    data: list[str]
    top_k: int = 10
    offset: int = 0
    retrieval: Retrieval = "hybrid"


def make_app(flow: Flow) -> FastAPI:
    app = FastAPI(docs_url=None, redoc_url=None)

    @app.post("/api/search")
    async def search(body: SearchBody) -> Any:
        loop = asyncio.get_running_loop()
        done: asyncio.Future[Search] = loop.create_future()

        def finish(search: Search) -> None:
            loop.call_soon_threadsafe(done.set_result, search)

        query = Query.checked(**body.model_dump(exclude={"data"}))
        flow.submit_search([Document(text=text) for text in body.data], query, finish)
        return search_reply((await done).answers())

    @app.get("/health")
    async def health() -> Any:
        return {"ok": True}

    @app.get("/ready")
    async def ready() -> Any:
        return {"ready": flow.is_ready}

    return app


def serve(spec: FlowSpec, workspace: Path, host: str, port: int | None) -> None:
    port = next(each for each in (port, spec.options.port_expose, DEFAULT_PORT) if each is not None)
    try:
        listener = socket.create_server((host, port))
    except OSError as error:
        raise UsageError(f"cannot listen on {host}:{port}: {error.strerror}") from None
    with listener, Flow(spec, workspace) as flow:
        print(f"serving on http://{host}:{listener.getsockname()[1]}", file=sys.stderr)
        uvicorn.Server(uvicorn.Config(make_app(flow), log_level="warning")).run([listener])
