"""The limit: pyzmq and MessagePack columns through one hub, with no other duty."""

import multiprocessing
import tempfile

import msgpack
import numpy as np
import zmq
from overhead_load import TEXT, VECTOR, read, report

PODS, WINDOW = 3, 32


def pod(address, number):
    socket = zmq.Context().socket(zmq.DEALER)
    socket.routing_id = bytes([number + 1])
    socket.connect(address)
    socket.send(b"")
    while True:
        columns, vectors = socket.recv_multipart()
        ids, texts = msgpack.unpackb(columns)
        for text, vector in zip(texts, np.frombuffer(vectors, np.float32).reshape(len(ids), -1)):
            read(text, vector)
        socket.send_multipart([msgpack.packb([ids, texts]), vectors], copy=False)


def send(count, request_size):
    sent = received = flying = 0
    while received < count:
        while sent < count and flying < WINDOW:
            ids = [str(number) for number in range(sent, min(count, sent + request_size))]
            columns = msgpack.packb([ids, [TEXT] * len(ids)])
            hub.send_multipart([b"\1", columns, np.array([VECTOR] * len(ids))], copy=False)
            sent, flying = sent + len(ids), flying + 1
        sender, *frames = hub.recv_multipart(copy=False)
        if sender.bytes[0] < PODS:
            hub.send_multipart([bytes([sender.bytes[0] + 1]), *frames], copy=False)
        else:
            received, flying = received + len(msgpack.unpackb(frames[0].buffer)[0]), flying - 1
    return received


with tempfile.TemporaryDirectory() as folder:
    address = f"ipc://{folder}/hub"
    for number in range(PODS):
        context = multiprocessing.get_context("fork")
        context.Process(target=pod, args=(address, number), daemon=True).start()
    hub = zmq.Context().socket(zmq.ROUTER)
    hub.bind(address)
    for _ in range(PODS):
        hub.recv_multipart()
    report(send)
