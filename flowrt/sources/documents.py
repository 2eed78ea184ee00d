"""A whole file as one document: its text, and the tags that it gives itself."""

import re
from collections.abc import Iterable
from typing import IO, Any

import orjson

from flowrt.sources import opening
from flowrt.sources.formats import FORMATS, MAX_TEXT_BYTES
from flowrt.sources.opening import Alive

Parsed = tuple[str, dict[str, Any]]

# What colours a program's output in a terminal.
_COLOURS = re.compile(r"\x1b\[[0-9;]*m")


def parse(file: IO[bytes], type: str, encoding: str | None, alive: Alive) -> Parsed:
    """A type that flowrt does not know is plain text."""
    format = FORMATS.get(type, FORMATS["txt"])
    read = format.load(format.document)
    if not format.is_text:
        return _joined(read(file, alive), format.separator), {}
    parsed: Parsed = read(opening.read_whole(opening.decompressed(file)), encoding)
    return parsed


def _joined(parts: Iterable[str], separator: str) -> str:
    kept, size = [], 0
    for part in parts:
        if (size := size + len(part) + 1) > MAX_TEXT_BYTES:
            raise opening.too_large(MAX_TEXT_BYTES)
        kept.append(part)
    return separator.join(kept)


def plain(data: bytes, encoding: str | None) -> Parsed:
    return _COLOURS.sub("", opening.decode(data, encoding)), {}


def json(data: bytes, encoding: str | None) -> Parsed:
    """Spell out escapes such as `\\u00e9`, which no query would match."""

    def respell(found: re.Match[str]) -> str:
        try:
            return f'"{orjson.loads(found[0])}"' if "\\" in found[0] else found[0]
        except orjson.JSONDecodeError:
            return found[0]

    if "\\" in (text := opening.decode(data, encoding)):
        text = re.sub(r'"(?:[^"\\\n]++|\\.)*+"?', respell, text)
    return text, {}


def markdown(data: bytes, encoding: str | None) -> Parsed:
    text, _ = plain(data, encoding)
    if not text.lstrip().startswith(("---", "+++")):
        return text, {}
    from flowrt.sources.front_matter import split

    body, tags = split(text)
    title = tags.get("title")
    return titled(title if isinstance(title, str) else "", body), tags


def titled(title: str, body: str) -> str:
    return body if title in body[: len(title) + 200] else f"{title}\n\n{body}".rstrip()
