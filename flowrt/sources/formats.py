"""Bytes to documents."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import orjson
import xxhash

from flowrt.document import Document, Outcome
from flowrt.errors import PermanentError
from flowrt.sources.inputs import InputOptions

TEXT_TYPES = {".txt": "text/plain", ".md": "text/markdown", ".markdown": "text/markdown"}
RECORD_SUFFIXES = (".jsonl", ".ndjson")


def read_text(path: Path) -> str:
    from charset_normalizer import from_bytes

    decoded = from_bytes(path.read_bytes()).best()
    if decoded is None:
        raise PermanentError("it does not hold text")
    return str(decoded)


def json_lines(
    lines: Iterable[bytes], options: InputOptions
) -> Iterator[tuple[int, Document | Outcome]]:
    """Each record with its line number, or why that line is none."""
    for number, line in enumerate(lines, 1):
        if line.strip():
            try:
                yield number, _record(orjson.loads(line.removeprefix(b"\xef\xbb\xbf")), options)
            except orjson.JSONDecodeError as error:
                yield number, Outcome("failed", f"invalid JSON: {error.msg}", "read")
            except PermanentError as error:
                yield number, Outcome("failed", str(error), "read")


def _record(fields: Any, options: InputOptions) -> Document:
    if not isinstance(fields, dict):
        raise PermanentError("a record must be a JSON object")
    id_field = options.id_field or ("id" if "id" in fields else "_id")
    text_fields = options.text_fields or ("title", "text")
    if not fields.keys() & text_fields:
        raise PermanentError(
            f"it has none of the text fields {list(text_fields)}, only {list(fields)}. "
            "Choose with --text-field."
        )
    id = fields.get(id_field)
    return Document(
        id=xxhash.xxh3_64_hexdigest(orjson.dumps(fields)) if id is None else id,
        text="\n".join(str(fields[name]) for name in text_fields if fields.get(name)),
        mime_type="text/plain",
        tags={name: value for name, value in fields.items() if name not in (id_field, "text")},
    )
