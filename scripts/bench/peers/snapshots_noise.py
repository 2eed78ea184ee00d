"""Vectors as wide as the default model's, at no cost."""

import zlib

import numpy as np

from flowrt import Encoder


class Noise(Encoder):
    def encode(self, docs, queries):
        seeds = (zlib.crc32(doc.text.encode()) for doc in docs)
        return [np.random.default_rng(seed).standard_normal(384, np.float32) for seed in seeds]
