"""MODEL INPUT.jsonl: sentence-transformers' `encode` with its defaults, and no index."""

import json
import sys
import time

from sentence_transformers import SentenceTransformer

model = SentenceTransformer(sys.argv[1])
assert model.device.type == "cuda"
with open(sys.argv[2]) as file:
    texts = [json.loads(line)["text"] for line in file]
model.encode(texts[:2000])
started = time.perf_counter()
vectors = model.encode(texts)
seconds = time.perf_counter() - started
print(json.dumps({"count": len(vectors), "probe": vectors[0].tolist(), "seconds": seconds}))
