"""Ray Data has no requests, so it reports only its rate, over 10,000-row blocks."""

import json
import time

import numpy as np
import ray
from overhead_load import TEXT, VECTOR, read

BLOCK, BLOCKS = 10_000, 60


def make(batch):
    count = len(batch["id"])
    return batch | {"text": [TEXT] * count, "embedding": np.tile(VECTOR, (count, 1))}


class Read:
    def __call__(self, batch):
        started = time.time()
        for text, embedding in zip(batch["text"], batch["embedding"]):
            read(text, embedding)
        return {"read_at": np.full(len(batch["id"]), started)} | batch


# Five slots on any machine: three actors must run beside the tasks that feed them.
ray.init(num_cpus=5, include_dashboard=False, log_to_driver=False)
data = ray.data.range(BLOCK * BLOCKS, override_num_blocks=BLOCKS).map_batches(make)
for _ in range(3):
    data = data.map_batches(Read, batch_size=BLOCK, compute=ray.data.ActorPoolStrategy(size=1))
blocks = [(b["read_at"][0], len(b["text"])) for b in data.iter_batches(batch_size=None)]
times, sizes = zip(*blocks)
assert sum(sizes) == BLOCK * BLOCKS
# The clock starts when the first pod reads its first document, which leaves Ray's start out.
print(json.dumps({"docs_s": sum(sizes) / (time.time() - min(times))}))
