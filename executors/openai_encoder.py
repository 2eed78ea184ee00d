"""Embeddings from a service that speaks OpenAI's `/v1/embeddings`."""

import base64
import math
from collections.abc import Mapping, Sequence
from typing import Annotated, Any
from urllib.parse import urlsplit

import numpy as np
from annotated_types import Gt

from flowrt import Context, Document, Encoder, FatalError
from flowrt.document import Vector
from flowrt.executor import SearchTraits
from flowrt.remote import Remote, RemoteError, Reply, Splitter, public_url, secret, together

OPENAI = "https://api.openai.com/v1"


class OpenAIEncoder(Encoder):
    """Gives each chunk a unit vector from OpenAI, TEI, Ollama, vLLM, llama.cpp or the like.

    Args:
        model: The model's name at the service. The workspace knows the encoder by it.
        url: The API's base, such as `http://localhost:11434/v1`.
        api_key_env: The environment variable that holds the key. By default `OPENAI_API_KEY`
            for OpenAI itself, and no key for any other `url`.
        dimensions: The width to ask for, of a model that can shorten its vectors.
        query_prefix: Text put before a query.
        passage_prefix: Text put before a passage.
        requests_per_minute: A budget for the whole pod. By default it is learned from refusals.
        tokens_per_minute: A budget for the whole pod, in the service's tokens.
    """

    heavy = False
    default_batch_size = 256
    default_batch_tokens = 100_000
    default_concurrency = 8
    reads_tags = False
    tuning = frozenset({"url", "api_key_env", "requests_per_minute", "tokens_per_minute"})

    def __init__(
        self,
        model: str,
        url: str = OPENAI,
        api_key_env: str | None = None,
        dimensions: Annotated[int, Gt(0)] | None = None,
        query_prefix: str = "",
        passage_prefix: str = "",
        requests_per_minute: Annotated[float, Gt(0)] | None = None,
        tokens_per_minute: Annotated[float, Gt(0)] | None = None,
    ) -> None:
        self.url, self.api_key_env, self.dimensions = url, api_key_env, dimensions
        self.requests_per_minute, self.tokens_per_minute = requests_per_minute, tokens_per_minute
        self.prefixes = {True: query_prefix, False: passage_prefix}
        self.request: dict[str, Any] = {"model": model, "encoding_format": "base64"}
        if dimensions:
            self.request["dimensions"] = dimensions
        # Tokens as they were guessed, and as the service then counted them.
        self._guessed = self._counted = 1
        self._width = dimensions

    @classmethod
    def identity(cls, arguments: Mapping[str, Any]) -> dict[str, Any]:
        public_url(arguments["url"])
        return {name: value for name, value in super().identity(arguments).items() if value}

    @classmethod
    def search_traits(cls, arguments: Mapping[str, Any]) -> SearchTraits:
        return SearchTraits(needs_every_vector=False, only_adds_vectors=True)

    async def open(self, context: Context) -> None:
        parts = urlsplit(self.url)
        # OpenAI's key goes to no other service unless the flow says so.
        is_openai = parts[:2] == urlsplit(OPENAI)[:2]
        variable = self.api_key_env or ("OPENAI_API_KEY" if is_openai else None)
        base = parts.path.rstrip("/").removesuffix("/embeddings") or "/v1"
        self.pod = context.pod
        self.remote = Remote(
            context,
            parts._replace(path=f"{base}/embeddings").geturl(),
            {"Authorization": f"Bearer {secret(variable)}"} if variable else {},
            requests_per_minute=self.requests_per_minute,
            tokens_per_minute=self.tokens_per_minute,
        )
        self.splitter = Splitter(self._send)

    async def close(self) -> None:
        await self.remote.close()

    def accepts(self, doc: Document) -> bool:
        return doc.has_text

    async def encode(self, docs: Sequence[Document], queries: bool) -> list[Vector]:
        chunks = [Document(text=self.prefixes[queries] + doc.text) for doc in docs]
        # A call holds about a second of the token budget, so that none can overdraw it.
        calls = math.ceil(self._cost(chunks) / self.remote.tokens_per_second)
        size = math.ceil(len(chunks) / max(1, calls))
        try:
            parts = await together(
                self.splitter.run(chunks[at : at + size]) for at in range(0, len(chunks), size)
            )
        except FatalError as error:
            if not queries:
                raise
            # A server goes on, since the service may come back.
            parts = [[RemoteError(str(error))] * len(docs)]
        vectors = []
        for doc, result in zip(docs, (result for part in parts for result in part)):
            if isinstance(result, RemoteError):
                doc.fail(result)
            else:
                vectors.append(result)
        return vectors

    def _cost(self, chunks: Sequence[Document]) -> float:
        return sum(map(self.count_tokens, chunks)) * self._counted / self._guessed

    async def _send(self, chunks: Sequence[Document]) -> list[Vector]:
        request = self.request | {"input": [chunk.text for chunk in chunks]}
        try:
            reply = await self.remote.post(
                request, tokens=self._cost(chunks), divisible=len(chunks) > 1
            )
        except RemoteError as error:
            if error.reply and error.reply.error.get("param") in tuple(self.request):
                raise FatalError(f"{self.pod}: {error}") from None
            raise
        vectors = self._vectors(reply, len(chunks))
        usage = reply.json.get("usage")
        if isinstance(usage, dict) and isinstance(counted := usage.get("prompt_tokens"), int):
            self._guessed += sum(map(self.count_tokens, chunks)) * bool(counted)
            self._counted += counted
        return vectors

    def _vectors(self, reply: Reply, count: int) -> list[Vector]:
        name = self.remote.name
        try:
            data = reply.json["data"]
            by_index = {item["index"]: _decode(item["embedding"]) for item in data}
            matrix = np.array([by_index[index] for index in range(count)], np.float32)
            if len(data) != count or matrix.ndim != 2:
                raise ValueError
        except (KeyError, TypeError, ValueError):
            raise RemoteError(f"{name} did not answer {count} texts with {count} vectors") from None
        self._width = self._width or matrix.shape[1]
        if matrix.shape[1] != self._width:
            why = "it ignores `dimensions`" if self.dimensions else "its model has changed"
            raise FatalError(
                f"{self.pod}: {name} gave vectors of width {matrix.shape[1]}, "
                f"not {self._width}: {why}"
            )
        norms = np.linalg.norm(matrix, axis=1, keepdims=True)
        if not (np.isfinite(norms).all() and norms.all()):
            reason = f"{name} gave a vector that is zero or not finite"
            raise RemoteError(reason, smaller_may_pass=True)
        return list(matrix / norms)


def _decode(embedding: str | list[float]) -> Any:
    if isinstance(embedding, str):
        return np.frombuffer(base64.b64decode(embedding), "<f4")
    return embedding
