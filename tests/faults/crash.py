"""Kill a writing flow's processes at random, and compare what is left with a dictionary.

Run as a program, this file is that flow. It prints each write before it is sent, and again
when it is acknowledged.
"""

import contextlib
import itertools
import json
import os
import random
import subprocess
import sys
import threading
import time
from collections import Counter

import psutil
from faults import flows

from flowrt import Document, Flow, testing
from flowrt.runtime.writes import Submission, Write, Writes
from flowrt.verify import verify
from support import ROOT, wait_until

KEYS = 80


def write_forever(life):
    rng, numbers, credit = random.Random(life), itertools.count(), threading.Semaphore(4)

    def tell(*event):
        os.write(1, json.dumps(event).encode() + b"\n")

    def draw():
        number, id, dice = next(numbers), f"k{rng.randrange(KEYS)}", rng.random()
        # Few distinct texts, so that some writes are unchanged and some vectors are reused.
        text = " ".join(f"Common {id} w{rng.randrange(4)}." for _ in range(rng.randint(1, 3)))
        text = None if dice < 0.2 else f"raise {text}" if dice < 0.25 else text
        tell("sent", number, id, text)
        return Write(
            Document(id=id, text=text or ""), "index" if text else "delete", "", str(number)
        )

    def acknowledge(submission):
        for origin, result in zip(submission.writes.column("origin"), submission.results):
            if result:
                tell("acknowledged", int(origin), result.status, result.error)
        credit.release()

    def compact():
        while True:
            time.sleep(rng.random() / 2)
            flow.note_written()
            flow.finish()

    with Flow.load("index.yml") as flow:
        threading.Thread(target=compact, daemon=True).start()
        while credit.acquire() and not flow.gateway.core.error:
            writes = Writes.of([draw() for _ in range(rng.randint(1, 12))])
            flow.writer.submit(Submission(flow.writer.prepared(writes), acknowledge))
        raise flow.gateway.core.error


class CrashRun:
    def __init__(self, project, seed):
        self.project, self.rng = project, random.Random(seed)
        self.model, self.seen = {}, Counter()
        self.journal = project.folder / "journal"
        flows.indexing(project, replicas=2)

    def run(self, kills):
        while (left := kills - self.seen["kills"]) > 0:
            self._live(self.rng.randint(1, min(left, 6)))
            self._compare()
        return self.seen

    def _events(self):
        return [json.loads(line) for line in self.journal.read_text().split("\n")[:-1]]

    def _live(self, kills):
        command = [sys.executable, "-m", "faults.crash", str(self.rng.getrandbits(32))]
        environment = os.environ | {"PYTHONPATH": str(ROOT / "tests")}
        with self.journal.open("w") as journal, (self.project.folder / "log").open("a") as log:
            self.process = subprocess.Popen(
                command, cwd=self.project.folder, env=environment, stdout=journal, stderr=log
            )
        gateway = psutil.Process(self.process.pid)
        try:
            wait_until(gateway.children)
            for _ in range(kills - 1):
                self._await_progress()
                [server] = gateway.children()
                whole = self.rng.random() < 0.2
                self._kill([server if whole else self.rng.choice(server.children())])
                self.seen["of the fork server" if whole else "of a worker"] += 1
            # Otherwise it dies while it starts, or while it replaces a worker.
            if self.rng.random() < 0.7:
                self._await_progress()
            family, whole = gateway.children(recursive=True), self.rng.random() < 0.5
            self._kill([gateway, *family] if whole else [gateway])
            self.seen["of the whole run" if whole else "of the gateway"] += 1
        finally:
            self.process.kill()
            self.process.wait()
        wait_until(lambda: not any(map(_is_alive, family)))

    def _await_progress(self):
        """Until a write that has yet to be sent is acknowledged."""
        sent = sum(event[0] == "sent" for event in self._events())

        def acknowledged():
            assert self.process.poll() is None, (self.project.folder / "log").read_text()[-3000:]
            return any(e[0] == "acknowledged" and e[1] > sent + 50 for e in self._events())

        wait_until(acknowledged, seconds=120)

    def _kill(self, victims):
        time.sleep(self.rng.random() / 10)
        self.seen["kills"] += 1
        for victim in victims:
            with contextlib.suppress(psutil.NoSuchProcess):
                victim.kill()

    def _compare(self):
        events, workspace = self._events(), self.project.workspace
        if not events and not (workspace / "manifest.json").exists():
            return
        answers = {event[1]: event[2:] for event in events if event[0] == "acknowledged"}
        allowed = {f"k{n}": {self.model.get(f"k{n}")} for n in range(KEYS)}
        for _, number, id, text in (event for event in events if event[0] == "sent"):
            status, error = answers.get(number, (None, None))
            self.seen[f"writes {status or 'in flight'}"] += 1
            if text and text.startswith("raise"):
                assert status in (None, "failed")
            elif status:
                assert status != "failed", error
                allowed[id] = {text}
            else:
                allowed[id].add(text)
        self.model = flows.stored(workspace)
        assert self.model.keys() <= allowed.keys()
        for id, texts in allowed.items():
            assert self.model.get(id) in texts, f"{id} is {self.model.get(id)!r}, not in {texts}"
        with testing.load_flow(self.project.query_flow, workspace) as flow:
            for retrieval in ("dense", "keyword"):
                matches = flow.search("common", top_k=KEYS, retrieval=retrieval)[0].matches
                assert sorted((m.id, m.text) for m in matches) == sorted(self.model.items())
                assert all(chunk.text in m.text for m in matches for chunk in m.chunks)
        verdict = verify(workspace)
        assert not verdict.problems and not verdict.rebuilt, verdict


def _is_alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


if __name__ == "__main__":
    write_forever(int(sys.argv[1]))
