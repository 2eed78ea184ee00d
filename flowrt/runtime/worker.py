"""The loop of one worker, the same under every launcher."""

import contextlib
import os
import sys
import traceback
from dataclasses import dataclass
from pathlib import Path
from time import monotonic
from typing import Any

from flowrt.batch import Batch
from flowrt.document import Outcome
from flowrt.errors import FlowrtError, describe
from flowrt.executor import Context, Encoder, Executor
from flowrt.loading import Recipe
from flowrt.routing.core import ALIVE_INTERVAL
from flowrt.runtime.runner import STOPS_THE_RUN, Runner
from flowrt.transport import frames
from flowrt.transport.sockets import WorkerEnd


@dataclass(frozen=True)
class Setup:
    """All that a worker is told. `context` holds the plain fields of a Context."""

    recipe: dict[str, Any]
    context: dict[str, Any]
    batch_size: int
    env: dict[str, str]
    sys_path: list[str]


class Worker:
    def __init__(self, address: str, number: int, owns_process: bool = True) -> None:
        self.end = WorkerEnd(address, number)
        self.owns_process = owns_process
        self._last_heard = 0.0

    def run(self) -> None:
        with contextlib.closing(self.end):
            self.end.send([frames.HELLO])
            header, _ = self.end.receive()
            if header[0] != frames.SETUP:
                return
            setup = Setup(**header[1])
            try:
                executor = self._open(setup)
            except Exception as error:
                self._give_up(error, f"{setup.context['pod']} cannot start: ")
                return
            self.end.send([frames.READY])
            runner = Runner(executor, setup.batch_size, self._alive)
            while (message := self.end.receive())[0][0] == frames.TASK:
                (_, task, call), batches = message
                self._answer(runner, task, call, batches)
                del message, batches
            executor.close()

    def _open(self, setup: Setup) -> Executor:
        paths: dict[str, Any] = {"workspace": Path(setup.context["workspace"])}
        context = Context(**setup.context | paths, alive=self._alive)
        if self.owns_process:
            _adopt(setup, context.threads)
        executor = Recipe(**setup.recipe).build()
        if isinstance(executor, Encoder):
            executor._fingerprint = context.fingerprint
        if executor.overrides("index") and not context.read_only:
            context.folder.mkdir(parents=True, exist_ok=True)
        executor.open(context)
        return executor

    def _answer(self, runner: Runner, task: int, call: str, batches: list[Batch]) -> None:
        started = self._last_heard = monotonic()
        try:
            parts = runner.run(call, batches)
        except STOPS_THE_RUN as error:
            self._give_up(error)
        except Exception as error:
            runner.explain(error)
            self.end.send([frames.RAISED, task, Outcome.of(error)])
        else:
            embedded = any(
                part.batch and part.batch.has_embeddings() and not batch.has_embeddings()
                for part, batch in zip(parts, batches)
            )
            ends = [[part.done, part.outcomes] for part in parts]
            header = [frames.DONE, task, monotonic() - started, embedded, ends]
            self.end.send(header, [part.batch for part in parts])

    def _alive(self, wait: float = 0.0) -> None:
        now = monotonic()
        if wait or now - self._last_heard > ALIVE_INTERVAL:
            self._last_heard = now
            self.end.send([frames.ALIVE, wait])

    def _give_up(self, error: Exception, prefix: str = "") -> None:
        if isinstance(error, FlowrtError):
            self.end.send([frames.FATAL, str(error), error.exit_status])
        else:
            message = prefix + describe(error) + "\n" + "".join(traceback.format_exception(error))
            self.end.send([frames.FATAL, message.rstrip(), 1])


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
