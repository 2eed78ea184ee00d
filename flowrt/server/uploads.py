"""Files that come as data URIs: read as an input's files are, left to a pod, or refused."""

import asyncio
import codecs
from collections.abc import Sequence

from flowrt.batch import Batch
from flowrt.document import Document
from flowrt.errors import PermanentError
from flowrt.flow import Flow
from flowrt.routing.request import Request
from flowrt.server.service import Served, resolver
from flowrt.server.wire import Refusal, malformed
from flowrt.sources import opening
from flowrt.sources.fetching import reader_pool, reading_plan
from flowrt.sources.formats import DOCUMENT_TYPES, MAX_TEXT_BYTES, MEDIA_TYPES
from flowrt.sources.patterns import Patterns
from flowrt.spec.decoding import NAME_THE_ENCODING

# Each MIME type's first extension.
_TYPES = {mime: type for type, mime in reversed((DOCUMENT_TYPES | MEDIA_TYPES).items())}
_TYPES["application/xhtml+xml"] = "xhtml"
_NAME_THE_CHARSET = "Send UTF-8, or name its `charset` in the data URI."


def uploaded(data: bytes, mime_type: str, charset: str, field: str) -> Document:
    """Plain text is decoded here. What has to be parsed stays in `blob`, for `read_files`."""
    is_text = mime_type.startswith("text/")
    try:
        if charset and (is_text or mime_type.endswith(("json", "xml"))):
            # These two are for host names, and take quadratic time.
            if codecs.lookup(charset).name in ("idna", "punycode"):
                raise LookupError
            data = data.decode(charset).encode()
        if is_text and mime_type not in ("text/html", "text/markdown"):
            return Document(text=opening.decode(data, None), mime_type=mime_type)
    except (LookupError, ValueError):
        raise malformed(field, f"the data URI is not text in the charset {charset!r}") from None
    except PermanentError as error:
        raise malformed(field, _reworded(str(error))) from None
    return Document(blob=data, mime_type=mime_type)


async def read_files(served: Served, docs: Sequence[Document]) -> None:
    """Turn each file into text, in place. One that comes with its own `text` is only attached."""
    flow, total = served.flow, 0
    for row, doc in enumerate(docs):
        if doc.blob is None or doc.has_text or doc.mime_type.startswith(flow.spec.media_types):
            continue
        field, type = f"data[{row}]", _TYPES.get(doc.mime_type, "")
        patterns = (Patterns([each.pattern]) for each in flow.spec.readers)
        reader = next((n for n, each in enumerate(patterns) if each.match(f"file.{type}")), None)
        if not type or (reader is None and type not in DOCUMENT_TYPES):
            if doc.embedding is not None:
                continue
            message = f"`{field}`: no pod of this flow takes {doc.mime_type}"
            raise Refusal(415, f"{message}; send text, or a document such as a PDF", field)
        size = len(doc.blob)
        await served.take_credit(size)
        try:
            await _parse(flow, doc, type, reader, field)
        finally:
            served.return_credit(size)
        if (total := total + len(doc.text)) > MAX_TEXT_BYTES:
            message = f"the files in `data` hold over {MAX_TEXT_BYTES >> 20} MiB of text"
            raise Refusal(413, f"{message}; send fewer at once", "data")


async def _parse(flow: Flow, doc: Document, type: str, reader: int | None, field: str) -> None:
    """In a reader's process, which has limits of time and memory."""
    assert isinstance(doc.blob, bytes)
    job = [opening.Location(b"", content=doc.blob), type, len(doc.blob), None]
    batch = Batch.of([Document(id=doc.id, mime_type=doc.mime_type, parameters={"file": job})])
    done: asyncio.Future[Request] = asyncio.get_running_loop().create_future()
    request = Request(reading_plan(reader_pool(reader)), batch, resolver(done))
    flow.gateway.submit(request)
    try:
        await done
    except asyncio.CancelledError:
        flow.gateway.cancel(request)
        raise
    if request.error:
        raise request.error
    for outcome in request.outcomes.values():
        raise Refusal(502, f"`{field}` cannot be read: {outcome.reason}", field)
    [parsed] = request.results()
    if refused := parsed.parameters.get("refused"):
        raise Refusal(409, f"`{field}` cannot be read: {_reworded(refused[0])}", field)
    doc.text, doc.blob, doc.chunks = parsed.text, parsed.blob, parsed.chunks
    doc.tags = parsed.tags | doc.tags


def _reworded(reason: str) -> str:
    return reason.replace(NAME_THE_ENCODING, _NAME_THE_CHARSET)
