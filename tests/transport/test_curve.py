import contextlib
import subprocess
import sys
from dataclasses import astuple, replace

import pytest
import zmq

from flowrt.transport import calls, curve, frames
from flowrt.transport.sockets import CUT_OFF, GatewayEnd, WorkerEnd


@pytest.fixture
def gateway(tmp_path_factory):
    address = f"ipc://{tmp_path_factory.mktemp('s')}/g"
    with contextlib.closing(GatewayEnd(address)) as end:
        yield end, address, curve.listen(end.socket, "127.0.0.1")


def test_one_gateway_hears_local_workers_and_those_with_the_ticket(gateway):
    end, address, ticket = gateway
    for number, place in enumerate([address, ticket], 1):
        with contextlib.closing(WorkerEnd(place, number)) as worker:
            worker.send([frames.HELLO, True])
            assert end.socket.poll(30_000)
            assert end.receive() == (number, ([frames.HELLO, True], []))
            assert end.send(number, [frames.STOP])
            assert worker.receive() == ([frames.STOP], [])


@pytest.mark.parametrize("key", ["another", "none"])
def test_a_peer_without_the_key_is_refused(gateway, key):
    end, _, ticket = gateway
    with zmq.Context() as context, context.socket(zmq.DEALER) as peer:
        peer.linger = 0
        if key == "another":
            ended = curve.connect(peer, replace(ticket, secret_key=zmq.curve_keypair()[1]))
        else:
            ended = peer.get_monitor_socket(zmq.EVENT_DISCONNECTED)
            peer.connect(ticket.address)
        with ended:
            with contextlib.suppress(zmq.Again):
                peer.send(b"hello", zmq.DONTWAIT)
            assert ended.poll(30_000)
    assert not end.socket.poll(0)


def test_a_ticket_shows_no_key(gateway):
    ticket = gateway[2]
    assert repr(ticket) == f"Ticket(address={ticket.address!r})"


def test_a_worker_exits_when_its_connection_ends(tmp_path_factory):
    """Making it again would hide the loss of the messages that were under way."""
    script = (
        "import sys; from flowrt.transport import curve, sockets\n"
        "address, *keys = sys.stdin.read().split()\n"
        "end = sockets.WorkerEnd(curve.Ticket(address, *map(str.encode, keys)), 1)\n"
        "end.send([0]); end.receive()"
    )
    with subprocess.Popen([sys.executable, "-c", script], stdin=subprocess.PIPE) as worker:
        with contextlib.closing(GatewayEnd(f"ipc://{tmp_path_factory.mktemp('s')}/g")) as end:
            address, *keys = astuple(curve.listen(end.socket, "127.0.0.1"))
            worker.stdin.write(b" ".join([address.encode(), *keys]))
            worker.stdin.close()
            assert end.socket.poll(60_000)
        assert worker.wait(60) == CUT_OFF


def test_calls_may_ask_back_and_need_the_key():
    def countdown(question):
        return question[:1] + line.call(question[1:]) if question else b"!"

    ticket = calls.serve(countdown, "127.0.0.1")
    line = calls.Line(ticket, "the keeper")
    assert line.call(b"abcdefgh") == b"abcdefgh!"
    stranger = calls.Line(replace(ticket, secret_key=zmq.curve_keypair()[1]), "the keeper")
    with pytest.raises(calls.Unreachable, match="the keeper"):
        stranger.call(b"")
