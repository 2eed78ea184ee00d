"""A write, and how it ended."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from flowrt.document import REDO, Document, Outcome

Status = Literal["indexed", "unchanged", "dropped", "deleted", "absent", "failed", "known"]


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
    # Called in the writer's thread when the write's turn comes, with the key's live version or 0.
    # It gives the document to write under that key, or a result that ends the write untried.
    decide: "Callable[[int], Document | Result] | None" = None


def afresh(write: Write, run: bytes) -> Write:
    """The same write, which no pod's cache and no sink's receipt from another run may answer."""
    return replace(write, doc=write.doc.copy(parameters=write.doc.parameters | {REDO: run}))


class Result(NamedTuple):
    """`known` is a permanent failure of an earlier run, which was not tried again."""

    status: Status
    pod: str = ""
    error: str = ""
    # Whether the key had a live document before this write.
    existed: bool = False
    # Whether the key's write before this one had failed too.
    again: bool = False
