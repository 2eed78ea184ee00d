"""The executors that parse files, in workers. A request's `parameters` say what to read."""

import contextlib
import errno
import itertools
import os
import traceback
from collections.abc import Iterator
from typing import IO, TYPE_CHECKING, Any, NamedTuple

import msgpack

from flowrt import codec
from flowrt.document import Document
from flowrt.errors import FatalError, PermanentError, TransientError, UsageError, describe
from flowrt.executor import Context, Executor
from flowrt.loading import Recipe
from flowrt.sources import documents, opening
from flowrt.sources.formats import MAX_FILE_BYTES, MEDIA_TYPES
from flowrt.sources.objects import UNDECODABLE, json_lines
from flowrt.sources.opening import Location
from flowrt.sources.places import redacted

if TYPE_CHECKING:
    from flowrt.sources.records import Record

PART_BYTES, PART_RECORDS = 1 << 20, 2000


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


_UNREACHABLE = (ConnectionError, TimeoutError, FileNotFoundError, PermissionError)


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


class _OpenFile(NamedTuple):
    closing: contextlib.ExitStack
    file: IO[bytes]
    records: Iterator["Record"]
    done: int


class RecordReader(Executor):
    """Answers with the next part of a file, in `blob`.

    A request says how many records came before it, so a fresh worker can take up any part.
    """

    def open(self, context: Context) -> None:
        self._alive = context.alive
        # By reading, the oldest first. Inputs that run side by side ask in turns.
        self._open: dict[str, _OpenFile] = {}

    def close(self) -> None:
        for each in self._open.values():
            each.closing.close()

    def process(self, doc: Document) -> None:
        from flowrt.sources import records
        from flowrt.spec.schema import InputSpec

        job, doc.parameters = doc.parameters, {}
        spec = InputSpec.model_construct(**job["spec"])
        layout = records.Layout(spec, job["needs_text"], job["keeps_columns"])
        packed: list[bytes] = []
        try:
            if "lines" in job:
                lines = [
                    None if each is None else each.decode(errors="surrogateescape")
                    for each in job["lines"]
                ]
                values = json_lines(lines, job["first"])
                packed += map(_pack, records.from_objects(values, layout, check=False))
            else:
                doc.parameters = self._next_part(job, layout, packed)
        except UsageError as error:
            doc.parameters = {"misfit": describe(error)}
        except Exception as error:
            is_remote = "location" in job and bool(Location(*job["location"]).url)
            doc.parameters = {"broken": explain(error, job.get("type", "jsonl"), is_remote)}
        doc.blob = msgpack.Packer().pack_array_header(len(packed)) + b"".join(packed)

    def _next_part(self, job: dict[str, Any], layout: Any, packed: list[bytes]) -> dict[str, Any]:
        from flowrt.spec.schema import MAX_INPUTS_AT_ONCE

        if len(self._open) > MAX_INPUTS_AT_ONCE:
            self._open.pop(next(iter(self._open))).closing.close()
        left = self._open.pop(job["reading"], None)
        with left.closing if left else contextlib.ExitStack() as closing:
            if left and left.done == job["done"]:
                file, records = left.file, left.records
            else:
                file = closing.enter_context(Location(*job["location"]).open())
                records = self._start(job, file, layout)
            size = 0
            for record in records:
                packed.append(_pack(record))
                if (size := size + len(packed[-1])) > PART_BYTES or len(packed) >= PART_RECORDS:
                    done = job["done"] + len(packed)
                    self._open[job["reading"]] = _OpenFile(closing.pop_all(), file, records, done)
                    return {"offset": job["size"] if file.closed else file.tell()}
            self._check_unchanged(job)
        return {}

    def _start(self, job: dict[str, Any], file: IO[bytes], layout: Any) -> Iterator["Record"]:
        from flowrt.sources.records import read_records

        if job["done"]:
            self._check_unchanged(job)
        records = read_records(file, job["type"], layout, self._alive)
        for _ in itertools.islice(records, job["done"]):
            self._alive()
        return records

    def _check_unchanged(self, job: dict[str, Any]) -> None:
        """A file that shrank was rewritten while it was read, so its end proves nothing."""
        location = Location(*job["location"])
        if not location.url and os.stat(location.path).st_size < job["size"]:
            raise OSError(errno.EAGAIN, "it changed while it was read")


def _pack(record: "Record") -> bytes:
    try:
        return codec.dumps(record)
    except (TypeError, ValueError) as error:
        reason = UNDECODABLE if isinstance(error, UnicodeError) else str(error)
        return codec.dumps([record.line, reason, "", True, "", {}, {}])
