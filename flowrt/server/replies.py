"""The one shape of a search reply. No field is left out, even when it is empty."""

from collections.abc import Callable, Sequence
from typing import Any

from flowrt.document import Document


def search_reply(
    answers: Sequence[Document], uri_of: Callable[[Document], str] = lambda match: match.uri
) -> dict[str, Any]:
    docs = [
        {
            "id": answer.id,
            "text": answer.text,
            # A query's own data URI is not sent back.
            "uri": "",
            "mimeType": answer.mime_type or "text/plain",
            "matches": [_match(match, uri_of(match)) for match in answer.matches],
        }
        for answer in answers
    ]
    return {"search": {"docs": docs}}


def _match(match: Document, uri: str) -> dict[str, Any]:
    return {
        "id": match.id,
        "collection": match.collection,
        "text": match.text,
        "uri": uri,
        "mimeType": match.mime_type or "text/plain",
        "tags": match.tags,
        "score": {"value": match.score},
        "chunks": [
            {"id": each.id, "text": each.text, "tags": each.tags, "score": {"value": each.score}}
            for each in match.chunks
        ],
    }
