from collections import deque
from pathlib import Path

from overhead_load import TEXT, VECTOR, read, report

from flowrt import Document, Flow


def send(count, request_size):
    docs = (Document(id=str(number), text=TEXT, embedding=VECTOR) for number in range(count))
    ((received, last),) = deque(enumerate(flow.map(docs, request_size), 1), maxlen=1)
    read(last.text, last.embedding)
    return received


with Flow.load(Path(__file__).with_name("overhead.yml")) as flow:
    report(send)
