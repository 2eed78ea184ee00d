"""Whole runs over a flow's inputs: a sync, its preview, and a retry of what has failed."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Protocol

from flowrt.routing.window import Window
from flowrt.runtime.index_run import Report
from flowrt.runtime.waves import Waves
from flowrt.runtime.writer import Writer
from flowrt.runtime.writes import Write
from flowrt.sources.history import History
from flowrt.sources.preview import Change, changes
from flowrt.sources.reading import Reading
from flowrt.sources.retrying import Retry
from flowrt.sources.survey import Order, RunningFlow
from flowrt.sources.syncing import Sync
from flowrt.store.ledger import Ledger
from flowrt.store.manifest import MANIFEST_FILE

__all__ = ["Order", "Preview", "preview", "retry", "sync"]

Preview = tuple[Sync, Iterator[tuple[Change, Write]]]

_PREFETCH_FOR_STORES = 128


class WritingFlow(RunningFlow, Protocol):
    @property
    def writer(self) -> Writer: ...
    def window(self) -> Window: ...
    def reporting(self, report: Report) -> contextlib.AbstractContextManager[None]: ...


def sync(
    flow: WritingFlow, order: Order, report: Report, on_start: Callable[[Reading], None]
) -> Report:
    # First, because it creates and locks the workspace.
    writer = flow.writer
    with contextlib.closing(Ledger(flow.workspace, write=True)) as ledger:
        history = History(ledger)
        history.note_inputs(order.inputs)
        run = Sync(flow, order, history)
        on_start(reading := run.reading)
        try:
            with flow.reporting(report):
                run.begin()
                waves = Waves(flow.spec, writer, _window(flow), report, order.redo)
                waves.run(reading.turns, reading.bursts, run.removals, run.has_known_failures)
        finally:
            run.add_to(report)
        history.note_records(reading.record_files())
    run.raise_if_refused()
    return report


def _window(flow: WritingFlow) -> Window:
    """Where every pod only stores, the usual window fills while one commit reaches the disk."""
    window, spec = flow.window(), flow.spec
    if "prefetch" not in spec.options.model_fields_set and all(pod.holds for pod in spec.pods):
        window.max_requests = _PREFETCH_FOR_STORES
    return window


@contextlib.contextmanager
def preview(flow: RunningFlow, order: Order) -> Iterator[Preview]:
    with contextlib.ExitStack() as closing:
        ledger = None
        if (flow.workspace / MANIFEST_FILE).exists():
            ledger = closing.enter_context(contextlib.closing(Ledger(flow.workspace)))
        run = Sync(flow, order, History(ledger) if ledger else None)
        yield run, changes(run.bursts(), ledger, flow.shape, order.redo)


def retry(flow: WritingFlow, report: Report) -> Report:
    waves = Waves(flow.spec, flow.writer, flow.window(), report, redo=True)
    with contextlib.closing(Ledger(flow.workspace)) as ledger, flow.reporting(report):
        again = Retry(flow, ledger)
        waves.run(again.names, again.writes, again.removals)
    return report
