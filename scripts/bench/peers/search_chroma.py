"""Chroma's vector index, with its defaults. Usage: FOLDER TARGET"""

import sys
import time

import chromadb
import numpy as np
from search_timing import take_turns

folder, target = sys.argv[1:]
vectors = np.load(f"{folder}/vectors.npy")
client = chromadb.PersistentClient(target)
started = time.perf_counter()
collection = client.create_collection("chunks", configuration={"hnsw": {"space": "cosine"}})
for start in range(0, len(vectors), 5000):
    part = vectors[start : start + 5000]
    collection.add(ids=list(map(str, range(start, start + len(part)))), embeddings=part)
take_turns(
    lambda query: collection.query([query], n_results=10, include=["distances"])["ids"][0],
    np.load(f"{folder}/query_vectors.npy"),
    time.perf_counter() - started,
)
