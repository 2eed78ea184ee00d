"""Executors that misbehave in all the ways that users' code does."""

import asyncio
import ctypes
import multiprocessing
import os
import resource
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from flowrt import Document, Executor, PermanentError, TransientError


def _raise(error):
    raise error


def _hog():
    return b"x" * 400_000_000, time.sleep(1000)


ACTS = {
    "raise": lambda: _raise(ValueError("no good")),
    "corrupt": lambda: _raise(PermanentError("it is corrupt")),
    "busy": lambda: _raise(TransientError("try later")),
    "exit": lambda: os._exit(7),
    "sys.exit": lambda: sys.exit(0),
    "segfault": lambda: ctypes.string_at(0),
    "killed": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "sleep": lambda: time.sleep(1000),
    # PyDLL keeps the GIL, so no Python runs in this process again.
    "stuck": lambda: ctypes.PyDLL(None).sleep(1000),
    "frozen": lambda: os.kill(os.getpid(), signal.SIGSTOP),
    "hog": _hog,
    "wait": lambda: time.sleep(0.3),
}


class Misfit(Executor):
    """Does what a text's first word says, until the file `healed` is beside the workspace."""

    def open(self, context):
        self.folder = context.workspace.parent
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))

    def process(self, doc):
        word = doc.text[:20].partition(" ")[0]
        if word in ACTS and not (self.folder / "healed").exists():
            with (self.folder / "acted").open("a") as file:
                file.write(doc.id + "\n")
            ACTS[word]()


class BatchMisfit(Misfit):
    def process_batch(self, docs):
        for doc in docs:
            self.process(doc)


class AsyncMisfit(Misfit):
    async def process(self, doc):
        # Others are under way in the same worker when it acts.
        await asyncio.sleep(0.005)
        super().process(doc)


class Parent(Misfit):
    """Has a child, and a daemon in a session of its own."""

    def open(self, context):
        super().open(context)
        subprocess.Popen(["sleep", "1000"])
        subprocess.run("sleep 1000 &", shell=True, start_new_session=True)


class Stillborn(Executor):
    def __init__(self, act: str):
        self.act = act

    def open(self, context):
        print("loading the model")
        ACTS[self.act]()


class Flaky(Executor):
    """Refuses its first calls."""

    def __init__(self, refusals: int):
        self.refusals = refusals

    def process_batch(self, docs):
        self.refusals -= 1
        if self.refusals >= 0:
            raise TransientError("429")


class Pooled(Executor):
    def __init__(self, method: str):
        self.method = method

    def open(self, context):
        # Neither is ever stopped.
        self.pool = ProcessPoolExecutor(2, multiprocessing.get_context(self.method))
        threading.Thread(target=time.sleep, args=[1000]).start()

    def process(self, doc):
        doc.text = self.pool.submit(shout, doc.text).result()


def shout(text):
    return text.upper()


class Chatty(Executor):
    def process(self, doc):
        print("checking")
        os.write(1, b"\xff\xfe raw\n")
        subprocess.run(["echo", "from a child"])
        sys.stderr.write("x" * 300_000 + "\n")
        assert sys.stdin.read() == ""


class Scores(Executor):
    """A store whose shards answer with fixed scores."""

    def __init__(self, by_shard: list[list[float]]):
        self.by_shard = by_shard

    def open(self, context):
        self.scores = self.by_shard[context.shard]

    def index(self, docs):
        pass

    def search(self, docs):
        for doc in docs:
            doc.matches = [Document(id=str(score), score=score) for score in self.scores]


class Inflate(Executor):
    def process(self, doc):
        doc.chunks = [Document(text=f"{number}{doc.text}") for number in range(100)]


class SlowEncoder(Executor):
    """Slower than any source: 200 MB or 10,000 documents a second."""

    def process(self, doc):
        time.sleep(max(1e-4, sum(len(each.text) for each in doc.chunks or [doc]) / 2e8))
        doc.embedding = [1.0] * 16


FILE = Path(__file__)
