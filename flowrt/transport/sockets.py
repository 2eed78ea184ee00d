"""The two ends of the connection between a gateway and its workers."""

import contextlib
import os
import threading
from collections.abc import Sequence
from typing import Any

import zmq
import zmq.backend

from flowrt.batch import Batch
from flowrt.transport import curve, frames

# Plain integers, because arithmetic on pyzmq's enums costs more than a small send.
_MORE, _NOW = int(zmq.SNDMORE), int(zmq.DONTWAIT)
# The compiled method, without the Python wrapper that only adds draft options.
_send = zmq.backend.Socket.send

Message = tuple[list[Any], list[Any]]
# The exit status of a worker whose connection to another host has ended.
CUT_OFF = 121


class _End:
    def __init__(self, kind: int, linger_ms: int) -> None:
        self._context = zmq.Context()
        self.socket = self._context.socket(kind)
        self.socket.linger = linger_ms
        # Credits bound the traffic. A high-water mark could only block or drop.
        self.socket.hwm = 0

    def _send(self, header: Sequence[Any], batches: Sequence[Batch | None]) -> None:
        head, *columns = frames.encode(header, batches)
        _send(self.socket, head, _MORE if columns else 0)
        for left, column in enumerate(columns, 1 - len(columns)):
            _send(self.socket, column, _MORE if left else 0, copy=False)

    def _receive(self) -> Message:
        frame = self.socket.recv(copy=False)
        parts = [frame.buffer]
        while frame.more:
            frame = self.socket.recv(copy=False)
            parts.append(frame.buffer)
        return frames.decode(parts)

    def close(self) -> None:
        self.socket.close()
        self._context.term()


class GatewayEnd(_End):
    def __init__(self, address: str) -> None:
        super().__init__(zmq.ROUTER, linger_ms=0)
        self.socket.router_mandatory = True
        self.socket.bind(address)

    def send(self, worker: int, header: Sequence[Any], batches: Sequence[Batch] = ()) -> bool:
        """False if the worker's connection is gone."""
        try:
            _send(self.socket, b"%d" % worker, _MORE | _NOW)
        except zmq.ZMQError as error:
            if error.errno != zmq.EHOSTUNREACH:
                raise
            return False
        self._send(header, batches)
        return True

    def receive(self) -> tuple[int, Message] | None:
        """The next message and its sender, without waiting."""
        try:
            worker = int(self.socket.recv(_NOW))
        except zmq.Again:
            return None
        return worker, self._receive()


class WorkerEnd(_End):
    def __init__(self, address: str | curve.Ticket, worker: int) -> None:
        super().__init__(zmq.DEALER, linger_ms=1000)
        # Every start has a new id, so a late reply from a replaced worker is recognised.
        self.socket.routing_id = b"%d" % worker
        if isinstance(address, str):
            self.socket.connect(address)
        else:
            ended = curve.connect(self.socket, address)
            threading.Thread(target=_exit_on, args=[ended], daemon=True).start()

    def send(self, header: Sequence[Any], batches: Sequence[Batch | None] = ()) -> None:
        self._send(header, batches)

    def receive(self) -> Message:
        return self._receive()


def _exit_on(ended: zmq.Socket[bytes]) -> None:
    """The gateway then hears of it through the launcher, and sends the tasks elsewhere."""
    with ended, contextlib.suppress(zmq.ContextTerminated):
        ended.recv()
        os._exit(CUT_OFF)
