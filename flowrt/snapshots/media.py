"""Images and videos that a workspace holds by reference: into a snapshot, and out of one."""

import contextlib
import logging
import os
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import IO
from urllib.parse import unquote_to_bytes, urlsplit

import xxhash
from fsspec.core import url_to_fs

from flowrt import codec
from flowrt.snapshots.slices import SLICE_BYTES, Slice
from flowrt.sources import media_files
from flowrt.sources.places import redacted
from flowrt.store.shard import Record

log = logging.getLogger("flowrt")

# SQLite holds no value of 1 GB.
MAX_MEDIA_BYTES = 900_000_000
_WARNINGS_SHOWN = 10


def _is_media(record: Record) -> bool:
    """A text's file is not needed again, but an image's or a video's is."""
    is_bare_link = not (record.text or record.mime_type)
    return bool(record.uri) and (
        is_bare_link or record.mime_type.startswith(("image/", "video/", "audio/"))
    )


def _linking(records: list[Record]) -> list[int]:
    return [at for at, record in enumerate(records) if record.uri and _is_media(record)]


def _local_path(uri: str) -> str | None:
    try:
        url = urlsplit(uri)
    except ValueError:
        return None
    return os.fsdecode(unquote_to_bytes(url.path)) if url.scheme == "file" else None


@contextlib.contextmanager
def _opened(uri: str, max_bytes: float) -> Iterator[IO[bytes]]:
    path = _local_path(uri)
    system, path = url_to_fs(uri) if path is None else (url_to_fs("/")[0], os.path.realpath(path))
    found = system.info(path)
    # Opening a pipe or a device could wait for ever.
    if found["type"] != "file" or (found["size"] or 0) > max_bytes:
        raise OSError(f"It is no regular file of at most {MAX_MEDIA_BYTES // 10**6} MB")
    with system.open(path, "rb") as file:
        yield file


class Files:
    """Reads the files that records name. `problems` counts those "missing" and "changed"."""

    def __init__(self) -> None:
        self.problems: Counter[str] = Counter()

    def added_to(self, pieces: Iterable[Slice]) -> Iterator[Slice]:
        """A slice that grows too large by its files is split."""
        for piece in pieces:
            stores, start, size = piece.records.values(), 0, 0
            for at in sorted({at for records in stores for at in _linking(records)}):
                if size >= SLICE_BYTES:
                    yield piece.pop(at - start)
                    start, size = at, 0
                for records in stores:
                    record = records[at - start] = self._with_file(records[at - start])
                    size += len(record.media or b"")
            yield piece

    def _with_file(self, record: Record) -> Record:
        if not _is_media(record):
            return record
        blob, *rest = codec.loads(record.media) if record.media else (None, None)
        path, checksum = _local_path(record.uri), codec.loads(record.tags).get("checksum")
        # Another URL is only a link, unless an input read it and noted its checksum.
        if blob is not None or not (path or (checksum and "://" in record.uri)):
            return record
        try:
            with _opened(record.uri, MAX_MEDIA_BYTES) as file:
                blob = file.read()
            is_known = checksum == xxhash.xxh3_128_hexdigest(blob)
            is_served = record.mime_type.startswith(("image/", "video/"))
            if path and is_served and not (is_known or media_files.is_media(path)):
                raise OSError("It is no image or video")
        except Exception as error:
            reason = (isinstance(error, OSError) and error.strerror) or redacted(str(error))
            self._warn("missing", f"{path or record.uri!r} is left out: {reason}")
            return record
        if checksum and not is_known:
            self._warn("changed", f"{path or record.uri!r} has changed since it was indexed")
        return record._replace(media=codec.dumps([blob, *rest]))

    def _warn(self, problem: str, message: str) -> None:
        self.problems[problem] += 1
        if self.problems.total() <= _WARNINGS_SHOWN:
            log.warning("warning: %s", message)


def with_safe_links(piece: Slice) -> Slice:
    """A server sends the file that a `file:` URL names, and a snapshot may come from anywhere.

    So a link stays only to a file with the document's checksum. Any other becomes a plain path,
    and the next sync reads its document again.
    """
    entries = piece.entries
    for records in piece.records.values():
        for at in _linking(records):
            record = records[at]
            if _local_path(record.uri) is not None and not _has_its_content(record):
                records[at] = record._replace(uri="/" + urlsplit(record.uri).path.lstrip("/"))
                entries["content"][at - len(records)] = entries["stamp"][at - len(records)] = b""
    return piece


def _has_its_content(record: Record) -> bool:
    if record.media and isinstance(codec.loads(record.media)[0], bytes):
        return True
    if not (checksum := codec.loads(record.tags).get("checksum")):
        return False
    with contextlib.suppress(OSError, ValueError), _opened(record.uri, float("inf")) as file:
        digest = xxhash.xxh3_128()
        while block := file.read(1 << 20):
            digest.update(block)
        return bool(digest.hexdigest() == checksum)
    return False
