from pathlib import Path

from overhead_load import TEXT, VECTOR, read, report

from flowrt import Document, Flow


def send(count, request_size):
    docs = (Document(id=str(number), text=TEXT, embedding=VECTOR) for number in range(count))
    received = 0
    for doc in flow.map(docs, request_size):
        received += 1
    read(doc.text, doc.embedding)
    return received


with Flow.load(Path(__file__).with_name("overhead.yml")) as flow:
    report(send)
