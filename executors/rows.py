"""A document as the row that a sink sends."""

from typing import Any

from flowrt import Document


def row_of(doc: Document) -> dict[str, Any]:
    """Its tags, and its text, URI and vector where it has them. A tag of the same name wins."""
    row: dict[str, Any] = {name: value for name in ("text", "uri") if (value := getattr(doc, name))}
    if doc.embedding is not None:
        row["embedding"] = doc.embedding
    return row | doc.tags
