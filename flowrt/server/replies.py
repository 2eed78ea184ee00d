"""The one shape of a search reply. No field is left out, even when it is empty."""

from collections.abc import Sequence
from typing import Any

from flowrt.document import Document


def search_reply(answers: Sequence[Document]) -> dict[str, Any]:
    docs = [
        {
            "id": answer.id,
            "text": answer.text,
            "mimeType": answer.mime_type or "text/plain",
            "matches": list(map(_match, answer.matches)),
        }
        for answer in answers
    ]
    return {"search": {"docs": docs}}


def _match(match: Document) -> dict[str, Any]:
    return {
        "id": match.id,
        "collection": match.collection,
        "text": match.text,
        "uri": match.uri,
        "mimeType": match.mime_type or "text/plain",
        "tags": match.tags,
        "score": {"value": match.score},
        "chunks": [
            {"id": each.id, "text": each.text, "tags": each.tags, "score": {"value": each.score}}
            for each in match.chunks
        ],
    }
