"""Limits on a request's URL and headers, which uvicorn's fast parser does not have."""

import asyncio

from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol

from flowrt.server.wire import Refusal

MAX_HEAD_BYTES = 64 << 10
HEAD_SECONDS = 60.0


class Connection(HttpToolsProtocol):
    # Bytes received since the last head ended, or the last piece of a body.
    _unfinished = 0
    _too_slow: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._start_clock()

    def connection_lost(self, exc: Exception | None) -> None:
        self._progress()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        self._unfinished += len(data)
        super().data_received(data)
        if self._unfinished > MAX_HEAD_BYTES:
            self.send_400_response("")
        elif self._unfinished:
            self._start_clock()

    def _start_clock(self) -> None:
        self._too_slow = self._too_slow or self.loop.call_later(HEAD_SECONDS, self.transport.close)

    def _progress(self) -> None:
        self._unfinished = 0
        if self._too_slow:
            self._too_slow.cancel()
            self._too_slow = None

    def on_headers_complete(self) -> None:
        self._progress()
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._progress()
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._progress()
        super().on_message_complete()

    def send_400_response(self, msg: str) -> None:
        if self.transport.is_closing():
            return
        message = f"this is not valid HTTP, or its URL and headers pass {MAX_HEAD_BYTES >> 10} KiB"
        reply = Refusal(400, message, "headers", {"connection": "close"}).response("")
        headers = b"".join(b"%s: %s\r\n" % each for each in reply.raw_headers)
        self.transport.write(b"".join([STATUS_LINE[400], headers, b"\r\n", reply.body]))
        self.transport.close()
