"""A question and its answer between two hosts, as bytes over CURVE."""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import zmq

from flowrt.errors import FatalError
from flowrt.transport import curve

# Answering may mean asking back, so no question may have to wait for a thread.
_MAX_THREADS = 4096
_ANSWERS = "inproc://answers"

_Socket = zmq.Socket[bytes]


class Unreachable(FatalError):
    """The connection ended before the answer came."""


def serve(answer: Callable[[bytes], bytes], host: str) -> curve.Ticket:
    """Answers until this process ends. `answer` runs in many threads, and must not raise."""
    context = zmq.Context()
    router, answered, answering = (context.socket(k) for k in (zmq.ROUTER, zmq.PULL, zmq.PUSH))
    router.linger = answered.linger = answering.linger = 0
    ticket = curve.listen(router, host)
    answered.bind(_ANSWERS)
    answering.connect(_ANSWERS)
    threads, lock = ThreadPoolExecutor(_MAX_THREADS, "flowrt-answer"), threading.Lock()

    def reply(peer: bytes, question: bytes) -> None:
        made = answer(question)
        with lock:
            answering.send_multipart([peer, made], copy=False)

    def relay() -> None:
        while True:
            for ready in zmq.select([router, answered], [], [])[0]:
                if ready is router:
                    threads.submit(reply, *router.recv_multipart())
                else:
                    router.send_multipart(answered.recv_multipart(copy=False), copy=False)

    threading.Thread(target=relay, name="flowrt-calls", daemon=True).start()
    return ticket


class Line:
    """Safe to share between threads. A call waits for as long as the other host is there."""

    def __init__(self, ticket: curve.Ticket, name: str) -> None:
        self.name, self._ticket = name, ticket
        self._idle: list[tuple[_Socket, _Socket]] = []

    def call(self, question: bytes) -> bytes:
        socket, ended = self._take()
        try:
            poller = zmq.Poller()
            poller.register(ended, zmq.POLLIN)
            poller.register(socket, zmq.POLLOUT)
            if socket in dict(poller.poll()):
                socket.send(question, zmq.DONTWAIT)
                poller.modify(socket, zmq.POLLIN)
                poller.poll()
            answer = socket.recv(zmq.DONTWAIT)
        except BaseException as error:
            _close(socket, ended)
            if isinstance(error, zmq.Again):
                raise Unreachable(f"the connection to {self.name} has ended") from None
            raise
        self._idle.append((socket, ended))
        return answer

    def _take(self) -> tuple[_Socket, _Socket]:
        while True:
            try:
                socket, ended = self._idle.pop()
            except IndexError:
                socket = zmq.Context.instance().socket(zmq.DEALER)
                socket.setsockopt(zmq.LINGER, 0)
                return socket, curve.connect(socket, self._ticket)
            if not ended.poll(0):
                return socket, ended
            _close(socket, ended)


def _close(socket: _Socket, ended: _Socket) -> None:
    socket.disable_monitor()
    socket.close()
    ended.close(0)
