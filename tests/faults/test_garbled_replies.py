"""Workers that send the gateway something other than a message."""

import pytest
from faults.flows import docs

from flowrt import Flow

GARBLER = """
from flowrt import Executor, codec
from flowrt.transport import frames, mailbox

WIRES = {
    "no MessagePack": b"\\xc1",
    "empty header": codec.dumps([[], []]),
    "unknown kind": codec.dumps([[99], []]),
    "short header": codec.dumps([[frames.DONE, 1], []]),
    "missing frame": codec.dumps([[frames.DONE, 1, 0, False, []], [[1, {"text": 5}, {}]]]),
    "past the mailbox": codec.dumps([[frames.ALIVE, 0], [], [mailbox.CAPACITY + 1]]),
}

class Garbler(Executor):
    def process(self, doc):
        if wire := WIRES.get(doc.text):
            frames.encode = lambda *message: [wire]
        doc.text = doc.text.upper()
"""
KINDS = [
    *("no MessagePack", "empty header", "unknown kind"),
    *("short header", "missing frame", "past the mailbox"),
]


@pytest.mark.parametrize("kind", KINDS)
def test_a_worker_that_sends_a_damaged_message_is_replaced(project, kind):
    project.write("garbler.py", GARBLER)
    path = project.write("flow.yml", "pods: [{name: garbler, uses: 'garbler.py:Garbler'}]")
    # Long enough to travel through the mailbox.
    texts, failures = ["a" * 5000, kind, "b" * 5000], []
    with Flow.load(path, project.workspace) as flow:
        results = list(flow.map(docs(texts), on_failure=failures.append))
        assert flow.stats["garbler"].restarts >= 2
    assert [doc.text for doc in results] == ["A" * 5000, "B" * 5000]
    [failure] = failures
    assert "'1' failed in garbler: the worker sent a damaged message" in str(failure)
