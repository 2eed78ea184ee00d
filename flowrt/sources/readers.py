"""The executor that parses a whole file, in a worker. A request's `parameters` say what to read."""

import traceback
from typing import Any

from flowrt.document import Document
from flowrt.errors import FatalError, PermanentError, TransientError, describe
from flowrt.executor import Context, Executor
from flowrt.loading import Recipe
from flowrt.sources import documents, opening
from flowrt.sources.formats import MAX_FILE_BYTES, MEDIA_TYPES
from flowrt.sources.opening import Location
from flowrt.sources.places import redacted

_UNREACHABLE = (ConnectionError, TimeoutError, FileNotFoundError, PermissionError)


def explain(error: Exception, type: str, is_remote: bool) -> tuple[str, bool]:
    """Why a file cannot be read, and whether that lies in its content and so will not pass."""
    if isinstance(error, PermanentError):
        return describe(error), True
    if isinstance(error, OSError) and (error.errno or isinstance(error, _UNREACHABLE)):
        return f"it cannot be read: {redacted(error.strerror or repr(error))}", False
    if isinstance(error, ImportError | MemoryError):
        return describe(error), False
    detail = redacted(str(error) or repr(error))[:300].encode(errors="backslashreplace").decode()
    if _is_from_store(error):
        return f"it cannot be read: {detail}", False
    # A parser may have wrapped a remote store's error, which only means a bad connection.
    return f"it is damaged, or no {type.upper()} file: {detail}", not is_remote


def _is_from_store(error: Exception) -> bool:
    """Each remote file system has errors of its own, so they are told by where they arose."""
    frames = traceback.walk_tb(error.__traceback__)
    return any(frame.f_globals.get("__name__", "").startswith("fsspec.") for frame, _ in frames)


class DocumentReader(Executor):
    """Fills in a file's text and tags. `custom` is the recipe of a reader that a flow names."""

    def __init__(self, custom: dict[str, Any] | None = None) -> None:
        self._custom = Recipe(**custom).build() if custom else None

    def open(self, context: Context) -> None:
        self._alive = context.alive
        if self._custom:
            self._custom.open(context)

    def close(self) -> None:
        if self._custom:
            self._custom.close()

    def process(self, doc: Document) -> None:
        where, type, size, encoding = doc.parameters.pop("file")
        location = Location(*where)
        try:
            if type in MEDIA_TYPES and not self._custom:
                doc.tags["checksum"] = location.checksum(self._alive)
            elif size > MAX_FILE_BYTES:
                raise opening.too_large(MAX_FILE_BYTES)
            elif self._custom:
                self._read_with(self._custom, doc, location)
            else:
                with location.open() as file:
                    doc.text, tags = documents.parse(file, type, encoding, self._alive)
                doc.tags |= tags
        except (TransientError, FatalError):
            raise
        except Exception as error:
            if self._custom and not (isinstance(error, PermanentError) or _is_from_store(error)):
                raise
            reason, is_permanent = explain(error, type, bool(location.url))
            if not is_permanent:
                doc.fail(reason)
                return
            # With the checksum, the failure is known for as long as the content stays.
            checksum = str(size)
            if size <= MAX_FILE_BYTES:
                try:
                    checksum = location.checksum(self._alive)
                except Exception as again:
                    doc.fail(explain(again, type, bool(location.url))[0])
                    return
            doc.parameters["refused"] = [reason, checksum]
            doc.blob = None

    def _read_with(self, reader: Executor, doc: Document, location: Location) -> None:
        with location.open() as file:
            doc.blob = content = opening.read_whole(file, MAX_FILE_BYTES)
        reader.process_batch([doc])
        if doc.blob is content:
            doc.blob = None
        if doc.outcome and doc.outcome.kind == "permanent":
            reason, doc.outcome = doc.outcome.reason, None
            raise PermanentError(reason)
