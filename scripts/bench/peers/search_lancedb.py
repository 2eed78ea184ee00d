"""Hybrid search with fastembed and LanceDB, in one process. Usage: FOLDER MODEL_FOLDER

It encodes queries with the same int8 weights as flowrt. Its index is kept between runs.
"""

import json
import sys
from pathlib import Path

import lancedb
import numpy as np
import pyarrow as pa
from fastembed import TextEmbedding
from fastembed.common.model_description import ModelSource, PoolingType
from lancedb.index import FTS, HnswSq
from search_timing import take_turns

folder, model_folder = map(Path, sys.argv[1:])
source, weights = ModelSource(hf="local/minilm"), "onnx/model_quantized.onnx"
TextEmbedding.add_custom_model("local/minilm", PoolingType.MEAN, True, source, 384, weights)
model = TextEmbedding("local/minilm", specific_model_path=str(model_folder), threads=1)

database = lancedb.connect(folder / "lancedb")
if not (folder / "lancedb/built").exists():
    texts, vectors = (
        json.loads((folder / "texts.json").read_text()),
        np.load(folder / "vectors.npy"),
    )
    matrix = pa.FixedSizeListArray.from_arrays(vectors.reshape(-1), 384)
    columns = pa.table({"id": range(len(texts)), "text": texts, "vector": matrix})
    table = database.create_table("chunks", columns, mode="overwrite")
    table.create_index("text", config=FTS())
    table.create_index("vector", config=HnswSq(distance_type="cosine"))
    (folder / "lancedb/built").touch()
table = database.open_table("chunks")


def search(text):
    query = table.search(query_type="hybrid").vector(next(iter(model.embed([text])))).text(text)
    return (
        query.distance_type("cosine").select(["id", "text"]).limit(10).to_arrow()["id"].to_pylist()
    )


take_turns(search, json.loads((folder / "queries.json").read_text()))
