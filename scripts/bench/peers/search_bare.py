"""The limit: faiss's fast scan with exact rescoring, in memory. Usage: FOLDER [MODEL_FOLDER]

With a model, queries are texts, and each is encoded first.
"""

import json
import sys
import time
from pathlib import Path

import faiss
import numpy as np
import onnxruntime
from search_timing import take_turns
from tokenizers import Tokenizer


def build(vectors):
    index = faiss.index_factory(384, "PQ192x4fs,RFlat", faiss.METRIC_INNER_PRODUCT)
    index.train(vectors[:: len(vectors) // 4000])
    index.add(vectors)
    index.k_factor = 20
    faiss.omp_set_num_threads(1)
    return index


def encoder(model):
    tokenizer, options = (
        Tokenizer.from_file(f"{model}/tokenizer.json"),
        onnxruntime.SessionOptions(),
    )
    options.intra_op_num_threads = 1
    # As in flowrt, or the two would search with different vectors.
    options.add_session_config_entry("optimization.enable_gelu_approximation", "1")
    session = onnxruntime.InferenceSession(f"{model}/onnx/model_quantized.onnx", options)

    def encode(text):
        ids = np.array([tokenizer.encode(text).ids])
        feed = {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}
        vector = session.run(None, feed)[0][0].mean(0)
        return vector / np.linalg.norm(vector)

    return encode


if __name__ == "__main__":
    folder, *model = map(Path, sys.argv[1:])
    vectors = np.load(folder / "vectors.npy")
    started = time.perf_counter()
    index = build(vectors)
    seconds = time.perf_counter() - started
    encode, queries = np.asarray, np.load(folder / "query_vectors.npy")
    if model:
        encode, queries = encoder(*model), json.loads((folder / "queries.json").read_text())
    take_turns(lambda query: index.search(encode(query)[None], 10)[1][0], queries, seconds)
