"""Writes each document to a GraphQL API, as one mutation."""

import asyncio
import contextlib
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import graphql
import xxhash
from annotated_types import Gt

from flowrt import Context, Document, Executor, FatalError, TransientError, codec
from flowrt.document import REDO
from flowrt.remote import Remote, RemoteError, Reply, encode_json, secret, together
from flowrt.store.shelf import Shelf
from flowrt_executors.graphql_variables import Mutation
from flowrt_executors.rows import destination, row_of, with_cells

_ACCEPT = "application/graphql-response+json, application/json;q=0.9"
_LATER = ("THROTTLED", "RATE_LIMITED", "TOO_MANY_REQUESTS")
_BAD_KEY = ("UNAUTHENTICATED", "invalid-jwt")


class GraphQLSink(Executor):
    """Sends one mutation per row, with its values as typed variables.

    Args:
        url: The endpoint.
        mutation: A file that holds one mutation.
        mapping: By variable: a column, `$` for the whole row, a path such as `$.a.b`, or a
            nested mapping of these. A variable that is left out takes the column of its name.
        delete_mutation: A file with the mutation for a deleted row. Its variables can be `$id`
            and `$collection`. Without it, a delete fails.
        token_env: The environment variable that holds a bearer token.
        headers: Headers that hold no secret.
        headers_env: By header, the environment variable that holds its value.
        requests_per_minute: A budget for the whole pod. By default it is learned from refusals.
        resend_unsure: Whether to try a row again after a timeout, a broken connection or a
            server fault, when it may have been applied.
    """

    heavy = False
    sends_rows = True
    # Rows travel to the worker in groups, but each takes its own turn at the server.
    default_batch_size = 8
    default_concurrency = 10

    def __init__(
        self,
        url: str,
        mutation: Path,
        mapping: dict[str, Any] | None = None,
        delete_mutation: Path | None = None,
        token_env: str | None = None,
        headers: dict[str, str] | None = None,
        headers_env: dict[str, str] | None = None,
        requests_per_minute: Annotated[float, Gt(0)] | None = None,
        resend_unsure: bool = True,
    ) -> None:
        self.url, self.token_env = url, token_env
        self.headers, self.headers_env = headers or {}, headers_env or {}
        self.requests_per_minute, self.resend_unsure = requests_per_minute, resend_unsure
        self.mutation = Mutation(Path(mutation), mapping or {})
        self.delete_mutation = Mutation(Path(delete_mutation), {}) if delete_mutation else None

    @classmethod
    def identity(cls, arguments: Mapping[str, Any]) -> dict[str, Any]:
        if not arguments.keys() >= {"url", "mutation"}:
            return {}
        sink = cls(**arguments)
        mapping = arguments["mapping"] or {}
        return {
            "url": destination(sink.url, sink.headers),
            "mutation": sink.mutation.canonical,
            "mapping": mapping,
        }

    async def open(self, context: Context) -> None:
        headers = {"Accept": _ACCEPT, **self.headers}
        headers |= {name: secret(variable) for name, variable in self.headers_env.items()}
        if self.token_env:
            headers["Authorization"] = f"Bearer {secret(self.token_env)}"
        self.context = context
        self.remote = Remote(
            context,
            self.url,
            headers,
            requests_per_minute=self.requests_per_minute,
            resend_unsure=self.resend_unsure,
        )
        # By row, a hash of the last mutation that succeeded. The ledger hears of a row only
        # once its whole request has passed every pod, and a mutation may not bear repeating.
        self.receipts = None if context.read_only else Shelf(context.folder / "receipts.db")
        self._destination = codec.dumps(
            [destination(self.url, self.headers), self.mutation.canonical]
        )
        self._schema_lock, self._lacks_schema = asyncio.Lock(), self.mutation.needs_schema

    async def close(self) -> None:
        await self.remote.close()
        if self.receipts:
            self.receipts.close()

    async def index(self, docs: list[Document]) -> None:
        if self._lacks_schema:
            await self._fetch_schema()
        await self._write_all(docs, self.mutation)

    async def delete_documents(self, docs: list[Document]) -> None:
        if self.delete_mutation:
            await self._write_all(docs, self.delete_mutation)
            return
        for doc in docs:
            doc.fail("the row cannot be deleted, because the pod has no `delete_mutation`")

    async def _fetch_schema(self) -> None:
        """For the types within input objects. A server that will not tell gets them as they are."""
        async with self._schema_lock:
            if self._lacks_schema:
                query = graphql.get_introspection_query(descriptions=False)
                with contextlib.suppress(RemoteError, graphql.GraphQLError, TypeError, KeyError):
                    reply = await self.remote.post({"query": query}, check=self._check)
                    self.mutation.use_schema(graphql.build_client_schema(reply.json["data"]))
                self._lacks_schema = False

    async def _write_all(self, docs: list[Document], mutation: Mutation) -> None:
        assert self.receipts
        keys = [codec.dumps(doc.key) for doc in docs]
        last = self.receipts.get(keys)
        await together(self._write(doc, mutation, k, last.get(k)) for doc, k in zip(docs, keys))

    async def _write(
        self, doc: Document, mutation: Mutation, key: bytes, last: bytes | None
    ) -> None:
        assert self.receipts
        try:
            row = with_cells(row_of(doc, id=doc.id), doc)
            if mutation is self.delete_mutation:
                row["collection"] = doc.collection
            body = {"query": mutation.query, "variables": mutation.variables(row)}
            sent = encode_json([mutation is self.mutation, body["variables"]])
            receipt = xxhash.xxh3_128_digest(self._destination + sent)
            # Under `--redo`, only a receipt of that very run counts.
            receipt += doc.parameters.get(REDO, b"")
            if last and last.startswith(receipt):
                return
            if last:
                # A call that fails may still change the row.
                self.receipts.put(key, b"")
            _require_success(await self.remote.post(body, check=self._check))
            self.receipts.put(key, receipt)
        except RemoteError as error:
            doc.fail(error)

    def _check(self, reply: Reply) -> None:
        """Refusals that come under status 200. With any data, the mutation has begun."""
        body = reply.json
        if not isinstance(body, dict) or not body.get("errors") or _has_data(body):
            return
        extensions = reply.error.get("extensions")
        code = extensions.get("code") if isinstance(extensions, dict) else reply.error.get("type")
        if code in _LATER:
            raise TransientError(reply.describe())
        if code in _BAD_KEY:
            where = f"{self.context.pod}: {self.remote.name}"
            raise FatalError(f"{where} refuses the key: {reply.describe()}")


def _has_data(body: dict[str, Any]) -> bool:
    data = body.get("data")
    return isinstance(data, dict) and any(value is not None for value in data.values())


def _require_success(reply: Reply) -> None:
    body = reply.json
    if isinstance(body, dict) and body.get("errors"):
        partly = " (the mutation was partly applied)" * _has_data(body)
        raise RemoteError(f"the mutation failed under {reply.describe()}{partly}")
    if not isinstance(body, dict) or body.get("data") is None:
        raise RemoteError(f"the answer is not a GraphQL result: {reply.describe()}")
