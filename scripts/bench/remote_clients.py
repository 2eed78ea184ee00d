"""One contestant of remote.py: embeds a JSON list of texts, checks each vector, prints seconds.

Usage: remote_clients.py flowrt FLOW TEXTS | langchain URL TEXTS | one-by-one URL TEXTS
"""

import json
import sys
import time
import zlib
from pathlib import Path

contestant, target, file = sys.argv[1:]
texts = json.loads(Path(file).read_text())
if contestant == "flowrt":
    from flowrt import Document, Flow

    # Starting the workers is part of flowrt's time.
    started = time.perf_counter()
    with Flow.load(target) as flow:
        vectors = [doc.embedding for doc in flow.map(Document(text=text) for text in texts)]
else:
    from langchain_openai import OpenAIEmbeddings

    started = time.perf_counter()
    # Its default also tokenizes each text, with a vocabulary that it downloads. This is faster.
    client = OpenAIEmbeddings(
        model="m", base_url=f"{target}/v1", api_key="none", check_embedding_ctx_length=False
    )
    one_by_one = contestant == "one-by-one"
    vectors = list(map(client.embed_query, texts)) if one_by_one else client.embed_documents(texts)
print(time.perf_counter() - started)
expected = [zlib.crc32(text.encode()) % 1000 for text in texts]
assert [round(float(vector[0]) * 1000) for vector in vectors] == expected
