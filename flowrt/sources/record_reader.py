"""The executor that parses record files and piped lines, a part at a time, in a worker."""

import contextlib
import errno
import itertools
import os
from collections.abc import Iterator
from typing import IO, Any, NamedTuple

import msgpack

from flowrt import codec
from flowrt.document import Document
from flowrt.errors import UsageError, describe
from flowrt.executor import Context, Executor
from flowrt.sources.layout import Layout, Record
from flowrt.sources.objects import UNDECODABLE, json_lines
from flowrt.sources.opening import Location
from flowrt.sources.readers import explain
from flowrt.sources.records import from_objects, read_records
from flowrt.spec.schema import MAX_INPUTS_AT_ONCE, InputSpec

PART_BYTES, PART_RECORDS = 1 << 20, 2000


class _OpenFile(NamedTuple):
    closing: contextlib.ExitStack
    file: IO[bytes]
    records: Iterator[Record]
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
        job, doc.parameters = doc.parameters, {}
        spec = InputSpec.model_construct(**job["spec"])
        layout = Layout(spec, job["needs_text"], job["keeps_columns"])
        packed: list[bytes] = []
        try:
            if "lines" in job:
                lines = [
                    None if each is None else each.decode(errors="surrogateescape")
                    for each in job["lines"]
                ]
                values = json_lines(lines, job["first"])
                packed += map(_pack, from_objects(values, layout, check=False))
            else:
                doc.parameters = self._next_part(job, layout, packed)
        except UsageError as error:
            doc.parameters = {"misfit": describe(error)}
        except Exception as error:
            is_remote = "location" in job and bool(Location(*job["location"]).url)
            doc.parameters = {"broken": explain(error, job.get("type", "jsonl"), is_remote)}
        doc.blob = msgpack.Packer().pack_array_header(len(packed)) + b"".join(packed)

    def _next_part(
        self, job: dict[str, Any], layout: Layout, packed: list[bytes]
    ) -> dict[str, Any]:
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

    def _start(self, job: dict[str, Any], file: IO[bytes], layout: Layout) -> Iterator[Record]:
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


def _pack(record: Record) -> bytes:
    try:
        return codec.dumps(record)
    except (TypeError, ValueError) as error:
        reason = UNDECODABLE if isinstance(error, UnicodeError) else str(error)
        return codec.dumps(Record(record.line, reason))
