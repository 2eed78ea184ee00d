"""The service that remote.py measures against. It prints its URL.

`POST /reset` sets a rate limit and returns what happened since the last reset.
"""

import asyncio
import base64
import math
import socket
import time
import zlib

import numpy as np
import orjson
import uvloop
from aiohttp import web

LATENCY, WIDTH, VECTORS = 0.1, 384, 1000
# Vector n is the unit vector at an angle that tells n, so a client can check what it got.
ANGLES = np.arange(VECTORS) / VECTORS
TABLE = np.zeros((VECTORS, WIDTH), "<f4")
TABLE[:, 0], TABLE[:, 1] = ANGLES, np.sqrt(1 - ANGLES**2)
PACKED = [base64.b64encode(row).decode() for row in TABLE]


def answer(body: object, **options: object) -> web.Response:
    return web.Response(body=orjson.dumps(body), content_type="application/json", **options)


class Service:
    def __init__(self, per_second: float = 0) -> None:
        self.per_second = self.credit = per_second
        self.first = self.last = self.refilled = 0.0
        self.accepted = self.refused = 0
        self.rows: list[int] = []

    async def reset(self, request: web.Request) -> web.Response:
        report = {"seconds": self.last - self.first, **vars(self)}
        self.__init__(float(request.query.get("per_second", 0)))
        return answer(report)

    async def work(self, seconds: float) -> None:
        self.first = self.first or time.monotonic()
        await asyncio.sleep(seconds)
        self.accepted += 1
        self.last = time.monotonic()

    async def embeddings(self, request: web.Request) -> web.Response:
        texts = orjson.loads(await request.read())["input"]
        if self.per_second:
            now = time.monotonic()
            self.credit = min(
                self.per_second, self.credit + (now - self.refilled) * self.per_second
            )
            self.refilled = now
            if self.credit < 1:
                self.refused += 1
                wait = {"Retry-After": str(math.ceil((1 - self.credit) / self.per_second))}
                return answer({"error": {"code": "rate_limit_exceeded"}}, status=429, headers=wait)
            self.credit -= 1
        await self.work(LATENCY)
        texts = [texts] if isinstance(texts, str) else texts
        data = [
            {"index": index, "embedding": PACKED[zlib.crc32(text.encode()) % VECTORS]}
            for index, text in enumerate(texts)
        ]
        return answer({"object": "list", "model": "m", "data": data})

    async def graphql(self, request: web.Request) -> web.Response:
        variables = orjson.loads(await request.read())["variables"]
        await self.work(variables["seconds"])
        self.rows.append(variables["number"])
        return answer({"data": {"add": {"id": variables["number"]}}})


if __name__ == "__main__":
    service, app = Service(), web.Application(client_max_size=1 << 26)
    app.router.add_post("/reset", service.reset)
    app.router.add_post("/v1/embeddings", service.embeddings)
    app.router.add_post("/graphql", service.graphql)
    listener = socket.create_server(("127.0.0.1", 0))
    print(f"http://127.0.0.1:{listener.getsockname()[1]}", flush=True)
    web.run_app(app, sock=listener, print=None, backlog=1024, loop=uvloop.new_event_loop())
