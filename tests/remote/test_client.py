import asyncio

import pytest

from flowrt import Context
from flowrt.errors import FlowrtError
from flowrt.remote import Remote, RemoteError


def test_a_proxy_sees_no_header_of_a_call_that_it_tunnels(monkeypatch):
    seen = []

    async def refuse(reader, writer):
        seen.append(await reader.readuntil(b"\r\n\r\n"))
        writer.write(b"HTTP/1.1 502 No\r\nContent-Length: 0\r\n\r\n")
        writer.close()

    async def call():
        async with await asyncio.start_server(refuse, "127.0.0.1", 0) as proxy:
            monkeypatch.setenv(
                "https_proxy", f"http://127.0.0.1:{proxy.sockets[0].getsockname()[1]}"
            )
            monkeypatch.setenv("no_proxy", "localhost")
            headers = {"Authorization": "Bearer hidden-one", "X-Api-Key": "hidden-two"}
            remote = Remote(Context(retries=0), "https://service.invalid", headers)
            with pytest.raises((RemoteError, FlowrtError)):
                await remote.post({})
            await remote.close()

    asyncio.run(call())
    [request] = seen
    assert request.startswith(b"CONNECT service.invalid:443") and b"hidden" not in request
