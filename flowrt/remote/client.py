"""An HTTP client that waits, retries and stops as a shared service needs it to."""

import asyncio
import contextlib
import itertools
import math
import random
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from time import monotonic
from typing import Any
from urllib.parse import urlsplit

import orjson

from flowrt.errors import FatalError, TransientError, UsageError
from flowrt.executor import Context
from flowrt.remote.pace import Pace
from flowrt.remote.replies import RemoteError, Reply
from flowrt.remote.secrets import hide, public_url, redact, split_credentials
from flowrt.remote.turns import Turns

FIRST_BACKOFF, MAX_BACKOFF = 0.5, 30.0
MAX_RETRY_AFTER = 120.0
MAX_REPLY_BYTES = 512 << 20
_JSON = orjson.OPT_SERIALIZE_NUMPY | orjson.OPT_NON_STR_KEYS
# What a refusal counts against the retries while other calls get through.
_BUSY_WEIGHT = 0.25
_BEAT_SECONDS = 2.0
_LOOPBACK = ("localhost", "127.0.0.1", "::1")


class _Setback(Exception):
    """One try failed, and another may not."""

    def __init__(self, reason: str, reply: Reply | None = None, kind: str = "unsure") -> None:
        # `kind` is "refused", "unreachable", "timeout" or "unsure". After the last two, the
        # service may have acted on the call.
        self.reason, self.reply, self.kind = reason, reply, kind
        self.retry_after = reply.retry_after if reply else 0.0


