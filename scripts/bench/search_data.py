"""Real sentences and their vectors for the search benchmarks, encoded once and cached.

usage: search_data.py DATA
"""

import json
import re
import shutil
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np
from harness import CACHE, reuters

from flowrt import Context, Document
from flowrt_executors.models import DEFAULT_TEXT_MODEL, ModelFiles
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


def sentences(article: dict) -> list[str]:
    found = (" ".join(each.split()) for each in re.split(r"(?<=[.!?])\s+|\n {4}", article["text"]))
    return [each[:300] for each in found if len(each) >= 20]


def load(data: Path) -> Corpus:
    articles = reuters(data)
    texts = list(dict.fromkeys(each for article in articles for each in sentences(article)))[
        :CHUNKS
    ]
    assert len(texts) == CHUNKS, len(texts)
    titles = sorted({each["title"].lower() for each in articles if each["title"].strip()})
    queries = np.random.default_rng(0).permutation(titles).tolist()
    query_vectors = _encoded("queries", queries[:QUERIES])
    return Corpus(texts, _encoded("sentences", texts), queries, query_vectors)


def export(corpus: Corpus) -> None:
    """The files that the peers read."""
    if not (FOLDER / "texts.json").exists():
        np.save(FOLDER / "vectors.npy", corpus.vectors)
        np.save(FOLDER / "query_vectors.npy", corpus.query_vectors)
        (FOLDER / "queries.json").write_text(json.dumps(corpus.queries))
        (FOLDER / "texts.json").write_text(json.dumps(corpus.texts))


def export_model() -> Path:
    """flowrt's own int8 weights, and a tokenizer that does not pad."""
    files, folder = ModelFiles(DEFAULT_TEXT_MODEL), FOLDER / "model"
    (folder / "onnx").mkdir(parents=True, exist_ok=True)
    configs = [f"{name}.json" for name in ("config", "tokenizer_config", "special_tokens_map")]
    for name in ("onnx/model_quantized.onnx", *configs):
        if not (folder / name).exists():
            shutil.copy(files.require(name), folder / name)
    files.tokenizer().save(str(folder / "tokenizer.json"))
    return folder


def recall(found: list[list[int]], scores: np.ndarray) -> float:
    """Of the top 10, given each query's exact scores. A tie with the tenth counts."""
    hits = total = 0
    for ids, exact in zip(found, scores):
        wanted = np.sort(np.partition(exact, -10)[-10:])
        wanted = wanted[np.isfinite(wanted)]
        hits += int((exact[list(set(ids[:10]))] >= wanted[0] - 1e-6).sum())
        total += len(wanted)
    return hits / total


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
