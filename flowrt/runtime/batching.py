"""Cut a task's documents, or its chunks, into executor calls."""

import math
from collections.abc import Awaitable, Callable
from typing import NamedTuple

from flowrt.document import Document, weigh

# Handles the items of one call.
Job = Callable[[list[Document]], Awaitable[None]]


class Limits(NamedTuple):
    """The most that one call takes. An item that passes a limit by itself goes alone."""

    items: int
    tokens: int | None = None
    bytes: int | None = None


def cut(
    items: list[Document], limits: Limits, count_tokens: Callable[[Document], int], by_length: bool
) -> list[list[Document]]:
    if by_length:
        items = sorted(items, key=lambda item: len(item.text), reverse=True)
    if not (limits.tokens or limits.bytes):
        return [items[at : at + limits.items] for at in range(0, len(items), limits.items)]
    calls: list[list[Document]] = []
    places = tokens_left = bytes_left = 0.0
    for item in items:
        tokens = count_tokens(item) if limits.tokens else 0
        size = weigh(item) if limits.bytes else 0
        if not places or tokens > tokens_left or size > bytes_left:
            calls.append([])
            places, tokens_left, bytes_left = (limit or math.inf for limit in limits)
        calls[-1].append(item)
        places, tokens_left, bytes_left = places - 1, tokens_left - tokens, bytes_left - size
    return calls
