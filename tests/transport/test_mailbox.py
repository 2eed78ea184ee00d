import contextlib
import os
import random

import psutil
import pytest

from flowrt import Document, Flow
from flowrt.batch import Batch
from flowrt.transport import frames
from flowrt.transport.mailbox import CAPACITY, Mailbox
from flowrt.transport.sockets import GatewayEnd, WorkerEnd


def blobs(batches):
    return [batch.column("blob")[0] for batch in batches]


@pytest.mark.parametrize("in_reach", [True, False])
def test_messages_arrive_whole_whoever_has_the_mailbox(tmp_path_factory, in_reach):
    address, rng = f"ipc://{tmp_path_factory.mktemp('s')}/g", random.Random(1)
    with (
        contextlib.closing(GatewayEnd(address)) as gateway,
        contextlib.closing(WorkerEnd(address, 1)) as worker,
    ):
        offer = gateway.offer_mailbox(1)
        worker.accept_mailbox(offer if in_reach else offer._replace(inode=offer.inode + 1))
        worker.send([frames.READY])
        gateway.receive()
        down, up, received, done = [], [], [], [frames.DONE, 1, 0.0, False, []]
        ends = [
            (down, lambda batches: gateway.send(1, [frames.TASK], batches), worker.receive),
            (up, lambda batches: worker.send(done, batches), lambda: gateway.receive()[1]),
        ]
        for _ in range(120):
            unread, send, receive = rng.choice(ends)
            if unread and rng.random() < 0.7:
                received.append((unread.pop(0), receive()[1]))
                continue
            sizes = rng.choices([10, 5000, 90_000, CAPACITY - 9000], [5, 5, 5, 1], k=3)
            unread.append([rng.randbytes(size) for size in sizes])
            send([Batch.of([Document(blob=blob)]) for blob in unread[-1]])
        # Only now, so that a column which later messages wrote over would show.
        assert len(received) > 30
        assert all(blobs(batches) == sent for sent, batches in received)


def test_large_columns_leave_the_socket_only_in_the_senders_turn():
    theirs, offer = Mailbox.create()
    mine, batches = Mailbox.accept(offer), [Batch.of([Document(blob=bytes(100_000))])]
    [head] = frames.encode([frames.DONE], batches, mine)
    assert len(head) < 100
    assert len(frames.encode([frames.DONE], batches, mine)) == 2
    assert blobs(frames.decode([head], theirs)[1]) == [bytes(100_000)]
    assert len(frames.encode([frames.TASK], batches, theirs)) == 1


def test_a_forgotten_mailbox_leaves_no_file_open(tmp_path_factory):
    with contextlib.closing(GatewayEnd(f"ipc://{tmp_path_factory.mktemp('s')}/g")) as gateway:
        before = psutil.Process().num_fds()
        for worker in range(20):
            gateway.offer_mailbox(worker)
            gateway.forget(worker)
        assert psutil.Process().num_fds() <= before


def test_a_flow_runs_where_python_has_no_shared_memory(project, monkeypatch):
    monkeypatch.delattr(os, "memfd_create")
    (project.folder / "flip.py").write_text(
        "from flowrt import Executor\n"
        "class Flip(Executor):\n"
        "    def process(self, doc): doc.blob = doc.blob[::-1]\n"
    )
    (project.folder / "flip.yml").write_text("pods: [{uses: 'flip.py:Flip'}]")
    blob = random.Random(1).randbytes(100_000)
    with Flow.load(project.folder / "flip.yml") as flow:
        assert [doc.blob for doc in flow.map([Document(blob=blob)])] == [blob[::-1]]
