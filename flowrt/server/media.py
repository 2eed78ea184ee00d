"""/api/media: an image or video, named by its document's key and by nothing else."""

import asyncio
import os
import tempfile
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import unquote_to_bytes, urlencode, urlsplit

from fastapi import APIRouter, Query, Request, Response
from fastapi.responses import FileResponse
from starlette.types import Message, Receive, Scope, Send

from flowrt.document import DEFAULT_COLLECTION, Document, Key
from flowrt.server.access import caller
from flowrt.server.guard import MEDIA_PATH
from flowrt.server.service import Service
from flowrt.server.wire import Refusal
from flowrt.sources.media_files import is_media
from flowrt.store.catalog import Catalog

_KINDS = ("image/", "video/")
# A browser runs nothing in these. Anything else, such as SVG, is sent as a download.
_SHOWN = {
    *(f"image/{name}" for name in ("apng", "avif", "bmp", "gif", "jpeg", "png", "tiff", "webp")),
    *(f"video/{name}" for name in ("mp4", "mpeg", "ogg", "quicktime", "webm", "x-matroska")),
}
_HEADERS = {
    "content-security-policy": "default-src 'none'; sandbox",
    "cache-control": "private, max-age=60",
}


def link(request: Request, match: Document) -> str:
    """A match's `uri` in a reply. It is absolute, because the page may be on another site."""
    if not match.mime_type.startswith(_KINDS):
        return match.uri
    signature = caller(request).sign(match.key)
    query = urlencode({"collection": match.collection, "id": match.id, "signature": signature})
    return f"{request.scope['scheme']}://{request.headers['host']}{MEDIA_PATH}?{query}"


def add_routes(router: APIRouter, service: Service) -> None:
    @router.get(MEDIA_PATH, response_class=Response, responses={200: {"content": {"*/*": {}}}})
    async def media(
        request: Request,
        id: str,
        collection: str = DEFAULT_COLLECTION,
        signature: Annotated[str, Query(description="Stands in for the token.")] = "",
    ) -> Response:
        """The image or video of a document. `Range` selects a part of it."""
        workspace = next(iter(service.flows.values())).flow.workspace
        return await asyncio.to_thread(_find, workspace, (collection, id), caller(request).filter)


def _find(workspace: Path, key: Key, scope: dict[str, Any] | None) -> Response:
    with Catalog(workspace) as catalog:
        doc = catalog.document(key, media=True)
        if doc and scope and not catalog.passes(key, doc.version, scope):
            doc = None
    if doc and doc.mime_type.startswith(_KINDS):
        if isinstance(doc.blob, bytes):
            return _Blob(doc.blob, doc.mime_type, doc.version)
        # Only the file reader and a user's own code set `uri`; no request or record does.
        if doc.uri.startswith("file:"):
            path = os.fsdecode(unquote_to_bytes(urlsplit(doc.uri).path))
            if not (os.path.isfile(path) and os.access(path, os.R_OK)):
                raise Refusal(404, "`id`: its file has been moved or removed", "id")
            if is_media(path):
                return _File(path, doc.mime_type)
    raise Refusal(404, "`id`: there is no image or video with this id", "id")


class _File(FileResponse):
    def __init__(self, path: str, mime_type: str) -> None:
        shown = mime_type in _SHOWN
        headers = _HEADERS | {"content-disposition": "inline" if shown else "attachment"}
        super().__init__(path, 200, headers, mime_type if shown else "application/octet-stream")

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def refuse_bad_range(message: Message) -> None:
            if (status := message.get("status", 200)) >= 400:
                size = {"content-range": f"bytes */{self.headers['content-length']}"}
                raise Refusal(status, "`Range` is malformed, or outside the file", "Range", size)
            await send(message)

        await super().__call__(scope, receive, refuse_bad_range)


class _Blob(_File):
    """By way of a temporary file, since Starlette answers ranges only from files."""

    def __init__(self, blob: bytes, mime_type: str, version: int) -> None:
        self._file = tempfile.NamedTemporaryFile(prefix="flowrt-media-")  # noqa: SIM115
        self._file.write(blob)
        self._file.flush()
        # The ETag derives from this time, and must stay the same from one range to the next.
        os.utime(self._file.name, (version, version))
        super().__init__(self._file.name, mime_type)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._file:
            await super().__call__(scope, receive, send)
