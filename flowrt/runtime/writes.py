"""Writes, one by one and as columns, and how each ended."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import MISSING, dataclass, field, fields, replace
from itertools import chain, compress, count, repeat
from operator import attrgetter, ne
from typing import Any, Literal, NamedTuple

from flowrt.batch import Batch, columns_of
from flowrt.document import FIELDS, MUTABLE, REDO, Document, Key, Outcome
from flowrt.errors import FlowrtError, suggest

Status = Literal["indexed", "unchanged", "dropped", "deleted", "absent", "failed", "known"]

# What a field of the wrong type, or a value that cannot be stored, raises.
BAD_VALUE = (TypeError, ValueError, AttributeError)


@dataclass(slots=True)
class Write:
    doc: Document
    # `forget` only clears the key's dead letter.
    action: Literal["index", "delete", "forget"] = "index"
    # The input that the document belongs to, and its place there, such as `notes.jsonl:12`.
    input: str = ""
    origin: str = ""
    # Set when the source could not read the document. It becomes a dead letter.
    unreadable: Outcome | None = None
    # The state of the file that it was read from and, for a record, that file's id.
    stamp: bytes = b""
    file: str = ""
    # For a write that depends on what its key holds, such as a partial update.
    decide: Decide | None = None


def afresh(write: Write, run: bytes) -> Write:
    """The same write, which no pod's cache and no sink's receipt from another run may answer."""
    return replace(write, doc=write.doc.copy(parameters=write.doc.parameters | {REDO: run}))


# The fields of a Write beside its document.
_NOTES = {each.name: each.default for each in fields(Write) if each.default is not MISSING}
# `content` is the document's hash, which `Writer.prepared` adds.
_DEFAULTS = FIELDS | _NOTES | {"content": b""}


class Writes:
    """A list of values for each field of Write and of Document. A field at its default has none.

    A row is made into objects only where it needs a decision of its own.
    """

    def __init__(self, size: int, columns: dict[str, list[Any]]) -> None:
        self.size, self.columns = size, columns

    @classmethod
    def of(cls, writes: Sequence[Write]) -> Writes:
        columns = columns_of([write.doc for write in writes])
        if unknown := sorted(columns.keys() - FIELDS.keys()):
            if len(writes) > 1:
                return cls.joined([cls.of([write]) for write in writes])
            reason = f"a Document has no field `{unknown[0]}`. {suggest(unknown[0], FIELDS)}"
            doc, unreadable = writes[0].doc.copy(), Outcome("failed", reason, "gateway")
            return cls.of([replace(writes[0], doc=doc, unreadable=unreadable)])
        for name, default in _NOTES.items():
            if (values := list(map(attrgetter(name), writes))).count(default) < len(writes):
                columns[name] = values
        return cls(len(writes), columns)

    @classmethod
    def joined(cls, parts: Sequence[Writes]) -> Writes:
        names = set[str]().union(*(part.columns for part in parts))
        columns = {name: list(chain(*(part.column(name) for part in parts))) for name in names}
        return cls(sum(part.size for part in parts), columns)

    def detach(self) -> None:
        """Copy all that its owner could still change, so that what was hashed gets stored."""
        for name in self.columns.keys() & {*MUTABLE, "blob", "embedding"}:
            values = self.columns[name]
            if name == "blob" and {bytes, type(None)}.issuperset(map(type, values)):
                continue
            try:
                self.columns[name] = _copies(name, values)
            except BAD_VALUE:
                for row, value in enumerate(values):
                    # One that cannot be packed fails its document, when that is sent.
                    with contextlib.suppress(*BAD_VALUE):
                        [values[row]] = _copies(name, [value])

    def take(self, rows: Sequence[int]) -> Writes:
        taken = {name: list(map(each.__getitem__, rows)) for name, each in self.columns.items()}
        return Writes(len(rows), taken)

    def column(self, name: str) -> list[Any]:
        """Only to be read, since the rows may share one empty value."""
        return self.columns.get(name) or [_DEFAULTS[name]] * self.size

    def keys(self) -> list[Key]:
        return list(zip(self.column("collection"), self.column("id")))

    def rows_with(self, name: str) -> Iterator[int]:
        """Those whose field is not at its default."""
        return compress(count(), map(ne, self.columns.get(name, ()), repeat(_DEFAULTS[name])))

    def get(self, name: str, row: int) -> Any:
        return self.columns[name][row] if name in self.columns else _DEFAULTS[name]

    def set(self, name: str, row: int, value: Any) -> None:
        if name not in self.columns:
            self.columns[name] = self.column(name)
        self.columns[name][row] = value

    def document_columns(self) -> dict[str, list[Any]]:
        return {name: values for name, values in self.columns.items() if name in FIELDS}

    def document(self, row: int) -> Document:
        return Document(**{name: each[row] for name, each in self.document_columns().items()})

    def set_document(self, row: int, doc: Document) -> None:
        for name in FIELDS.keys() & {*self.columns, *vars(doc)}:
            self.set(name, row, getattr(doc, name))


def _copies(name: str, values: list[Any]) -> list[Any]:
    return Batch.of_columns(len(values), {name: values}).column(name)


class Result(NamedTuple):
    """`known` is a permanent failure of an earlier run, which was not tried again."""

    status: Status
    pod: str = ""
    error: str = ""
    # Whether the key had a live document before this write.
    existed: bool = False
    # Whether the key's write before this one had failed too.
    again: bool = False


CREATED, UPDATED = Result("indexed"), Result("indexed", existed=True)
UNCHANGED, ABSENT = Result("unchanged", existed=True), Result("absent")

# Called in the writer's thread when a write's turn comes, with its document and what its key holds:
# a published version, 0 for nothing, or the document of a write that goes just ahead of it. Gives
# the document to write, a result that ends the write untried, or None to wait for a version.
Decide = Callable[[Document, int | Document], Document | Result | None]


@dataclass(eq=False)
class Submission:
    """Writes that are answered together, once each is durable or has failed.

    With `error` set, the run has stopped, and results that are None were not applied.
    """

    writes: Writes
    on_done: Callable[[Submission], None]
    # Process even what is unchanged, or failed for good.
    redo: bool = False
    # If set, no call to `process` takes more of these writes, or any other with them.
    batch_size: int = 0
    error: FlowrtError | None = None
    results: list[Result | None] = field(init=False)
    # How many writes have no result yet.
    left: int = field(init=False)

    def __post_init__(self) -> None:
        self.left = self.writes.size
        self.results = [None] * self.left
