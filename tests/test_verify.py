"""Damage inside a row, which SQLite does not notice."""

import contextlib
import random
import shutil

import pytest

from flowrt import Document, Flow
from flowrt.store import copies
from flowrt.store.timeline import ReadPoints
from flowrt.verify import verify
from pods import hash_vector
from support import INDEX_FLOW, Project

TEXTS = {f"d{n}": f"Cargo {n:03d} sails. Price {n:03d} falls." for n in range(40)}
STEPS = """
from flowrt import Executor

class Edit(Executor):
    def __init__(self, old: str, new: str):
        self.old, self.new = old, new

    def process(self, doc):
        doc.text = doc.text.replace(self.old, self.new)
"""


def index(project, flow=None, texts=TEXTS):
    with Flow.load(flow or project.index_flow, project.workspace, lazy=True) as running:
        running.index(Document(id=id, text=text, tags={"t": (1, 2)}) for id, text in texts.items())


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("sound"))
    index(project, texts={"d3": "An old text.", "d4": "Another."})
    index(project)
    return project.workspace


def problems_after_flipping(sound, copy, store, value, byte, bit):
    """In the one file of a store that holds this value."""
    shutil.copytree(sound, copy, symlinks=True)
    [path] = [each for each in copy.glob(f"{store}-*/shard.db") if value in each.read_bytes()]
    damaged = value[:byte] + bytes([value[byte] ^ 1 << bit]) + value[byte + 1 :]
    path.write_bytes(path.read_bytes().replace(value, damaged))
    return [each.replace(str(path), "FILE") for each in verify(copy).problems]


@pytest.mark.parametrize("seed", range(8))
def test_a_flipped_bit_is_found_and_blamed_on_its_own_file(sound, tmp_path, monkeypatch, seed):
    # Documents go on from one block to the next.
    monkeypatch.setattr(copies, "_BLOCK_BYTES", 1500)
    assert not verify(sound).problems
    rng = random.Random(seed)
    id = rng.choice(list(TEXTS))
    chunk = TEXTS[id][-16:].encode()
    vector = hash_vector(chunk.decode(), 32, 0).tobytes()
    for store, value, byte, bit, part in [
        ("chunk_idx", vector, rng.randrange(len(vector)), rng.randrange(8), "a vector"),
        ("chunk_idx", chunk, rng.randrange(5), rng.randrange(5), "a text"),
        ("doc_idx", chunk, rng.randrange(5), rng.randrange(5), "the text"),
    ]:
        found = problems_after_flipping(sound, tmp_path / part, store, value, byte, bit)
        assert found == [f"FILE is damaged: {part} of {id!r} has changed."]


@pytest.mark.parametrize(
    ("store", "value"),
    [("chunk_idx", b"Price 007"), ("doc_idx", b"Price 007"), ("chunk_idx", b"\x82\xa5start")],
)
def test_a_value_that_cannot_be_read_any_more(project, store, value):
    index(project, texts={"d7": TEXTS["d7"]})
    [found] = problems_after_flipping(project.workspace, project.folder / "c", store, value, 0, 7)
    assert found.startswith("FILE is damaged")


def editing(project, ahead_of, old, new):
    uses = f"{project.write('steps.py', STEPS)}:Edit"
    step = f"  - {{name: edit, uses: '{uses}', needs: gateway, with: {{old: {old}, new: '{new}'}}}}"
    flow = INDEX_FLOW.replace(f"  - {{name: {ahead_of}", f"{step}\n  - {{name: {ahead_of}")
    if ahead_of == "doc_idx":
        flow = flow.replace("Indexer, needs: gateway", "Indexer")
    return project.write("edit.yml", flow)


@pytest.mark.parametrize("ahead_of", ["chunk_seg", "doc_idx"])
@pytest.mark.parametrize(
    ("old", "new"), [("C", "c"), ("C", "L"), ("sails", "#####"), ("Cargo", "Load")]
)
def test_a_text_that_a_step_has_changed_is_no_damage(project, ahead_of, old, new):
    index(project, editing(project, ahead_of, old, new))
    assert not verify(project.workspace).problems


def test_a_replaced_version_is_not_held_to_the_hash_of_its_successor(project):
    flow = editing(project, "chunk_seg", "Cargo", "Largo")
    index(project, flow, {"d": "Cargo sails."})
    with contextlib.closing(ReadPoints(project.workspace)) as points, points.pinned():
        index(project, flow, {"d": "Largo sails."})
    assert not verify(project.workspace).problems
