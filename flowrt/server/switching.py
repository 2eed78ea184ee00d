"""Follow a cut-over: start the new workspace's flow beside the old one, then swap them."""

import contextlib
import logging
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from time import monotonic

from flowrt.errors import DocumentError, FlowrtError, WorkspaceError
from flowrt.flow import Flow
from flowrt.server.service import Served, Service
from flowrt.spec.model import FlowSpec
from flowrt.store.succession import current

log = logging.getLogger("flowrt.server")

_RETRY_SECONDS = 10.0

# For a workspace, the ways to load its query flow, in the order in which they are tried.
Loaders = Callable[[Path], Iterable[Callable[[], FlowSpec]]]


class Switcher:
    """Call `tick` in the event loop. No query waits for it, and none is cut off."""

    def __init__(self, service: Service, loaders: Loaders, queue: int) -> None:
        self._service, self._loaders, self._queue = service, loaders, queue
        self._thread = ThreadPoolExecutor(1, "flowrt-switch")
        self._starting: Future[Flow] | None = None
        self._retiring: list[Served] = []
        self._flows: list[Flow] = []
        self._lock, self._closed = threading.Lock(), False
        self._not_before, self._last_error = 0.0, ""

    def tick(self) -> None:
        for old in [each for each in self._retiring if not (each.window.requests or each.waiting)]:
            self._retiring.remove(old)
            self._thread.submit(self._stop, old.flow)
        # A server that writes holds the lock that a cut-over needs.
        if self._service.writes or not (served := self._service.queries):
            return
        try:
            if self._starting and self._starting.done():
                starting, self._starting = self._starting, None
                self._service.queries = Served(flow := starting.result(), self._queue)
                self._retiring.append(served)
                self._last_error = ""
                log.info("switched to %s, with %s", flow.workspace, flow.spec.path)
            elif not self._starting and monotonic() >= self._not_before:
                workspace = current(served.flow.workspace)
                if workspace != served.flow.workspace:
                    self._starting = self._thread.submit(self._start, workspace)
        except Exception as error:
            self._not_before = monotonic() + _RETRY_SECONDS
            if self._last_error != str(error):
                log.error("still serving %s: %s", served.flow.workspace, error)
            self._last_error = str(error)

    def _start(self, workspace: Path) -> Flow:
        misfits = []
        for load in self._loaders(workspace):
            try:
                return self._started(Flow(load(), workspace, lazy=True))
            except WorkspaceError as error:
                misfits.append(error)
        raise misfits[0]

    def _started(self, flow: Flow) -> Flow:
        with contextlib.ExitStack() as on_failure:
            with self._lock:
                if self._closed:
                    raise FlowrtError("the server is stopping")
                self._flows.append(flow.__enter__())
            on_failure.callback(self._stop, flow)
            flow.start()
            # An encoder that is not declared as one shows only in a search whether it fits.
            with contextlib.suppress(DocumentError):
                flow.search("ready", top_k=1)
            on_failure.pop_all()
        return flow

    def _stop(self, flow: Flow) -> None:
        flow.close()
        with self._lock, contextlib.suppress(ValueError):
            self._flows.remove(flow)

    def close(self) -> None:
        with self._lock:
            self._closed, flows = True, list(self._flows)
        for flow in flows:
            flow.close()
        self._thread.shutdown()
