"""What workers print: logged line by line, with the last lines kept to explain a crash."""

import logging
from collections import deque

log = logging.getLogger("flowrt.worker")

_TAIL_LINES = 20
_MAX_LINE = 10_000


class WorkerLog:
    def __init__(self, name: str) -> None:
        self.name = name
        self._partial = b""
        self._tail: deque[str] = deque(maxlen=_TAIL_LINES)

    def feed(self, data: bytes) -> None:
        *lines, self._partial = (self._partial + data).split(b"\n")
        if len(self._partial) > _MAX_LINE:
            lines.append(self._partial)
            self._partial = b""
        # A progress bar redraws its line after a carriage return; only the last state counts.
        texts = [line.rstrip(b"\r").rpartition(b"\r")[2].decode(errors="replace") for line in lines]
        self._tail.extend(texts)
        if texts:
            # Warning is the level that Python shows when a program has not set up logging.
            log.warning("%s", "\n".join(f"[{self.name}] {text}" for text in texts))

    def finish(self) -> str:
        if self._partial:
            self.feed(b"\n")
        return "\n".join(self._tail)
