"""The loop of one worker, the same under every launcher."""

import contextlib
import gc
import os
import sys
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from time import monotonic
from typing import Any

from flowrt.executor import Context, Encoder, Executor, SearchTraits
from flowrt.loading import Recipe
from flowrt.routing.crew import ALIVE_INTERVAL
from flowrt.runtime.answers import give_up, send_done, send_error
from flowrt.runtime.runner import Runner
from flowrt.transport import frames
from flowrt.transport.curve import Ticket
from flowrt.transport.mailbox import Offer
from flowrt.transport.sockets import WorkerEnd

_TASK_OBJECTS = 20_000


@dataclass(frozen=True)
class Setup:
    """All that a worker is told. `context` holds the plain fields of a Context."""

    recipe: dict[str, Any]
    context: dict[str, Any]
    batch_size: int
    env: dict[str, str]
    sys_path: list[str]
    # The file and line of its pod, for a message about its arguments.
    place: str = ""


class Worker:
    def __init__(self, address: str | Ticket, number: int, owns_process: bool = True) -> None:
        self.end = WorkerEnd(address, number)
        self.owns_process = owns_process
        self._last_heard = 0.0

    def run(self) -> None:
        with contextlib.closing(self.end):
            self.end.send([frames.HELLO, self.end.is_local])
            header, _ = self.end.receive()
            if header[0] != frames.SETUP:
                return
            setup = Setup(**header[1])
            if offer := header[2]:
                self.end.accept_mailbox(Offer(*offer))
            try:
                executor, context = self._build(setup)
                if executor.is_async():
                    from flowrt.runtime.async_worker import start

                    serve = start(self.end, executor, setup.batch_size, context)
                    if self.owns_process:
                        # Each collection walks every waiting call, and stalls them all.
                        gc.freeze()
                        gc.set_threshold(50_000)
                else:
                    runner = Runner(executor, setup.batch_size, self._alive, context)
                    executor.open(context)
                    serve = partial(self._serve, runner)
            except Exception as error:
                place = setup.place and f"{setup.place}: "
                give_up(self.end, error, f"{place}{setup.context['pod']} cannot start: ")
                return
            self.end.send([frames.READY])
            serve()

    def _build(self, setup: Setup) -> tuple[Executor, Context]:
        typed: dict[str, Any] = {
            "workspace": Path(setup.context["workspace"]),
            "later": SearchTraits(*setup.context.get("later", ())),
        }
        context = Context(**setup.context | typed, alive=self._alive)
        if self.owns_process:
            _adopt(setup, context.threads)
        executor = Recipe(**setup.recipe).build()
        if isinstance(executor, Encoder):
            executor._fingerprint = context.fingerprint
        if executor.overrides("index") and not context.read_only:
            context.folder.mkdir(parents=True, exist_ok=True)
        return executor, context

    def _serve(self, runner: Runner) -> None:
        usual = gc.get_threshold()
        if self.owns_process:
            gc.freeze()
        while (message := self.end.receive())[0][0] == frames.TASK:
            # A task's documents are no garbage, so the collector waits for them to go.
            if self.owns_process and usual[0]:
                gc.set_threshold(max(usual[0], _TASK_OBJECTS))
            (_, task, call), batches = message
            started = self._last_heard = monotonic()
            try:
                parts = runner.run(call, batches)
            except Exception as error:
                send_error(self.end, runner, task, error)
            else:
                send_done(self.end, task, monotonic() - started, batches, parts)
                del parts
            del message, batches
            if self.owns_process:
                gc.set_threshold(usual[0])
        runner.executor.close()
        runner.close()

    def _alive(self, wait: float = 0.0) -> None:
        now = monotonic()
        if wait or now - self._last_heard > ALIVE_INTERVAL:
            self._last_heard = now
            self.end.send([frames.ALIVE, wait])


def _adopt(setup: Setup, threads: int) -> None:
    """Give this process its pod's environment and share of the cores."""
    for name in ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "RAYON_NUM_THREADS"):
        os.environ[name] = str(threads)
    os.environ.update(setup.env)
    sys.path.extend(path for path in setup.sys_path if path not in sys.path)
    if threads > 1:
        # NumPy is loaded already, and read its thread count then.
        from threadpoolctl import threadpool_limits

        threadpool_limits(threads)
