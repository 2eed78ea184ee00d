"""What the tests of snapshots share."""

from flowrt import Document, Flow, codec
from flowrt.store.catalog import Catalog
from flowrt.verify import verify
from support import INDEX_FLOW, PODS, QUERY_FLOW

WORDS = "oil gas wheat corn gold ship bank rate trade yen coffee sugar".split()  # noqa: SIM905

_ENCODER = f'uses: "{PODS}:HashEncoder"'
_SETTINGS = ', with: {seed: "${SEED:-0}", log: LOG}'

# Stand-ins for a user's executors.
STEPS = """
import os, signal, time
from flowrt import Executor, PermanentError

class Shout(Executor):
    def process(self, doc):
        if "poison" in doc.text and not os.path.exists("cured"):
            raise ValueError("poisoned")
        while "stall" in doc.text and os.path.exists("stalling"):
            time.sleep(0.02)
        doc.tags["loud"] = doc.text.upper()

class Exclaim(Executor):
    def process(self, doc):
        doc.text += "!"

class Picky(Executor):
    def process(self, doc):
        if "bad" in doc.text:
            raise PermanentError("bad")
        if "skip" in doc.text:
            doc.drop()
"""


def write_flows(project, folder=".", step=None):
    """Flows that take SEED and SHARDS, and log what the index flow encodes. Returns the first."""
    steps = project.write("steps.py", STEPS)
    logged = _SETTINGS.replace("LOG", str(project.folder / "encoded.log"))
    index = INDEX_FLOW.replace(_ENCODER, _ENCODER + logged)
    if step:
        index = index.replace("pods:", f'pods:\n  - {{name: step, uses: "{steps}:{step}"}}')
    query = QUERY_FLOW.replace(_ENCODER, _ENCODER + _SETTINGS.replace("LOG", '""'))
    project.write(f"{folder}/query.yml", query)
    return project.write(f"{folder}/index.yml", index)


def encoded(project):
    """The texts that were encoded since the last call."""
    log = project.folder / "encoded.log"
    lines = log.read_text().splitlines() if log.exists() else []
    log.unlink(missing_ok=True)
    return lines


def sentences(rng, count=2):
    return " ".join(" ".join(rng.choices(WORDS, k=4)) + "." for _ in range(count))


def index(project, texts, workspace="workspace", flow="index.yml"):
    docs = [Document(id=id, text=text) for id, text in texts.items()]
    with Flow.load(project.folder / flow, project.folder / workspace, lazy=True) as running:
        return running.index(docs)


def texts_of(workspace):
    with Catalog(workspace) as catalog:
        return {doc.id: doc.text for doc in catalog.documents()}


def state_of(workspace):
    """Every stored field of every live document, whatever the layout. It verifies, too."""
    assert not verify(workspace).problems

    def fields(doc):
        own = [doc.id, doc.text, doc.blob, doc.uri, doc.mime_type, doc.tags, doc.embedding]
        return [*own, doc.digest, [fields(chunk) for chunk in doc.chunks]]

    with Catalog(workspace) as catalog:
        keys = [doc.key for doc in catalog.documents()]
        return {key: codec.dumps(fields(catalog.document(key, media=True))) for key in keys}


def answers(project, workspace, queries=("oil ship", "gold rate yen"), **variables):
    with Flow.load(project.query_flow, project.folder / workspace, variables, lazy=True) as flow:
        return [
            [(match.id, round(match.score, 4), match.text) for match in answer.matches]
            for retrieval in ("hybrid", "dense", "keyword")
            for answer in flow.search(queries, retrieval=retrieval)
        ]
