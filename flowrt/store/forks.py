"""Descriptors whose closing means something, and that a forked child therefore must not keep.

A user's script may fork, say for a process pool. A child that held the writer's lock, or the
line to the fork server, would keep them alive after the gateway has gone.
"""

import os

_private: set[int] = set()


def keep_private(descriptor: int) -> int:
    _private.add(descriptor)
    return descriptor


def release(descriptor: int) -> int:
    """Call it just before closing a private descriptor."""
    _private.discard(descriptor)
    return descriptor


def _let_go() -> None:
    # The numbers stay taken, so an object that closes its own later hits no other file.
    with open(os.devnull, "r+b") as nothing:
        while _private:
            os.dup2(nothing.fileno(), _private.pop(), inheritable=False)


os.register_at_fork(after_in_child=_let_go)
