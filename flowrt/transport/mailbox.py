"""Memory that a gateway shares with one worker on its host, for the large columns of a message.

A socket costs several times as much per byte. The two ends take turns: a message hands the
mailbox over, and its receiver copies the columns out at once. So no lock is needed, and a
sender that must wait for its turn, or has too much to send, uses the socket as any remote one does.
"""

import contextlib
import mmap
import os
from collections.abc import Sequence
from typing import NamedTuple, Self

from flowrt.codec import Buffer

CAPACITY = 2 << 20


class Offer(NamedTuple):
    """Where a worker finds its mailbox, and how it knows that file from any other."""

    path: str
    device: int
    inode: int


class Mailbox:
    def __init__(self, descriptor: int, is_mine: bool) -> None:
        self._memory = memoryview(mmap.mmap(descriptor, CAPACITY))
        self.is_mine = is_mine
        self._offered: int | None = None

    @classmethod
    def create(cls) -> tuple[Self, Offer] | None:
        """The gateway's end, which waits for its turn. None where the system has no such memory."""
        # Only Linux has it, and not in a Python that was built for an old glibc, such as conda's.
        if not hasattr(os, "memfd_create"):
            return None
        with contextlib.suppress(OSError), contextlib.ExitStack() as on_failure:
            # It has no name to leave behind, and takes memory only where it is written.
            descriptor = os.memfd_create("flowrt-mailbox")
            on_failure.callback(os.close, descriptor)
            os.ftruncate(descriptor, CAPACITY)
            path, file = f"/proc/{os.readlink('/proc/self')}/fd/{descriptor}", os.fstat(descriptor)
            mailbox = cls(descriptor, is_mine=False)
            mailbox._offered = descriptor
            on_failure.pop_all()
            return mailbox, Offer(path, file.st_dev, file.st_ino)
        return None

    @classmethod
    def accept(cls, offer: Offer) -> Self | None:
        """The worker's end, which has the first turn. None if it is out of reach."""
        with contextlib.suppress(OSError), open(offer.path, "r+b", buffering=0) as file:
            found = os.fstat(file.fileno())
            if (found.st_dev, found.st_ino) == (offer.device, offer.inode):
                return cls(file.fileno(), is_mine=True)
        return None

    def hand_over(self, columns: Sequence[Buffer]) -> list[int]:
        """Write as many of the first columns as fit, and return where each ends."""
        self.is_mine = False
        start, ends = 0, []
        for column in columns:
            if (end := start + len(column)) > CAPACITY:
                break
            self._memory[start:end] = column
            ends.append(start := end)
        return ends

    def take_over(self, ends: Sequence[int]) -> list[Buffer]:
        """Copies of what the other end wrote."""
        if self._offered is not None:
            self.withdraw_offer()
        self.is_mine = True
        start = 0
        columns: list[Buffer] = []
        for end in ends:
            if not start < end <= CAPACITY:
                raise ValueError("a column lies outside the mailbox")
            columns.append(self._memory[start:end].tobytes())
            start = end
        return columns

    def withdraw_offer(self) -> None:
        if self._offered is not None:
            os.close(self._offered)
            self._offered = None
