import contextlib
import json
import subprocess

import psutil
import pytest

from flowrt.sources.retrying import reread
from flowrt.store.ledger import Ledger
from support import wait_until

READER = """
import time
from flowrt import Executor, PermanentError

class Scan(Executor):
    def __init__(self, suffix: str = ""):
        self.suffix = suffix

    def process(self, doc):
        if doc.blob == b"hang":
            time.sleep(600)
        if doc.blob == b"blank":
            raise PermanentError("nothing on the page")
        if doc.blob == b"spam":
            doc.drop()
        doc.text = doc.blob.decode() + self.suffix
"""


def with_reader(synced, settings=""):
    synced.project.write("scan.py", READER)
    reader = f"readers:\n  '*.scan': {{uses: 'scan.py:Scan', {settings}}}\n"
    synced.project.write("index.yml", synced.flow_text + reader)


def test_one_hung_file_stops_no_other(synced):
    with_reader(synced, "timeout: 2")
    for number, text in enumerate(["ash", "elm", "hang", "oak", "yew"], 1):
        synced.project.write(f"in/{number}.scan", text)
    done = synced.project.run("index", "index.yml", "in", status=3)
    assert "3.scan" in done.stderr and "timed out" in done.stderr
    assert sorted(doc.text for doc in synced.documents().values()) == ["ash", "elm", "oak", "yew"]


def test_a_readers_refusal_is_known_until_the_reader_changes(synced):
    with_reader(synced)
    for name, text in (("1.scan", "blank"), ("2.scan", "ash"), ("3.txt", "elm")):
        synced.project.write(f"in/{name}", text)
    assert synced.sync("in").failures[0].error == "nothing on the page"
    assert synced.sync("in").known == 1
    with_reader(synced, "with: {suffix: '!'}")
    report = synced.sync("in")
    assert (report.failed, report.indexed, report.unchanged) == (1, 1, 1)
    synced.project.write("in/2.scan", "spam")
    assert synced.sync("in").dropped == 1 and list(synced.documents()) == ["in/3.txt"]


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv"])
def test_records_survive_a_restart_of_their_reader(synced, no_process_left, name):
    row = '{{"id": "{}", "text": "elm"}}\n' if name == "a.jsonl" else '{},"two\nlines"\n'
    header = "id,text\n" * (name == "a.csv")
    path = synced.project.write(name, header + "".join(map(row.format, range(9000))))
    ids = []
    with synced.open() as flow:
        for write in flow.read([str(path)]):
            ids.append(write.doc.id)
            if len(ids) == 1:
                [reader] = (each for each in no_process_left() if not each.children())
                reader.kill()
                psutil.wait_procs([reader], 60)
        assert flow.gateway.core.stats["flowrt.records"].restarts == 1
    assert ids == list(map(str, range(9000)))


def test_a_slow_pipe_holds_nothing_back(synced):
    with synced.project.start(
        "index", "index.yml", "-", "--json", stdin=subprocess.PIPE
    ) as process:
        process.stdin.write('\ufeff{"id": 1, "text": "Ash."}\n{"id": 2, "te')
        process.stdin.flush()
        manifest = synced.project.workspace / "manifest.json"
        wait_until(lambda: manifest.exists() and "1" in synced.documents())
        output, errors = process.communicate('xt": "Elm."}\n\nbroken')
    assert (json.loads(output)["indexed"], process.returncode) == (2, 3) and "stdin:4" in errors


def test_a_rehearsal_prints_what_has_arrived(project):
    with project.start("run", "index.yml", "-", stdin=subprocess.PIPE) as process:
        print('{"id": 1, "text": "Ash."}', file=process.stdin, flush=True)
        assert json.loads(process.stdout.readline())["id"] == "1"
    assert process.returncode == 0


def test_unread_sources_are_read_again(synced):
    project = synced.project
    for name in ("in/fixed.txt", "in/still.txt", "in/gone.txt"):
        project.write(name, "PK\3\4\0\0")
    project.write("a.csv", "sku,name\n1,Ash.\n2,Elm,Oak.\n")
    assert synced.sync("in", "a.csv", id_field="sku", text_fields=["name"]).failed == 4
    project.run("index", "index.yml", "-", input="broken", status=3)
    project.write("in/fixed.txt", "Yew.")
    project.write("in/new.txt", "Fir.")
    (project.folder / "in/gone.txt").unlink()
    project.write("a.csv", 'sku,name\n1,Ash.\n2,"Elm,Oak."\n')
    with synced.open() as flow, contextlib.closing(Ledger(project.workspace)) as ledger:
        report = flow.write(reread(flow, ledger.failures()), redo=True)
        left = sorted(failure.id.rpartition("/")[2] for failure in ledger.failures())
    assert (report.indexed, report.failed, left) == (2, 2, ["stdin:1", "still.txt"])
    assert sorted(synced.documents()) == ["1", "2", "in/fixed.txt"]
