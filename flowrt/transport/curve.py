"""Connections between hosts: TCP, with CURVE keys that are made for one listener."""

import contextlib
import hmac
import threading
from dataclasses import dataclass, field

import zmq
from zmq.utils import z85

# A connection ends once the other host has acknowledged nothing for this long. The kernel does
# the asking, because ZeroMQ's own heartbeats also give up on a paused peer or a long message.
SILENCE_SECONDS = 20
_HANDSHAKE_SECONDS = 5
_ZAP_ADDRESS = "inproc://zeromq.zap.01"
_ENDINGS = zmq.EVENT_DISCONNECTED | zmq.EVENT_CLOSED


@dataclass(frozen=True)
class Ticket:
    """All that a peer needs to connect."""

    address: str
    server_key: bytes = field(repr=False)
    secret_key: bytes = field(repr=False)


def listen(socket: zmq.Socket[bytes], host: str) -> Ticket:
    """Bind to a free port, and admit only the ticket's holders. Once for each context."""
    server_key, socket.curve_secretkey = zmq.curve_keypair()
    admitted, secret_key = zmq.curve_keypair()
    socket.curve_server = True
    # ZeroMQ holds whatever a peer sends until its key has been checked.
    socket.handshake_ivl = _HANDSHAKE_SECONDS * 1000
    # Without a handler, anyone who knew the server's public key would get in.
    handler = socket.context.socket(zmq.REP)
    handler.bind(_ZAP_ADDRESS)
    arguments = handler, z85.decode(admitted)
    threading.Thread(target=_admit, args=arguments, name="flowrt-zap", daemon=True).start()
    _watch_the_link(socket, host)
    socket.bind(f"tcp://[{host}]:*" if ":" in host else f"tcp://{host}:*")
    return Ticket(socket.getsockopt_string(zmq.LAST_ENDPOINT), server_key, secret_key)


def _admit(handler: zmq.Socket[bytes], admitted: bytes) -> None:
    # pyzmq's authenticator would log the keys.
    with handler, contextlib.suppress(zmq.ContextTerminated):
        while True:
            version, request, *_, key = handler.recv_multipart()
            status = b"200" if hmac.compare_digest(key, admitted) else b"400"
            handler.send_multipart([version, request, status, b"", b"", b""])


def connect(socket: zmq.Socket[bytes], ticket: Ticket) -> zmq.Socket[bytes]:
    """Returns a socket that becomes readable when the connection fails or ends.

    It is never made again, since messages that were under way would be missing unnoticed.
    """
    socket.curve_serverkey, socket.curve_secretkey = ticket.server_key, ticket.secret_key
    socket.curve_publickey = zmq.curve_public(ticket.secret_key)
    socket.reconnect_ivl = -1
    socket.connect_timeout = SILENCE_SECONDS * 1000
    _watch_the_link(socket, ticket.address)
    ended = socket.get_monitor_socket(_ENDINGS)
    socket.connect(ticket.address)
    return ended


def _watch_the_link(socket: zmq.Socket[bytes], place: str) -> None:
    socket.ipv6 = place.count(":") > 2 or "::" in place
    socket.tcp_keepalive = 1
    socket.tcp_keepalive_idle = socket.tcp_keepalive_intvl = SILENCE_SECONDS // 4
    socket.tcp_keepalive_cnt = 3
    socket.tcp_maxrt = SILENCE_SECONDS * 1000
