"""The web page: a fixed set of files, which may load nothing from elsewhere."""

from pathlib import Path

from fastapi import APIRouter, Response

from flowrt.server.wire import Refusal

_FOLDER = Path(__file__).with_name("static")
_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}
_HEADERS = {
    "content-security-policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
        "img-src 'self' blob:; media-src 'self' blob:; base-uri 'none'; form-action 'self'; "
        "frame-ancestors 'none'; require-trusted-types-for 'script'"
    ),
    "cache-control": "no-cache",
}


def add_routes(router: APIRouter) -> None:
    files = {path.name: path for path in _FOLDER.glob("*") if path.suffix in _TYPES}

    @router.get("/static/{name}", include_in_schema=False)
    async def static(name: str) -> Response:
        if not (path := files.get(name)):
            raise Refusal(404, "there is no such file", "path")
        return Response(path.read_bytes(), headers=_HEADERS, media_type=_TYPES[path.suffix])

    @router.get("/", include_in_schema=False)
    async def page() -> Response:
        return await static("index.html")
