"""The errors that flowrt raises, and those that an executor raises to steer it."""

import difflib
import traceback
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path


class FlowrtError(Exception):
    """An error whose message says all that a user needs."""

    exit_status = 1


class RunError(FlowrtError):
    """The run cannot go on."""


class UsageError(FlowrtError):
    """A wrong option or argument."""

    exit_status = 2


class WorkspaceError(UsageError):
    """A workspace is missing, damaged, in use, or does not fit the flow."""


@dataclass(frozen=True, order=True)
class Problem:
    """One mistake in a flow file."""

    file: str
    line: int
    message: str

    def __str__(self) -> str:
        return f"{self.file}:{self.line}: {self.message}"


class FlowError(UsageError):
    """Every mistake found in a flow."""

    def __init__(self, problems: Sequence[Problem]) -> None:
        self.problems = sorted(set(problems))
        super().__init__("\n".join(map(str, self.problems)))


class DocumentError(FlowrtError):
    """A document or query failed in a pod."""

    def __init__(self, id: str, pod: str, error: str, permanent: bool = False) -> None:
        self.id, self.pod, self.error, self.permanent = id, pod, error, permanent
        super().__init__(f"{f'document {id!r}' if id else 'a document'} failed in {pod}: {error}")


class TransientError(Exception):
    """Raised by an executor: the same call may succeed later, so it is tried again."""

    def __init__(self, message: str = "", retry_after: float | str | None = 0.0) -> None:
        super().__init__(message)
        try:
            self.retry_after = max(0.0, float(retry_after or 0))
        except ValueError:
            # A Retry-After header may hold a date. The usual back-off then applies.
            self.retry_after = 0.0


class PermanentError(Exception):
    """Raised by an executor: the document itself is bad, so trying again is pointless."""


class FatalError(RunError):
    """Raised by an executor: no document can succeed, so the run stops."""


def nearest(name: str, choices: Iterable[str]) -> str | None:
    """The choice that a name may be a typo of."""
    by_lower_case = {choice.lower(): choice for choice in sorted(choices)}
    close = difflib.get_close_matches(name.lower(), by_lower_case, n=1)
    return by_lower_case[close[0]] if close else None


def suggest(name: str, choices: Iterable[str]) -> str:
    """The end of a message about an unknown name: the nearest valid one, or all of them."""
    known = sorted(choices)
    if close := nearest(name, known):
        return f"Did you mean `{close}`?"
    return f"The choices are: {', '.join(known)}." if known else "There are none to choose from."


def describe(error: BaseException) -> str:
    """One line for an exception: its message and, unless that is enough, where it was raised."""
    if isinstance(error, FlowrtError | PermanentError | TransientError):
        text = str(error)
    else:
        text = f"{type(error).__name__}: {error}"
        package = str(Path(__file__).parent) + "/"
        frames = traceback.extract_tb(error.__traceback__)
        if outside := [frame for frame in frames if not frame.filename.startswith(package)]:
            own = [frame for frame in outside if "/lib/python" not in frame.filename]
            frame = (own or outside)[-1]
            text += f" ({Path(frame.filename).name}:{frame.lineno}, in {frame.name})"
    return text[:2000].encode(errors="backslashreplace").decode()
