"""For the manual's examples: the models' executors without their models, and assumed names."""

import pathlib
import sqlite3
import sys

import numpy as np

from flowrt import Document, Encoder, Executor, Flow, testing  # noqa: F401

sys.path.append(str(pathlib.Path(__file__).parent))
import pods


class TextSegmenter(pods.Sentences):
    def __init__(self, model: str): ...


class TextEncoder(pods.HashEncoder):
    def __init__(self, model: str):
        super().__init__(seed=len(model))


class ImageEncoder(Encoder):
    def __init__(self, model: str, size: int | None = None): ...

    def accepts(self, doc):
        return doc.blob is not None

    def encode(self, docs, queries):
        return [np.mean(doc.blob, axis=(0, 1)) + 1 for doc in docs]


class MyStore(Executor):
    def __init__(self, path=":memory:"):
        self.path = path

    def open(self, context):
        self.db = sqlite3.connect(self.path)
        self.db.execute("CREATE TABLE IF NOT EXISTS docs (id PRIMARY KEY, text)")

    def index(self, docs):
        self.db.executemany("REPLACE INTO docs VALUES (?, ?)", [(d.id, d.text) for d in docs])

    def delete(self, ids):
        self.db.executemany("DELETE FROM docs WHERE id = ?", zip(ids))

    def commit(self):
        self.db.commit()


docs, tmp_path = [Document(text="Oak.")], pathlib.Path()
