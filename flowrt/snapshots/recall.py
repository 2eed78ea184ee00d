"""The executor that a rebuild puts ahead of an encoder."""

import numpy as np

from flowrt.document import Document
from flowrt.executor import Executor, content_digest, leaves

# In a document's parameters: the vectors that it had, by digest.
STORED_VECTORS = "stored_vectors"


class Recall(Executor):
    """Gives a chunk its old vector, if the encoder with this fingerprint made it."""

    heavy = False

    def __init__(self, fingerprint: str) -> None:
        self.fingerprint = fingerprint

    def process(self, doc: Document) -> None:
        stored: dict[bytes, bytes] = doc.parameters.get(STORED_VECTORS, {})
        used = set()
        for chunk in leaves(doc) if stored else ():
            digest = content_digest(chunk, self.fingerprint)
            if chunk.embedding is None and digest in stored:
                chunk.embedding, chunk.digest = np.frombuffer(stored[digest], np.float32), digest
                used.add(digest)
        for digest in used:
            del stored[digest]
