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
from flowrt.transport.mailbox import Mailbox, Offer

# Plain integers, because arithmetic on pyzmq's enums costs more than a small send.
_MORE, _NOW = int(zmq.SNDMORE), int(zmq.DONTWAIT)
# The compiled methods, without the Python wrapper that only adds draft options.
_send = zmq.backend.Socket.send
_recv: Any = zmq.backend.Socket.recv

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

    def _send(
        self, header: Sequence[Any], batches: Sequence[Batch | None], mailbox: Mailbox | None
    ) -> None:
        head, *columns = frames.encode(header, batches, mailbox)
        if not columns:
            _send(self.socket, head)
            return
        _send(self.socket, head, _MORE)
        for left, column in enumerate(columns, 1 - len(columns)):
            _send(self.socket, column, _MORE if left else 0, copy=False)

    def _receive(self, mailbox: Mailbox | None) -> Message:
        frame = _recv(self.socket, 0, False)
        parts = [memoryview(frame)]
        while frame.more:
            frame = _recv(self.socket, 0, False)
            parts.append(memoryview(frame))
        return frames.decode(parts, mailbox)

    def close(self) -> None:
        self.socket.close()
        self._context.term()


class GatewayEnd(_End):
    def __init__(self, address: str) -> None:
        super().__init__(zmq.ROUTER, linger_ms=0)
        self.socket.router_mandatory = True
        self.socket.bind(address)
        self._mailboxes: dict[int, Mailbox] = {}

    def offer_mailbox(self, worker: int) -> Offer | None:
        self.forget(worker)
        if not (created := Mailbox.create()):
            return None
        self._mailboxes[worker], offer = created
        return offer

    def forget(self, worker: int) -> None:
        if mailbox := self._mailboxes.pop(worker, None):
            mailbox.withdraw_offer()

    def close(self) -> None:
        for worker in list(self._mailboxes):
            self.forget(worker)
        super().close()

    def send(self, worker: int, header: Sequence[Any], batches: Sequence[Batch] = ()) -> bool:
        """False if the worker's connection is gone."""
        try:
            _send(self.socket, b"%d" % worker, _MORE | _NOW)
        except zmq.ZMQError as error:
            if error.errno != zmq.EHOSTUNREACH:
                raise
            return False
        self._send(header, batches, self._mailboxes.get(worker))
        return True

    def receive(self) -> tuple[int, Message | frames.DamagedMessageError]:
        """The next message and its sender. Poll first: this waits for one."""
        worker = int(_recv(self.socket))
        try:
            message = self._receive(self._mailboxes.get(worker))
            frames.require_from_worker(message[0])
        except frames.DamagedMessageError as error:
            return worker, error
        return worker, message


class WorkerEnd(_End):
    def __init__(self, address: str | curve.Ticket, worker: int) -> None:
        super().__init__(zmq.DEALER, linger_ms=1000)
        # Every start has a new id, so a late reply from a replaced worker is recognised.
        self.socket.routing_id = b"%d" % worker
        self.is_local = isinstance(address, str)
        self._mailbox: Mailbox | None = None
        if isinstance(address, str):
            self.socket.connect(address)
        else:
            ended = curve.connect(self.socket, address)
            threading.Thread(target=_exit_on, args=[ended], daemon=True).start()

    def accept_mailbox(self, offer: Offer) -> None:
        self._mailbox = Mailbox.accept(offer)

    def send(self, header: Sequence[Any], batches: Sequence[Batch | None] = ()) -> None:
        # A sign of life leaves the mailbox here, for the reply that is to come.
        self._send(header, batches, None if header[0] == frames.ALIVE else self._mailbox)

    def receive(self) -> Message:
        return self._receive(self._mailbox)


def _exit_on(ended: zmq.Socket[bytes]) -> None:
    """The gateway then hears of it through the launcher, and sends the tasks elsewhere."""
    with ended, contextlib.suppress(zmq.ContextTerminated):
        ended.recv()
        os._exit(CUT_OFF)
