from docarray import BaseDoc, DocList
from docarray.typing import NdArray
from jina import Client, Executor, Flow, requests
from overhead_load import TEXT, VECTOR, read, report


class Doc(BaseDoc):
    text: str
    embedding: NdArray


class Read(Executor):
    @requests
    def process(self, docs: DocList[Doc], **_) -> DocList[Doc]:
        for doc in docs:
            read(doc.text, doc.embedding)
        return docs


def send(count, request_size):
    docs = (Doc(id=str(number), text=TEXT, embedding=VECTOR) for number in range(count))
    replies = client.post("/", docs, request_size=request_size, return_type=DocList[Doc])
    read(replies[-1].text, replies[-1].embedding)
    return len(replies)


with Flow(host="127.0.0.1", quiet=True).add(uses=Read).add(uses=Read).add(uses=Read) as flow:
    client = Client(host="127.0.0.1", port=flow.port)
    report(send)
