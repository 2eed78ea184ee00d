"""A hybrid index with fastembed and LanceDB. Usage: MODEL_FOLDER WEIGHTS INPUT TARGET"""

import json
import sys

import lancedb
import numpy as np
import pyarrow as pa
from fastembed import TextEmbedding
from fastembed.common.model_description import ModelSource, PoolingType
from lancedb.index import FTS

folder, weights, source, target = sys.argv[1:]
TextEmbedding.add_custom_model(
    "local/minilm", PoolingType.MEAN, True, ModelSource(hf="local/minilm"), 384, model_file=weights
)
model = TextEmbedding("local/minilm", specific_model_path=folder)

with open(source) as file:
    # Batches of similar length waste the least on padding.
    rows = sorted(map(json.loads, file), key=lambda row: len(row["text"]))
vectors = np.stack(list(model.embed([row["text"] for row in rows], batch_size=8)), dtype="float32")
columns = pa.Table.from_pylist(rows).append_column(
    "vector", pa.FixedSizeListArray.from_arrays(vectors.reshape(-1), 384)
)
table = lancedb.connect(target).create_table("documents", columns)
table.create_index("text", config=FTS())
probe = next(index for index, row in enumerate(rows) if row["id"] == "0")
print(json.dumps({"count": table.count_rows(), "probe": vectors[probe].tolist()}))
