"""Real sentences and their vectors for the search benchmarks, encoded once and cached.

usage: search_data.py DATA
"""

import re
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np
from harness import CACHE, reuters

from flowrt import Context, Document
from flowrt_executors.text_encoder import TextEncoder

CHUNKS, QUERIES = 100_000, 1000
FOLDER = CACHE / "search"
_PIECE = 2000


class Corpus(NamedTuple):
    texts: list[str]
    vectors: np.ndarray
    # Headlines, all different. Only the first QUERIES have vectors.
    queries: list[str]
    query_vectors: np.ndarray


def load(data: Path) -> Corpus:
    articles = reuters(data)
    sentences = (
        " ".join(sentence.split())
        for article in articles
        for sentence in re.split(r"(?<=[.!?])\s+|\n {4}", article["text"])
    )
    texts = list(dict.fromkeys(each[:300] for each in sentences if len(each) >= 20))[:CHUNKS]
    assert len(texts) == CHUNKS, len(texts)
    titles = sorted({each["title"].lower() for each in articles if each["title"].strip()})
    queries = np.random.default_rng(0).permutation(titles).tolist()
    query_vectors = _encoded("queries", queries[:QUERIES])
    return Corpus(texts, _encoded("sentences", texts), queries, query_vectors)


def _encoded(name: str, texts: list[str]) -> np.ndarray:
    """In pieces, so that an interrupted run resumes."""
    FOLDER.mkdir(parents=True, exist_ok=True)
    paths = {start: FOLDER / f"{name}-{start}.npy" for start in range(0, len(texts), _PIECE)}
    if missing := [start for start, path in paths.items() if not path.exists()]:
        encoder = TextEncoder()
        encoder.open(Context())
        for start in missing:
            docs = [Document(text=text) for text in texts[start : start + _PIECE]]
            np.save(FOLDER / "draft.npy", np.array(encoder.encode(docs, False), np.float32))
            (FOLDER / "draft.npy").replace(paths[start])
    return np.concatenate([np.load(path) for path in paths.values()])


if __name__ == "__main__":
    print(load(Path(sys.argv[1])).vectors.shape)
