"""Executors that cost next to nothing, so that only the runtime is measured."""

import time

import numpy as np

from flowrt import Encoder, Executor


class Wait(Executor):
    def __init__(self, seconds: float):
        self.seconds = seconds

    def process(self, doc):
        time.sleep(self.seconds)
        doc.tags["waited"] = True


class Touch(Executor):
    def process(self, doc):
        doc.tags["touched"] = True
        if doc.blob:
            # Only what has changed travels back.
            doc.blob = doc.blob[1:] + b"!"


class Vectors(Encoder):
    def open(self, context):
        self.random = np.random.default_rng(context.replica)

    def encode(self, docs, queries):
        return self.random.random((len(docs), 384), np.float32) - 0.5
