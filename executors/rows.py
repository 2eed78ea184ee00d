"""A document as the row that a sink sends, and where the row goes."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any
from urllib.parse import parse_qsl, urlsplit

import xxhash

from flowrt import Document, codec
from flowrt.document import CELLS
from flowrt.remote import public_url
from flowrt.sources.tables import fold

_CREDENTIAL = re.compile(
    r"(x-)?(api|access|auth|subscription)?[-_]?key|.*(token|secret|signature|password)|sig|auth|code",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Cell:
    """A table's cell whose text is not the value that it was read as. None if it is empty."""

    value: Any
    text: str


def row_of(doc: Document, **own: Any) -> dict[str, Any]:
    """Its tags, empty cells, text, URI and vector, and `own`. A tag of the same name wins."""
    own |= {name: value for name in ("text", "uri") if (value := getattr(doc, name))}
    if doc.embedding is not None:
        own["embedding"] = doc.embedding
    cells = doc.parameters.get(CELLS, {})
    tags = {name: None for name, (_, text) in cells.items() if not text.strip()} | doc.tags
    taken = set(map(fold, tags))
    return {name: value for name, value in own.items() if name not in taken} | tags


def with_cells(row: dict[str, Any], doc: Document) -> dict[str, Any]:
    """The row with a Cell for each value that was read from other text, and no pod has changed."""
    cells = doc.parameters.get(CELLS, {})
    return row | {
        name: Cell(value, text)
        for name, (value, text) in cells.items()
        if name in row and row[name] == value
    }


def destination(url: str, headers: Mapping[str, str] | None = None) -> str:
    """It differs with the query and the headers, but not with a new key, and shows none of them."""
    address = public_url(url).rstrip("/")
    query = parse_qsl(urlsplit(url).query, keep_blank_values=True)
    choices = [pair for pair in query if not _CREDENTIAL.fullmatch(pair[0])]
    choices += [(f"{name.lower()}:", value) for name, value in (headers or {}).items()]
    if not choices:
        return address
    return f"{address}#{xxhash.xxh3_64_hexdigest(codec.dumps(sorted(choices)))}"
