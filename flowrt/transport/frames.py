"""The whole wire: a MessagePack header, and large columns as frames of their own.

A header is a list that starts with the message's kind:

    worker -> gateway   HELLO is_local | READY | ALIVE wait | FATAL message exit_status
                        DONE task seconds embedded [[done, {row: outcome}], ...] + batches
                        RAISED task outcome | BOOK budget seconds
    gateway -> worker   SETUP setup offer | TASK task call + batches | BOOKED wait | STOP

A message that hands over a mailbox also says which of its large columns lie in there.
"""

from collections.abc import Sequence
from typing import Any

from flowrt import codec
from flowrt.batch import Batch
from flowrt.transport.mailbox import Mailbox

HELLO, SETUP, READY, TASK, ALIVE, DONE, RAISED, FATAL, STOP, BOOK, BOOKED = range(11)
# The kind and length of each header that a worker sends.
_FROM_WORKERS = ((DONE, 5), (ALIVE, 2), (BOOK, 3), (RAISED, 3), (HELLO, 2), (READY, 1), (FATAL, 3))

# Below this size a copy into the header is cheaper than a frame.
_OWN_FRAME = 4 << 10


class DamagedMessageError(ValueError):
    """Frames that `encode` cannot have made."""


def encode(
    header: Sequence[Any], batches: Sequence[Batch | None] = (), mailbox: Mailbox | None = None
) -> list[codec.Buffer]:
    frames: list[codec.Buffer] = [b""]
    message = [header, [batch and _flatten(batch, frames) for batch in batches]]
    if mailbox and mailbox.is_mine:
        message.append(ends := mailbox.hand_over(frames[1:]))
        del frames[1 : 1 + len(ends)]
    frames[0] = codec.dumps(message)
    return frames


def decode(
    frames: Sequence[codec.Buffer], mailbox: Mailbox | None = None
) -> tuple[list[Any], list[Any]]:
    try:
        header, batches, *handed = codec.loads(frames[0])
        if handed:
            if not mailbox:
                raise ValueError("there is no mailbox")
            frames = [frames[0], *mailbox.take_over(*handed), *frames[1:]]
        for at, flat in enumerate(batches):
            if flat is not None:
                batches[at] = _rebuild(flat, frames)
        if type(header) is not list or type(batches) is not list:
            raise ValueError("its header is not a list")
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
        raise DamagedMessageError(f"a damaged message ({error})") from None
    return header, batches


def require_from_worker(header: list[Any]) -> None:
    if not header or (header[0], len(header)) not in _FROM_WORKERS:
        raise DamagedMessageError("a damaged message (no worker sends such a header)")


def _flatten(batch: Batch, frames: list[codec.Buffer]) -> list[Any]:
    columns: dict[str, Any] = batch.columns
    if batch.nbytes >= _OWN_FRAME:
        columns = dict(columns)
        for name, data in batch.columns.items():
            if len(data) >= _OWN_FRAME:
                columns[name] = len(frames)
                frames.append(data)
    children = {}
    for name, child in batch.children.items():
        children[name] = _flatten(child, frames)
    return [batch.size, columns, children]


def _rebuild(flat: list[Any], frames: Sequence[codec.Buffer]) -> Batch:
    size, columns, children = flat
    if type(size) is not int:
        raise ValueError("a batch has no size")
    for name, data in columns.items():
        if type(data) is not bytes:
            columns[name] = frames[data]
    for name, child in children.items():
        children[name] = _rebuild(child, frames)
    return Batch(size, columns, children)
