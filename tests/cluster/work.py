"""A job that is slow enough that a node can be taken away under it."""

import random

from snapshots.states import sentences

from flowrt import Document
from support import INDEX_FLOW, QUERY_FLOW

SLOW = """
import time
from flowrt import Executor

class Slow(Executor):
    heavy = False
    def process(self, doc):
        time.sleep(0.02)
"""


def documents(count=600):
    rng = random.Random(5)
    return [Document(id=n, text=sentences(rng), tags={"n": n % 7}) for n in range(count)]


def write_flow(project):
    """Its `timeout` is shorter than any loss takes to show, so that it must not count."""
    project.write("slow.py", SLOW)
    project.write("query.yml", QUERY_FLOW)
    slow = "  - {name: slow, uses: 'slow.py:Slow', replicas: 4, timeout: 4}\n"
    return project.write("index.yml", INDEX_FLOW.replace("pods:\n", f"pods:\n{slow}"))


def index_around(flow, docs, *mishaps):
    """Indexes, and calls each mishap in turn while documents are in the workers' hands."""
    step = len(docs) // (len(mishaps) + 1)

    def source():
        for number, doc in enumerate(docs):
            if number and not number % step and number // step <= len(mishaps):
                mishaps[number // step - 1]()
            yield doc

    return flow.index(source(), request_size=20)
