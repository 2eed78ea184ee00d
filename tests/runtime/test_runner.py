import asyncio

import pytest

from flowrt import Context, Document, Executor
from flowrt.batch import Batch
from flowrt.runtime.async_runner import AsyncRunner
from flowrt.runtime.runner import Runner


def failure(hook, is_async, result):
    """Why a call fails whose hook returns `result(doc)`, if it does."""

    def plain(self, given):
        return result(given) if hook == "process" else [result(doc) for doc in given]

    async def waiting(self, given):
        return plain(self, given)

    method = waiting if is_async else plain
    method.__name__ = hook
    executor, batches = type("Pod", (Executor,), {hook: method})(), [Batch.of([Document(text="a")])]
    try:
        if is_async:
            [part] = asyncio.run(AsyncRunner(executor, 8, Context()).run_async("process", batches))
        else:
            [part] = Runner(executor, 8, lambda: None).run("process", batches)
    except TypeError as error:
        return str(error)
    return part.outcomes[0].reason if part.outcomes else None


def with_a_chunk(doc):
    doc.chunks.append(Document(text="chunk"))
    return doc.chunks[0]


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize("hook", ["process", "process_batch"])
def test_a_document_that_is_only_returned_is_refused(hook, is_async):
    reason = failure(hook, is_async, lambda doc: Document(text="new"))
    assert f"`{hook}` must change its documents in place" in reason
    for harmless in (lambda doc: doc, lambda doc: doc.text, with_a_chunk):
        assert failure(hook, is_async, harmless) is None
