"""Local HTTP services for the tests of remote calls."""

import asyncio
import base64
import contextlib
import threading
import time

from aiohttp import web

from pods import hash_vector


@contextlib.contextmanager
def serving(handler):
    """Run an aiohttp handler for every path, in a thread. Yields its URL."""
    loop = asyncio.new_event_loop()
    app = web.Application(client_max_size=1 << 28)
    app.router.add_route("*", "/{path:.*}", handler)
    runner = web.AppRunner(app, shutdown_timeout=0.1, handler_cancellation=True)
    loop.run_until_complete(runner.setup())
    loop.run_until_complete(web.TCPSite(runner, "127.0.0.1", 0).start())
    thread = threading.Thread(target=loop.run_forever)
    thread.start()
    try:
        yield f"http://127.0.0.1:{runner.addresses[0][1]}"
    finally:
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.run_until_complete(runner.cleanup())
        loop.close()


def refusal(status, message="no", headers=None, **error):
    body = {"error": {"message": message, **error}}
    return web.json_response(body, status=status, headers=headers)


class Embeddings:
    """`/v1/embeddings`. The async `gate(texts, request)` may answer in its place."""

    def __init__(self, gate=None, floats=False):
        self.gate, self.floats = gate, floats
        self.arrivals, self.calls = [], []

    @property
    def texts(self):
        return [text for call in self.calls for text in call]

    async def handle(self, request):
        assert request.path == "/v1/embeddings"
        texts = (await request.json())["input"]
        self.arrivals.append(time.monotonic())
        if self.gate and (answer := await self.gate(texts, request)) is not None:
            return answer
        self.calls.append(texts)
        vectors = [3 * hash_vector(text) for text in texts]
        packed = [v.tolist() if self.floats else base64.b64encode(v).decode() for v in vectors]
        data = [{"index": index, "embedding": each} for index, each in enumerate(packed)]
        return web.json_response({"data": data[::-1]})
