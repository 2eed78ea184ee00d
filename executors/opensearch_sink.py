"""Writes documents to OpenSearch through `_bulk`."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from annotated_types import Gt

from flowrt import Context, Document, Executor, TransientError, UsageError
from flowrt.remote import (
    Remote,
    RemoteError,
    Reply,
    Splitter,
    basic_auth,
    encode_json,
    secret,
)
from flowrt_executors.rows import destination, row_of

# OpenSearch refuses a whole request for one id that is longer.
MAX_ID_BYTES = 512
_LATER = (429, 502, 503, 504)
_ONLY_OUTCOMES = {"filter_path": "items.*.status,items.*.error,error"}


class _Action(NamedTuple):
    doc: Document
    lines: bytes


class OpenSearchSink(Executor):
    """Indexes each document's tags, text, URI and vector under its id.

    Args:
        url: The cluster, such as `https://localhost:9200`.
        index: The index to write to. `{collection}` stands for each document's collection.
        user: The name for basic authentication.
        password_env: The environment variable that holds that user's password.
        ca_file: Certificates to trust in place of the system's.
        requests_per_minute: A budget for the whole pod. By default it is learned from refusals.
    """

    heavy = False
    sends_rows = True
    default_batch_size = 1000
    default_batch_bytes = 8 << 20
    default_concurrency = 2

    def __init__(
        self,
        url: str,
        index: str = "{collection}",
        user: str | None = None,
        password_env: str | None = None,
        ca_file: Path | None = None,
        requests_per_minute: Annotated[float, Gt(0)] | None = None,
    ) -> None:
        self.url, self.index_name, self.ca_file = url, index, ca_file
        self.user, self.password_env = user, password_env
        self.requests_per_minute = requests_per_minute

    @classmethod
    def identity(cls, arguments: Mapping[str, Any]) -> dict[str, Any]:
        if bool(arguments["user"]) != bool(arguments["password_env"]):
            raise UsageError("give both `user` and `password_env`, or neither")
        if "url" not in arguments:
            return {}
        return {"url": destination(arguments["url"]), "index": arguments["index"]}

    async def open(self, context: Context) -> None:
        headers = {"Content-Type": "application/x-ndjson"}
        if self.user and self.password_env:
            headers["Authorization"] = basic_auth(self.user, secret(self.password_env))
        self.remote = Remote(
            context,
            self.url,
            headers,
            requests_per_minute=self.requests_per_minute,
            ca_file=str(self.ca_file) if self.ca_file else None,
        )
        self.splitter = Splitter(self._send)
        # The documents under way that OpenSearch has yet to take or refuse.
        self._unsettled: set[Document] = set()

    async def close(self) -> None:
        await self.remote.close()

    async def index(self, docs: list[Document]) -> None:
        await self._apply("index", docs)

    async def delete_documents(self, docs: list[Document]) -> None:
        await self._apply("delete", docs)

    async def _apply(self, verb: str, docs: list[Document]) -> None:
        actions = []
        for doc in docs:
            try:
                actions.append(_Action(doc, self._lines(verb, doc)))
            except RemoteError as error:
                doc.fail(error)
        self._unsettled.update(action.doc for action in actions)
        try:
            for action, result in zip(actions, await self.splitter.run(actions)):
                if result and action.doc in self._unsettled:
                    action.doc.fail(result)
        finally:
            self._unsettled.difference_update(docs)

    def _lines(self, verb: str, doc: Document) -> bytes:
        if len(doc.id.encode()) > MAX_ID_BYTES:
            raise RemoteError(f"OpenSearch takes ids of at most {MAX_ID_BYTES} bytes")
        index = self.index_name.replace("{collection}", doc.collection)
        head = encode_json({verb: {"_index": index, "_id": doc.id}}) + b"\n"
        if verb == "delete":
            return head
        row = row_of(doc)
        # OpenSearch refuses a document that holds it.
        row.pop("_id", None)
        return head + encode_json(row) + b"\n"

    async def _send(self, actions: Sequence[_Action]) -> list[None]:
        """Each try holds only the items that the one before it left unsettled."""
        left = [action for action in actions if action.doc in self._unsettled]

        def settle(reply: Reply) -> None:
            rejection = ""
            for action, (verb, item) in zip(left, self._items(reply, len(left))):
                status, error = item["status"], item.get("error")
                if status in _LATER:
                    rejection = _describe(status, error)
                    continue
                self._unsettled.remove(action.doc)
                if status >= 300 and not (verb == "delete" and status == 404):
                    action.doc.fail(RemoteError(_describe(status, error)))
            left[:] = [action for action in left if action.doc in self._unsettled]
            if left:
                raise TransientError(rejection)

        if left:
            await self.remote.request(
                "POST",
                "_bulk",
                lambda: b"".join(action.lines for action in left),
                params=_ONLY_OUTCOMES,
                check=settle,
                divisible=len(left) > 1,
            )
        return [None] * len(actions)

    def _items(self, reply: Reply, count: int) -> list[tuple[str, dict[str, Any]]]:
        try:
            items = [pair for item in reply.json["items"] for pair in item.items()]
            if len(items) == count and all(type(item["status"]) is int for _, item in items):
                return items
        except (KeyError, TypeError, AttributeError):
            pass
        raise RemoteError(f"{self.remote.name} gave no `_bulk` result: {reply.describe()}")


def _describe(status: int, error: Any) -> str:
    if isinstance(error, dict):
        error = f"{error.get('type')}: {error.get('reason')}"
    return f"OpenSearch rejected it with status {status}, {error}"
