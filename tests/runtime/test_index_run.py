import numpy as np
import pytest

from flowrt import Document, Flow
from flowrt.store.catalog import Catalog


def filled(number, tags, vector, blob, chunk):
    tags["inner"]["n"] = vector[:] = blob[0] = chunk.tags["n"] = number
    return Document(id=number, tags=tags, embedding=vector, blob=blob, chunks=[chunk])


def buffers():
    return {"inner": {}}, np.ones(4, np.float32), bytearray(1), Document(text="part")


@pytest.mark.parametrize("request_size", [1, 7])
def test_what_is_stored_is_what_was_hashed_though_the_source_reuses_buffers(project, request_size):
    path = project.write("flow.yml", "pods: [{name: doc_idx, uses: DocumentIndexer}]")
    shared, numbers = buffers(), range(1, 200)
    with Flow.load(path, project.workspace) as flow:
        flow.index((filled(number, *shared) for number in numbers), request_size)
        again = flow.index([filled(number, *buffers()) for number in numbers])
    # Within a request the documents shared their values, so only its last one was right.
    assert again.unchanged == len(numbers[::request_size])
    with Catalog(project.workspace) as catalog:
        for number in numbers:
            doc = catalog.document(("default", str(number)))
            assert doc.tags == {"inner": {"n": number}}