class Remote:
    """One service. Make it in an `async def open`, and `await remote.close()` in `close`.

    The pod's `concurrency`, `timeout` and `retries` apply, and its workers share the budgets.
    With `resend_unsure` off, a call that the service may have acted on is not sent again.
    """

    def __init__(
        self,
        context: Context,
        url: str,
        headers: Mapping[str, str] | None = None,
        *,
        requests_per_minute: float | None = None,
        tokens_per_minute: float | None = None,
        resend_unsure: bool = True,
        ca_file: str | None = None,
    ) -> None:
        import ssl
        import urllib.request

        import aiohttp

        self.name = public_url(url)
        self._context, self._resend_unsure = context, resend_unsure
        self._url, credentials = split_credentials(url)
        headers = {"Content-Type": "application/json", **credentials, **(headers or {})}
        hide(value.split()[-1] for name, value in headers.items() if _is_secret(name) and value)
        budgets = [requests_per_minute, tokens_per_minute]
        if any(budget is not None and budget <= 0 for budget in budgets):
            raise UsageError("`requests_per_minute` and `tokens_per_minute` must be above 0")
        calls, self.tokens_per_second = ((each or math.inf) / 60 for each in budgets)
        self._pace = Pace(context.concurrency, calls, self.tokens_per_second)
        book = context.book if context.shards * context.replicas > 1 else None
        self._turns = Turns(self._pace, book and partial(book, f"{self.name} {budgets}"))
        self._has_answered = False
        parts = urlsplit(self._url)
        direct = urllib.request.proxy_bypass(parts.netloc) or parts.hostname in _LOOPBACK
        self._proxy = None if direct else urllib.request.getproxies().get(parts.scheme)
        trust = ssl.create_default_context(cafile=ca_file) if ca_file else True
        # Given with each call: aiohttp shows a session's own headers to a proxy, in clear text.
        self._headers = headers
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, ssl=trust),
            cookie_jar=aiohttp.DummyCookieJar(),
            timeout=aiohttp.ClientTimeout(),
        )

    async def close(self) -> None:
        await self._session.close()

    async def post(self, json: Any, **options: Any) -> Reply:
        """Send a value as JSON. Takes the options of `request`."""
        return await self.request("POST", body=encode_json(json), **options)

    async def request(
        self,
        method: str,
        path: str = "",
        body: bytes | Callable[[], bytes] | None = None,
        *,
        params: Mapping[str, str] | None = None,
        tokens: float = 0,
        check: Callable[[Reply], None] | None = None,
        divisible: bool = False,
    ) -> Reply:
        """A 2xx reply. Raises RemoteError if this call failed, and FatalError if all would.

        `check` sees each 2xx reply, and raises TransientError if its body says "later".
        A callable `body` is made anew for each try. A `divisible` call is not sent again
        after a timeout, since its halves have the better chance.
        """
        failures = refusals = 0.0
        accepted = self._pace.accepted
        with self._alive():
            for tries in itertools.count(1):
                try:
                    data = body() if callable(body) else body
                    return await self._try(method, path, data, params, tokens, check)
                except _Setback as error:
                    setback = error
                if setback.kind != "refused":
                    failures += 1
                else:
                    # Waiting one's turn at a service that serves others is not failing.
                    refusals += 1 if self._pace.accepted == accepted else _BUSY_WEIGHT
                    accepted = self._pace.accepted
                retries = self._context.retries
                spent = failures > retries or refusals > 2 * retries + bool(retries)
                if spent or not self._may_resend(setback, divisible):
                    raise self._final(setback, tries)
                backoff = min(FIRST_BACKOFF * 2 ** (failures + refusals - 1), MAX_BACKOFF)
                await asyncio.sleep(setback.retry_after or backoff * random.uniform(0.75, 1.25))
        raise AssertionError

    def _may_resend(self, setback: _Setback, divisible: bool) -> bool:
        if setback.retry_after > MAX_RETRY_AFTER or (divisible and setback.kind == "timeout"):
            return False
        return self._resend_unsure or setback.kind in ("refused", "unreachable")

    def _final(self, setback: _Setback, tries: int) -> Exception:
        message = f"{self.name} {setback.reason}" + (f" (tried {tries} times)" * (tries > 1))
        if setback.retry_after > MAX_RETRY_AFTER:
            return self._fatal(f"{message}; it asks for a wait of {setback.retry_after:.0f} s")
        if setback.kind == "unreachable" and not self._has_answered:
            return self._fatal(f"{message}. Check `url`, and that the service runs.")
        if setback.kind in ("timeout", "unsure") and not self._resend_unsure:
            return RemoteError(f"{message}; it may have been applied", setback.reply)
        return RemoteError(message, setback.reply, smaller_may_pass=setback.kind == "timeout")

    def _fatal(self, message: str) -> FatalError:
        return FatalError(redact(f"{self._context.pod}: {message}"))

    async def _try(
        self,
        method: str,
        path: str,
        body: bytes | None,
        params: Mapping[str, str] | None,
        tokens: float,
        check: Callable[[Reply], None] | None,
    ) -> Reply:
        ticket = await self._turns.take(tokens)
        accepted, refused_for = False, None
        try:
            reply = await self._exchange(method, path, body, params)
            self._has_answered = True
            self._judge(reply, path, check)
            accepted = True
            return reply
        except _Setback as setback:
            if setback.kind == "refused":
                refused_for = setback.retry_after * (setback.retry_after <= MAX_RETRY_AFTER)
            raise
        finally:
            if refused_for is None:
                self._pace.end(ticket, monotonic(), accepted)
            else:
                self._pace.refuse(ticket, monotonic(), refused_for)
            self._turns.admit()

    async def _exchange(
        self, method: str, path: str, body: bytes | None, params: Mapping[str, str] | None
    ) -> Reply:
        import aiohttp

        url, mark, query = self._url.partition("?")
        url = (url.rstrip("/") + "/" + path.lstrip("/") if path else url) + mark + query
        try:
            # A redirect is not followed, since it would take the data to another address.
            async with (
                asyncio.timeout(self._context.timeout),
                self._session.request(
                    method,
                    url,
                    data=body,
                    params=params,
                    headers=self._headers,
                    proxy=self._proxy,
                    allow_redirects=False,
                ) as response,
            ):
                content = bytearray()
                while part := await response.content.readany():
                    content += part
                    if len(content) > MAX_REPLY_BYTES:
                        reason = f"{self.name} sent more than {MAX_REPLY_BYTES >> 20} MiB"
                        raise RemoteError(reason, smaller_may_pass=True)
                return Reply(response.status, response.headers, bytes(content))
        except aiohttp.ClientConnectorError as error:
            raise _Setback(f"cannot be reached: {error}", kind="unreachable") from None
        except TimeoutError:
            reason = f"timed out after {self._context.timeout or 0:g} s (the pod's `timeout`)"
            raise _Setback(reason, kind="timeout") from None
        except aiohttp.ClientError as error:
            # Only the type, since some of these errors quote the request's URL or its proxy's.
            raise _Setback(f"broke off the call ({type(error).__name__})") from None

    def _judge(self, reply: Reply, path: str, check: Callable[[Reply], None] | None) -> None:
        status = reply.status
        if reply.ok:
            try:
                return check(reply) if check else None
            except TransientError as error:
                setback = _Setback(f"answered: {error}", reply, "refused")
                setback.retry_after = max(setback.retry_after, error.retry_after)
                raise setback from None
        reason = f"answered with {reply.describe()}"
        untried = not self._pace.accepted
        if reply.is_out_of_quota:
            raise self._fatal(f"the quota is spent. {self.name} {reason}")
        if status == 401 or (status == 403 and untried):
            raise self._fatal(f"the key is missing, wrong or not allowed. {self.name} {reason}")
        if untried and not path and (300 <= status < 400 or status in (404, 405, 501)):
            raise self._fatal(f"check `url` and the pod's other arguments. {self.name} {reason}")
        if reply.may_pass_later:
            raise _Setback(reason, reply, "refused" if status in (429, 503) else "unsure")
        raise RemoteError(
            f"{self.name} {reason}", reply, status in (400, 422) or reply.is_too_large
        )

    @contextlib.contextmanager
    def _alive(self) -> Iterator[None]:
        """Holds off the executor call's deadline. Each try has its own, and waits do not count."""
        loop = asyncio.get_running_loop()

        timer: asyncio.TimerHandle

        def beat() -> None:
            nonlocal timer
            self._context.alive(_BEAT_SECONDS)
            timer = loop.call_later(_BEAT_SECONDS / 2, beat)

        beat()
        try:
            yield
        finally:
            timer.cancel()


def encode_json(value: Any) -> bytes:
    try:
        return orjson.dumps(value, option=_JSON)
    except TypeError as error:
        raise RemoteError(f"it cannot be sent as JSON: {error}") from None


def _is_secret(header: str) -> bool:
    return any(word in header.lower() for word in ("auth", "key", "token", "secret", "cookie"))
