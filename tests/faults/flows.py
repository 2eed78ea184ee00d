"""Flows around the executors in misfits.py, and ways to look at what they stored."""

import json

from faults import misfits

from flowrt import Document, Flow
from flowrt.store.catalog import Catalog
from support import INDEX_FLOW


def pod(name, **keys):
    return json.dumps({"name": "misfit", "uses": f"{misfits.FILE}:{name}", **keys})


def lone(project, name="Misfit", settings=(), **keys):
    """A flow of one pod."""
    return project.write(
        "lone.yml", f"with: {json.dumps(dict(settings))}\npods: [{pod(name, **keys)}]"
    )


def indexing(project, name="Misfit", settings=(), **keys):
    """The index flow, with a misfit ahead of its segmenter."""
    head = f"with: {json.dumps(dict(settings))}\npods:\n  - {pod(name, **keys)}\n"
    return project.write("index.yml", INDEX_FLOW.replace("pods:\n", head))


def docs(texts):
    return [Document(id=number, text=text) for number, text in enumerate(texts)]


def records(project, texts):
    return project.records("in.jsonl", [{"id": n, "text": text} for n, text in enumerate(texts)])


def index(project, documents, flow=None, **variables):
    with Flow.load(flow or project.index_flow, project.workspace, variables) as running:
        return running.index(documents)


def search(project, text, **options):
    with Flow.load(project.query_flow, project.workspace) as flow:
        return flow.search(text, **options)[0].matches


def stored(workspace):
    """Each document's text. Fails if one is there twice, or its chunks are not its own."""
    found, chunks = {}, 0
    with Catalog(workspace) as catalog:
        for doc in catalog.documents():
            assert doc.id not in found
            found[doc.id] = doc.text
            texts = [chunk.text for chunk in catalog.document(doc.key).chunks]
            assert " ".join(texts) == doc.text
            chunks += len(texts)
        status = catalog.status()
    assert (status["documents"], status["chunks"]) == (len(found), chunks)
    return found


def acted(project):
    """The ids on which a misfit has acted."""
    path = project.folder / "acted"
    return path.read_text().split() if path.exists() else []


def heal(project):
    (project.folder / "healed").touch()
