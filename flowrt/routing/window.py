"""Credits: how much one stream of requests may have in flight."""

from dataclasses import dataclass


@dataclass
class Window:
    max_requests: int
    max_bytes: int
    requests: int = 0
    bytes: int = 0

    def admits(self, size: int = 0) -> bool:
        """A request larger than the whole budget passes alone."""
        if not self.requests:
            return True
        return self.requests < self.max_requests and self.bytes + size <= self.max_bytes

    def take(self, size: int) -> None:
        self.requests += 1
        self.bytes += size

    def release(self, size: int) -> None:
        self.requests -= 1
        self.bytes -= size
