"""Executors that stand in for a model in tests."""

import re
import zlib

import numpy as np

from flowrt import Document, Encoder, Executor


class Sentences(Executor):
    def process(self, doc):
        if doc.embedding is None:
            doc.chunks = [
                Document(text=found[0], tags={"start": found.start(), "end": found.end()})
                for found in re.finditer(r"[^.\s][^.]*\.?", doc.text)
            ]


class HashEncoder(Encoder):
    """A bag of words, each with a random direction. It appends every text it reads to `log`."""

    reads_tags = False
    tuning = frozenset({"log"})

    def __init__(self, width: int = 32, seed: int = 0, log: str = ""):
        self.width, self.seed, self.log = width, seed, log

    def encode(self, docs, queries):
        if self.log:
            with open(self.log, "a") as file:
                file.write("".join(f"{doc.text!r}\n" for doc in docs))
        return [hash_vector(doc.text, self.width, self.seed) for doc in docs]


def hash_vector(text, width=32, seed=0):
    words = re.findall(r"\w+", text.lower()) or [""]
    generators = (np.random.default_rng([seed, zlib.crc32(word.encode())]) for word in words)
    vector = sum(generator.standard_normal(width) for generator in generators)
    return (vector / np.linalg.norm(vector)).astype(np.float32)
