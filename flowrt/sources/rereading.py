"""Reading again the sources of dead letters that hold no document."""

import contextlib
from collections import defaultdict
from collections.abc import Iterable, Iterator

from flowrt.document import Document, Key, Outcome
from flowrt.errors import UsageError
from flowrt.runtime.writes import Write
from flowrt.sources.history import LOST_QUERY, History
from flowrt.sources.inputs import Input, make_input
from flowrt.sources.places import Stream
from flowrt.sources.preview import changes
from flowrt.sources.reading import Reading, RunningFlow
from flowrt.store.ledger import Failure, Ledger


def reread(flow: RunningFlow, failures: Iterable[Failure]) -> Iterator[Write]:
    """Writes that settle each failure: with what its source now gives, or as failed again.

    Of a record file, only the rows that differ from the index are given.
    """
    by_input: defaultdict[str, list[Failure]] = defaultdict(list)
    for failure in failures:
        by_input[failure.input].append(failure)
    with contextlib.closing(Ledger(flow.workspace)) as ledger:
        for name, group in by_input.items():
            left = {(each.collection, each.id): each for each in group}
            try:
                yield from _read_again(flow, _input(flow, ledger, name), ledger, left)
            except UsageError as error:
                yield from (_failed_again(each, str(error)) for each in left.values())


def _input(flow: RunningFlow, ledger: Ledger, name: str) -> Input:
    if spec := History(ledger).spec_of(name):
        # Only the flow has the secrets that a URL needs.
        declared = flow.spec.inputs.get(name)
        if declared and "://" in declared.source and "://" in spec.source:
            spec = spec.model_copy(update={"source": declared.source})
        if spec.source.endswith(LOST_QUERY):
            raise UsageError("its URL's query is not stored; index that URL again")
        source = make_input("", spec)
        if not isinstance(source.place, Stream):
            return source if source.name == name else make_input(name, spec)
    raise UsageError("its source cannot be read again; send it anew")


def _read_again(
    flow: RunningFlow, source: Input, ledger: Ledger, left: dict[Key, Failure]
) -> Iterator[Write]:
    """It takes each failure out of `left` as it settles it."""
    files = {each.file or each.id for each in left.values()}
    # A failure with no stamp is that of a folder.
    folders = tuple(f"{each.id}/" for each in left.values() if not each.stamp)
    reading = Reading(
        flow,
        [source],
        None,
        History(ledger),
        lambda f: f.id in files or f.id.startswith(folders),
        skips=False,
    )
    for change, write in changes(reading.bursts(), ledger, flow.shape, redo=False):
        if left.pop(write.doc.key, None) or change in ("add", "update", "fail"):
            yield write
    while left:
        (collection, id), _ = left.popitem()
        yield Write(Document(id=id, collection=collection), "forget", source.name)


def _failed_again(failure: Failure, why: str) -> Write:
    first = failure.error.partition(_NOT_RETRIED)[0]
    outcome = Outcome("failed", f"{first}{_NOT_RETRIED}{why})", failure.pod)
    doc = Document(id=failure.id, collection=failure.collection)
    return Write(doc, "index", failure.input, failure.origin, outcome, failure.stamp, failure.file)


_NOT_RETRIED = " (not retried: "
