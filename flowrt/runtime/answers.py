"""What a worker tells the gateway about a task."""

import traceback
from collections.abc import Sequence

from flowrt.batch import Batch
from flowrt.document import Outcome
from flowrt.errors import FlowrtError, describe
from flowrt.routing.events import Part
from flowrt.runtime.runner import STOPS_THE_RUN, Runner
from flowrt.transport import frames
from flowrt.transport.sockets import WorkerEnd


def send_done(
    end: WorkerEnd, task: int, seconds: float, batches: Sequence[Batch], parts: Sequence[Part]
) -> None:
    embedded, ends, changes = False, [], []
    for part, given in zip(parts, batches):
        result = part.batch
        if result and result is not given:
            embedded = embedded or (result.has_embeddings() and not given.has_embeddings())
        ends.append([part.done, part.outcomes])
        changes.append(result and result.changes_from(given))
    end.send([frames.DONE, task, seconds, embedded, ends], changes)


def send_error(end: WorkerEnd, runner: Runner, task: int, error: Exception) -> None:
    if isinstance(error, STOPS_THE_RUN):
        give_up(end, error)
    else:
        runner.explain(error)
        end.send([frames.RAISED, task, Outcome.of(error)])


def give_up(end: WorkerEnd, error: Exception, prefix: str = "") -> None:
    if isinstance(error, FlowrtError):
        end.send([frames.FATAL, str(error), error.exit_status])
    else:
        message = prefix + describe(error) + "\n" + "".join(traceback.format_exception(error))
        end.send([frames.FATAL, message.rstrip(), 1])
