"""The practical limit: int8 ONNX Runtime, a thread per core, no index. Usage: MODEL_FOLDER INPUT"""

import json
import os
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnxruntime
from tokenizers import Tokenizer

folder, source = sys.argv[1:]
tokenizer = Tokenizer.from_file(f"{folder}/tokenizer.json")
options = onnxruntime.SessionOptions()
options.intra_op_num_threads = 1
cores = len(os.sched_getaffinity(0))


def encode(texts):
    session = onnxruntime.InferenceSession(f"{folder}/onnx/model_quantized.onnx", options)
    vectors = []
    for text in texts:
        ids = np.array([tokenizer.encode(text).ids])
        feed = {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}
        vector = session.run(None, feed)[0][0].mean(0)
        vectors.append(vector / np.linalg.norm(vector))
    return vectors


with open(source) as file:
    texts = [json.loads(line)["text"] for line in file]
with ThreadPoolExecutor(cores) as pool:
    parts = list(pool.map(encode, [texts[core::cores] for core in range(cores)]))
print(json.dumps({"count": sum(map(len, parts)), "probe": parts[0][0].tolist()}))
