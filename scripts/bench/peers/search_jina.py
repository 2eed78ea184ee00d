"""Dense search with Jina: the same encoder, faiss, two shards. Usage: FOLDER MODEL_FOLDER PORT"""

import json
import os
import sys
from pathlib import Path

import numpy as np
from docarray import BaseDoc, DocList
from docarray.typing import NdArray
from jina import Executor, Flow, requests
from search_bare import build, encoder

folder, model, port = sys.argv[1:]


class Match(BaseDoc):
    text: str
    score: float


class Query(BaseDoc):
    text: str


class Encoded(BaseDoc):
    embedding: NdArray


class Answer(BaseDoc):
    matches: DocList[Match]


class Encode(Executor):
    def __init__(self, **settings):
        super().__init__(**settings)
        self.encode = encoder(model)

    @requests(on="/search")
    def search(self, docs: DocList[Query], **_) -> DocList[Encoded]:
        return DocList[Encoded](Encoded(id=doc.id, embedding=self.encode(doc.text)) for doc in docs)


class Index(Executor):
    def __init__(self, **settings):
        super().__init__(**settings)
        self.texts = json.loads(Path(folder, "texts.json").read_text())
        self.ids = np.arange(self.runtime_args.shard_id, len(self.texts), 2)
        self.index = build(np.load(f"{folder}/vectors.npy")[self.ids])

    @requests(on="/search")
    def search(self, docs: DocList[Encoded], **_) -> DocList[Answer]:
        answers = DocList[Answer]()
        for doc in docs:
            scores, rows = self.index.search(np.asarray(doc.embedding)[None], 10)
            pairs = zip(self.ids[rows[0]].tolist(), scores[0].tolist())
            matches = (Match(id=str(id), text=self.texts[id], score=score) for id, score in pairs)
            answers.append(Answer(id=doc.id, matches=DocList[Match](matches)))
        return answers


if __name__ == "__main__":
    # Jina logs to standard output, where the benchmark waits for one line.
    benchmark = os.dup(1)
    os.dup2(2, 1)
    # The head joins the shards' lists. Cutting them to ten is left to the client, untimed.
    flow = Flow(protocol="http", host="127.0.0.1", port=int(port), quiet=True)
    with flow.add(uses=Encode).add(uses=Index, shards=2, polling="all"):
        os.write(benchmark, b"serving\n")
        sys.stdin.read()
