"""A hybrid index with Ray Data and LanceDB. Usage: MODEL_FOLDER WEIGHTS INPUT TARGET

It encodes as the bare loop does, with an actor per core. The clock starts once all are ready.
"""

import contextlib
import json
import logging
import os
import sys
import time

import numpy as np
import pyarrow as pa
import ray
import ray.data
from ray._private.node import Node

folder, weights, source, target = sys.argv[1:]
cores = len(os.sched_getaffinity(0))


class Encode:
    def __init__(self):
        import onnxruntime
        from tokenizers import Tokenizer

        self.tokenizer = Tokenizer.from_file(f"{folder}/tokenizer.json")
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        self.session = onnxruntime.InferenceSession(f"{folder}/{weights}", options)

    def __call__(self, batch):
        started, vectors = time.time(), []
        for text in batch["text"]:
            ids = np.array([self.tokenizer.encode(text).ids])
            feed = {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}
            vector = self.session.run(None, feed)[0][0].mean(0)
            vectors.append(vector / np.linalg.norm(vector))
        return batch | {"vector": np.stack(vectors), "started": np.full(len(vectors), started)}


# As for flowrt's private Ray: no dashboard and no autoscaler.
Node.start_api_server = Node.start_monitor = lambda *arguments, **options: None
with contextlib.redirect_stdout(sys.stderr):
    # One slot more than the actors take, for the tasks that feed them.
    ray.init(num_cpus=cores + 1, log_to_driver=False, logging_level="ERROR")
    # Only now, since it warns of every fork.
    import lancedb
    from lancedb.index import FTS

    logging.getLogger("ray.data").setLevel(logging.ERROR)
    context = ray.data.DataContext.get_current()
    context.enable_progress_bars, context.wait_for_min_actors_s = False, 600
    data = ray.data.read_json(source).repartition(target_num_rows_per_block=32).materialize()
    pool = ray.data.ActorPoolStrategy(size=cores)
    blocks = list(data.map_batches(Encode, batch_size=32, compute=pool).iter_batches())
rows = {name: np.concatenate([block[name] for block in blocks]) for name in blocks[0]}
ids = rows["id"].astype(str)
vectors = pa.FixedSizeListArray.from_arrays(rows["vector"].astype("float32").reshape(-1), 384)
columns = pa.table({"id": ids, "text": rows["text"], "vector": vectors})
table = lancedb.connect(target).create_table("documents", columns)
table.create_index("text", config=FTS())
seconds = time.time() - rows["started"].min()
probe = rows["vector"][ids == "0"][0].tolist()
print(json.dumps({"count": table.count_rows(), "probe": probe, "seconds": seconds}))
