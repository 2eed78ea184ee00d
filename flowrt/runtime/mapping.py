"""Documents in, documents out, in order: what `Flow.map` does with a stream."""

from collections.abc import Callable, Iterable, Iterator

from flowrt.batch import Batch
from flowrt.document import Document, Outcome, as_document, weigh
from flowrt.errors import DocumentError
from flowrt.routing.request import Request
from flowrt.runtime.streams import OrderedStream, in_requests
from flowrt.runtime.trace import log_routes

OnFailure = Callable[[DocumentError], None] | None


def map_through(
    stream: OrderedStream, docs: Iterable[Document], request_size: int, on_failure: OnFailure
) -> Iterator[Document]:
    groups = in_requests(docs, request_size, stream.request_bytes, weigh)
    for request in stream.run(b for group, _ in groups for b in _packed(group, on_failure)):
        log_routes(request)
        if request.outcomes:
            yield from _with_failures(request, on_failure)
        else:
            yield from request.results()


def _packed(docs: list[Document], on_failure: OnFailure) -> Iterator[Batch]:
    """One batch, or one for each document if some cannot be packed."""
    try:
        yield Batch.of(docs)
    except (TypeError, ValueError, AttributeError) as error:
        if len(docs) > 1:
            for doc in docs:
                yield from _packed([doc], on_failure)
            return
        failure = DocumentError(as_document(docs[0]).id, "gateway", str(error))
        if on_failure is None:
            raise failure from None
        on_failure(failure)


def _with_failures(request: Request, on_failure: OnFailure) -> Iterator[Document]:
    results = iter(request.results())
    for row, id in enumerate(request.batch.column("id")):
        outcome: Outcome | None = request.outcomes.get(row)
        if outcome is None:
            yield next(results)
        elif outcome.kind != "dropped":
            error = DocumentError(id, outcome.pod, outcome.reason, outcome.kind == "permanent")
            if on_failure is None:
                raise error
            on_failure(error)
