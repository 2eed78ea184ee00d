"""What every request passes: who sends it, how large it is, and how its errors are answered."""

import asyncio
import logging
from collections.abc import Callable
from time import perf_counter

from starlette.datastructures import QueryParams
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from flowrt.document import DEFAULT_COLLECTION
from flowrt.errors import FlowrtError
from flowrt.server.access import Access
from flowrt.server.wire import RETRY_SOON, Refusal

log = logging.getLogger("flowrt.http")

MAX_BODY_BYTES = 32 << 20
MAX_HELD_BYTES = 256 << 20
BODY_SECONDS = 60.0

MEDIA_PATH = "/api/media"
# These say nothing about the index. Every other path needs a token, where there are tokens.
_PUBLIC = ("/", "/health", "/ready", "/openapi.json")

_ALWAYS = [
    (b"x-content-type-options", b"nosniff"),
    (b"referrer-policy", b"no-referrer"),
    (b"vary", b"Origin, Authorization"),
]
_PREFLIGHT = {
    "access-control-allow-methods": "GET, POST",
    "access-control-allow-headers": "Authorization, Content-Type, Range",
    "access-control-max-age": "600",
}


class Guard:
    """ASGI middleware. `observe` hears of each answer, with its status and seconds."""

    def __init__(
        self, app: ASGIApp, access: Access, observe: Callable[[Scope, int, float], None]
    ) -> None:
        self._app, self._access, self._observe = app, access, observe
        self._held = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        started, status, extra = perf_counter(), 0, list(_ALWAYS)
        parts: list[bytes] = []

        async def answer(message: Message) -> None:
            nonlocal status
            if not status:
                status = message["status"]
                message["headers"] = [*message["headers"], *extra]
            await send(message)

        try:
            headers = dict(scope["headers"])
            if self._is_preflight(scope, headers, extra):
                await Response(status_code=204, headers=_PREFLIGHT)(scope, receive, answer)
                return
            self._authenticate(scope, headers)
            # No public route takes a body, so a caller with no token can hold no memory.
            if "auth" in scope and scope["method"] in ("POST", "PUT"):
                receive = await self._read_body(headers, receive, parts)
            await self._app(scope, receive, answer)
        except (Exception, asyncio.CancelledError) as error:
            refusal = _refusal(error)
            if not status:
                await refusal.response(scope["path"])(scope, receive, answer)
        finally:
            self._held -= sum(map(len, parts))
            self._observe(scope, status, perf_counter() - started)

    def _is_preflight(
        self, scope: Scope, headers: dict[bytes, bytes], extra: list[tuple[bytes, bytes]]
    ) -> bool:
        """Checks Host and Origin, and adds the headers that let an allowed site read."""
        host = headers.get(b"host", b"").decode("latin-1")
        self._access.check_host(host)
        origin = headers.get(b"origin")
        if origin is None or not self._access.is_other_site(origin.decode("latin-1"), host):
            return False
        extra.append((b"access-control-allow-origin", origin))
        extra.append((b"access-control-expose-headers", b"Retry-After"))
        return bool(scope["method"] == "OPTIONS")

    def _authenticate(self, scope: Scope, headers: dict[bytes, bytes]) -> None:
        path = scope["path"]
        if path in _PUBLIC or path.startswith("/static/"):
            return
        is_media = path == MEDIA_PATH and scope["method"] in ("GET", "HEAD")
        if is_media and (link := QueryParams(scope["query_string"])).get("signature"):
            key = link.get("collection", DEFAULT_COLLECTION), link.get("id", "")
            scope["auth"] = self._access.signer(key, link["signature"])
            return
        # An <img> or <script> on another site sends no Origin, but the browser still tells.
        site = headers.get(b"sec-fetch-site")
        if site in (b"cross-site", b"same-site") and b"origin" not in headers:
            raise Refusal(403, "a page on another site may not load this", "Sec-Fetch-Site")
        scope["auth"] = self._access.authenticate(headers.get(b"authorization", b""))

    async def _read_body(
        self, headers: dict[bytes, bytes], receive: Receive, parts: list[bytes]
    ) -> Receive:
        """Read it into `parts` within the limits, and return a `receive` that plays it back."""
        announced, size, more = int(headers.get(b"content-length", 0)), 0, True
        try:
            async with asyncio.timeout(BODY_SECONDS):
                while more and max(announced, size) <= MAX_BODY_BYTES:
                    message = await receive()
                    if message["type"] == "http.disconnect":
                        raise Refusal(499, "the client has gone")
                    parts.append(message["body"])
                    size += len(parts[-1])
                    self._held += len(parts[-1])
                    if self._held > MAX_HELD_BYTES:
                        raise Refusal(503, "too many uploads are under way", headers=RETRY_SOON)
                    more = message["more_body"]
        except TimeoutError:
            raise Refusal(408, f"the body took over {BODY_SECONDS:g} s to arrive", "body") from None
        if max(announced, size) > MAX_BODY_BYTES:
            raise Refusal(413, f"`body` may hold at most {MAX_BODY_BYTES >> 20} MiB", "body")
        parts[:] = [b"".join(parts)]
        unread = [{"type": "http.request", "body": parts[0]}]

        async def replay() -> Message:
            return unread.pop() if unread else await receive()

        return replay


def _refusal(error: BaseException) -> Refusal:
    if isinstance(error, Refusal):
        return error
    if isinstance(error, asyncio.CancelledError):
        return Refusal(503, "the server is stopping", headers=RETRY_SOON)
    # Such an error may hold a worker's output and this machine's paths, so only the log gets it.
    if isinstance(error, FlowrtError):
        log.error("a request failed: %s", error)
        return Refusal(503, "the flow cannot answer; the server's log says why", "", RETRY_SOON)
    log.error("a request failed", exc_info=error)
    return Refusal(500, "the server failed; its log says why")
