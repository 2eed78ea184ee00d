"""An index of OpenSearch or Elasticsearch as an input, read by a sliced scroll."""

import asyncio
import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from flowrt.document import Document, Outcome
from flowrt.errors import FlowrtError, RunError, UsageError
from flowrt.executor import Context
from flowrt.runtime.writes import Write
from flowrt.sources.places import Feed
from flowrt.spec.schema import InputSpec

if TYPE_CHECKING:
    from flowrt.sources.intake import Intake

SLICES, PAGE_SIZE = 4, 250
# A slow flow must get through one page of every slice in this time.
_KEEP_ALIVE = "30m"
_TIMEOUT_SECONDS = 120.0

Hit = dict[str, Any]


class SearchIndex(Feed):
    """`opensearch://host:9200/index`; with `+https` after the scheme, over TLS."""

    def __init__(self, url: str) -> None:
        super().__init__(url)
        scheme, _, rest = url.partition("://")
        if "@" in self.address.rpartition("/")[0]:
            # The address still holds the password, so it is not shown.
            raise UsageError(f"in the password of an {scheme}:// input, write / as %2F")
        server, _, self._index = rest.rstrip("/").rpartition("/")
        if not server or "?" in self._index:
            raise UsageError(f"write the input {self.address} as {scheme}://host:port/index")
        self._url = f"{scheme.partition('+')[2] or 'http'}://{server}"

    def writes(self, intake: "Intake") -> Iterator[Write]:
        from flowrt.sources.records import Layout, from_objects

        spec = intake.spec
        by_id = spec.model_copy(update={"id_field": spec.id_field or "_id"})
        layout = Layout(by_id, intake.needs_text)
        waiting: dict[int, Hit] = {}

        def fields() -> Iterator[tuple[int, Hit]]:
            for number, hit in enumerate(self._hits()):
                waiting[number] = hit
                yield number, hit["_source"] | ({} if spec.id_field else {"_id": hit["_id"]})

        for record in from_objects(fields(), layout):
            hit = waiting.pop(record.line)
            index, error = hit["_index"], record.error
            doc = Document(
                id=record.id if spec.id_field and not error else hit["_id"],
                collection=spec.collection if "collection" in spec.model_fields_set else index,
                text=_text(hit["_source"], record.text, spec),
                mime_type="text/plain",
                tags=dict(record.tags),
            )
            origin = f"{index}/{hit['_id']}"
            if clash := intake.clash(doc.key, index):
                error, doc.id = clash, origin
                intake.clash(doc.key, index)
            outcome = Outcome("failed", error, "read") if error else None
            yield Write(doc, "index", intake.name, origin, outcome, file=intake.name)

    def _hits(self) -> Iterator[Hit]:
        with asyncio.Runner() as runner:
            scroll = runner.run(_Scroll.open(self._url, self._index))
            try:
                while hits := runner.run(scroll.next_pages()):
                    yield from hits
            except FlowrtError as error:
                raise RunError(f"the input {self.address} cannot be read: {error}") from None
            finally:
                runner.run(scroll.close())


def _text(source: Hit, joined: str, spec: InputSpec) -> str:
    """A `text` that starts with the title, as a sink writes it, is the whole text."""
    text, title = source.get("text"), source.get("title") or ""
    if spec.text_fields is None and not spec.template and isinstance(text, str):
        is_whole = isinstance(title, str) and text.split()[: len(title.split())] == title.split()
        return text if is_whole else joined
    return joined


@dataclass
class _Slice:
    number: int
    scroll_id: str = ""
    # The hits that it has yet to give, once the first page has told.
    left: int | None = None


class _Scroll:
    def __init__(self, url: str, index: str) -> None:
        from flowrt.remote import Remote

        context = Context(pod="read", concurrency=SLICES, timeout=_TIMEOUT_SECONDS)
        # A page that was sent but never arrived would be skipped by asking again.
        self._remote = Remote(context, url, resend_unsure=False)
        self._index, self._slices = index, [_Slice(number) for number in range(SLICES)]

    @classmethod
    async def open(cls, url: str, index: str) -> "_Scroll":
        return cls(url, index)

    async def next_pages(self) -> list[Hit]:
        wanted = (self._page(each) for each in self._slices if each.left != 0)
        hits = []
        for page in await asyncio.gather(*wanted, return_exceptions=True):
            if isinstance(page, BaseException):
                raise page
            hits += page
        return hits

    async def _page(self, part: _Slice) -> list[Hit]:
        if part.scroll_id:
            body = {"scroll": _KEEP_ALIVE, "scroll_id": part.scroll_id}
            reply = await self._remote.post(body, path="_search/scroll")
        else:
            search = {"slice": {"id": part.number, "max": SLICES}, "sort": ["_doc"]}
            reply = await self._remote.post(
                search | {"size": PAGE_SIZE, "track_total_hits": True},
                path=f"{self._index}/_search",
                params={"scroll": _KEEP_ALIVE, "allow_no_indices": "false"},
            )
        try:
            return _checked(reply.json, part)
        except (KeyError, TypeError, AttributeError):
            raise RunError(f"the server gave no page of a scroll: {reply.describe()}") from None

    async def close(self) -> None:
        from flowrt.remote import encode_json

        if ids := [each.scroll_id for each in self._slices if each.scroll_id]:
            # They expire anyway.
            with contextlib.suppress(FlowrtError):
                await self._remote.request(
                    "DELETE", "_search/scroll", encode_json({"scroll_id": ids})
                )
        await self._remote.close()


def _checked(page: dict[str, Any], part: _Slice) -> list[Hit]:
    part.scroll_id = page.get("_scroll_id") or part.scroll_id
    shards, hits, total = page["_shards"], page["hits"]["hits"], page["hits"]["total"]
    answered = shards["successful"] + shards.get("skipped", 0)
    if page.get("timed_out") or shards.get("failed") or answered < shards["total"]:
        why = "it timed out" if page.get("timed_out") else f"{answered} of {shards['total']} shards"
        raise RunError(f"a page is partial ({why}). Run this again once the cluster is healthy.")
    if part.left is None:
        part.left = total if isinstance(total, int) else total["value"]
    part.left -= len(hits)
    if part.left < 0 or (part.left and not (hits and part.scroll_id)):
        raise RunError("the scroll gave another number of documents than it had announced")
    if any("_source" not in hit for hit in hits):
        raise RunError("its mapping keeps no `_source`")
    return [{name: hit[name] for name in ("_index", "_id", "_source")} for hit in hits]
