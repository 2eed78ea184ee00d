"""The whole wire: a MessagePack header, and large columns as frames of their own.

A header is a list that starts with the message's kind:

    worker -> gateway   HELLO | READY | ALIVE wait | FATAL message exit_status
                        DONE task seconds embedded [[done, {row: outcome}], ...] + batches
                        RAISED task outcome
    gateway -> worker   SETUP setup | TASK task call + batches | STOP
"""

from collections.abc import Sequence
from typing import Any

from flowrt import codec
from flowrt.batch import Batch

HELLO, SETUP, READY, TASK, ALIVE, DONE, RAISED, FATAL, STOP = range(9)

# Below this size a copy into the header is cheaper than a frame.
_OWN_FRAME = 32 << 10


def encode(header: Sequence[Any], batches: Sequence[Batch | None] = ()) -> list[codec.Buffer]:
    frames: list[codec.Buffer] = [b""]
    frames[0] = codec.dumps([header, [batch and _flatten(batch, frames) for batch in batches]])
    return frames


def decode(frames: Sequence[codec.Buffer]) -> tuple[list[Any], list[Any]]:
    header, batches = codec.loads(frames[0])
    return header, [batch and _rebuild(batch, frames) for batch in batches]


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
    if len(frames) > 1:
        for name, data in columns.items():
            if type(data) is int:
                columns[name] = frames[data]
    for name, child in children.items():
        children[name] = _rebuild(child, frames)
    return Batch(size, columns, children)
