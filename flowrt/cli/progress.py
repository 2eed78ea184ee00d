"""The live display of an index run, and its closing summary."""

import contextlib
import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from datetime import timedelta
from time import monotonic, strftime
from typing import Any

from rich.console import Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.text import Text

from flowrt.cli.output import console, excerpt, note, plain, print_json, stopping, table
from flowrt.runtime.bottleneck import bottleneck_line, busiest_pod, busy_share
from flowrt.runtime.index_run import Report
from flowrt.runtime.writes import Write
from flowrt.sources.reading import Reading
from flowrt.spec.model import FlowSpec

OUTCOMES = ("indexed", "unchanged", "dropped", "deleted", "failed")
_SHOWN_FAILURES = 10
_STOPPING = "stopping in a few seconds; Ctrl-C again quits at once, and is safe"


@dataclass
class Display:
    """What is known of a run besides its report. A `quiet` one says nothing if nothing changed."""

    spec: FlowSpec | None = None
    quiet: bool = False
    total: int | None = None
    # What to say in place of a summary, if there was nothing to do.
    nothing: str = ""
    reading: Reading | None = None

    def follow(self, reading: Reading) -> None:
        self.reading = reading

    @property
    def expected(self) -> int | None:
        return self.reading.expected if self.reading else self.total


@contextlib.contextmanager
def reported(report: Report, as_json: bool, display: Display | None = None) -> Iterator[None]:
    """Show a run's progress, then its summary. A run that is cut short still says what it did."""
    finished, display = False, display or Display()
    try:
        with live(report, display):
            yield
        finished = True
    finally:
        # The exit status tells how the run went, whether or not anybody reads this.
        with contextlib.suppress(BrokenPipeError):
            _print_ending(report, as_json, display, finished)


def _print_ending(report: Report, as_json: bool, display: Display, finished: bool) -> None:
    changed = report.indexed or report.deleted or report.dropped or report.failed
    if not (changed if display.quiet else finished or report.received):
        return
    print_failures(report)
    skipped = display.reading.skipped if display.reading else Counter()
    if as_json:
        print_json(summary(report) | {"skipped": skipped})
    elif display.quiet:
        console().print(f"{strftime('%X')} {_counts_line(report)}")
    elif display.nothing and not (report.received or changed):
        console().print(display.nothing)
    else:
        # What held back a run that was cut short says little.
        print_summary(report, skipped, display.spec if finished else None)
    sys.stdout.flush()


@contextlib.contextmanager
def live(report: Report, display: Display) -> Iterator[None]:
    started, screen = monotonic(), console(stderr=True)
    if not screen.is_terminal:
        yield
        return
    with Live(
        get_renderable=lambda: _frame(report, display.expected, monotonic() - started),
        console=screen,
        transient=True,
        redirect_stdout=False,
    ):
        yield


def _frame(report: Report, expected: int | None, seconds: float) -> RenderableType:
    rate = report.received / max(seconds, 1e-3)
    parts = [f"{rate:,.0f} docs/s"]
    if expected and rate and expected > report.received:
        parts.append(f"{timedelta(seconds=round((expected - report.received) / rate))} left")
    if busiest := busiest_pod(report.pods):
        parts.append(f"busiest: {busiest}")
    pace = _STOPPING if stopping.is_set() else " · ".join(parts)
    counts = f"sent {report.sent:,}, received {report.received:,}, "
    counts += f"pending {report.sent - report.received:,}"
    if report.failed:
        counts += f" · {report.failed:,} failed"
    return Group(ProgressBar(expected, report.received, width=60), Text(f"\n{pace}\n{counts}"))


def summary(report: Report) -> dict[str, Any]:
    counts = ("workers", "done", "failed", "dropped", "retried", "restarts", "busy_seconds")
    return {
        **{name: getattr(report, name) for name in (*OUTCOMES, "known")},
        "seconds": round(report.seconds, 3),
        "pods": {name: {n: getattr(pod, n) for n in counts} for name, pod in report.pods.items()},
        "inputs": _by_input(report),
    }


def _by_input(report: Report) -> dict[str, dict[str, Any]]:
    inputs: dict[str, dict[str, Any]] = {}
    for name in {**report.input_seconds, **report.skipped_inputs, **report.inputs}:
        counts = report.inputs.get(name, Counter())
        processed, failed = counts.total(), counts["failed"] + counts["known"]
        seconds = report.input_seconds.get(name, report.seconds)
        inputs[name] = dict.fromkeys(OUTCOMES, 0) | dict(counts)
        inputs[name] |= {"processed": processed, "succeeded": processed - failed}
        inputs[name] |= {"rate": round(processed / max(seconds, 1e-3), 1)}
        inputs[name] |= {"seconds": round(seconds, 3)}
        if name in report.skipped_inputs:
            inputs[name] |= {"rate": 0, "seconds": 0, "skipped_for": report.skipped_inputs[name]}
    return inputs


def print_summary(
    report: Report, skipped: Counter[str] | None = None, spec: FlowSpec | None = None
) -> None:
    screen = console()
    if any(pod.done or pod.dropped or pod.failed for pod in report.pods.values()):
        pods = table("pod", "workers", "done", "dropped", "failed", "restarts", "busy")
        for name, pod in report.pods.items():
            numbers = (pod.workers, pod.done, pod.dropped, pod.failed, pod.restarts)
            busy = busy_share(report, pod)
            pods.add_row(name, *(f"{number:,}" for number in numbers), f"{busy:.0%}")
        screen.print(pods, "")
    if report.input_seconds:
        inputs = table("input", "processed", "succeeded", "failed", "rows/s", "seconds")
        for name, each in _by_input(report).items():
            done, well = each["processed"], each["succeeded"]
            counts = (f"{number:,.0f}" for number in (done, well, done - well, each["rate"]))
            inputs.add_row(plain(name), *counts, f"{each['seconds']:.1f}")
        screen.print(inputs, "")
    for name, cause in report.skipped_inputs.items():
        screen.print(plain(f"{name} was skipped, because {cause} has failed"), soft_wrap=True)
    if skipped:
        screen.print(skipped_line(skipped), soft_wrap=True)
    screen.print(_counts_line(report), style="bold")
    if spec and (advice := bottleneck_line(report, spec)):
        screen.print(advice, soft_wrap=True)


def _counts_line(report: Report) -> str:
    counts = [f"{getattr(report, name):,} {name}" for name in OUTCOMES if getattr(report, name)]
    if report.known:
        counts.append(f"{report.known:,} known to fail")
    return f"{', '.join(counts) or 'no documents'} in {report.seconds:.1f} s"


def skipped_line(skipped: Counter[str]) -> str:
    kinds = [f"{count:,} {kind}" for kind, count in skipped.most_common(10)]
    others = skipped.total() - sum(count for _, count in skipped.most_common(10))
    return plain("skipped: " + ", ".join(kinds + [f"{others:,} others"] * bool(others)))


def print_preview(changes: Iterable[tuple[str, Write]], reading: Reading, as_json: bool) -> None:
    """One line for each change, then the counts. As JSON, the counts of a real run's summary."""
    counts: Counter[str] = Counter()
    for change, write in changes:
        counts[change] += 1
        if not as_json and change not in ("unchanged", "known"):
            why = f": {write.unreadable.reason}" if write.unreadable else ""
            print(excerpt(f"{change} {write.doc.id}{why}", 5000))
    for settled in reading.settled.values():
        counts.update(settled)
    if as_json:
        totals = {"indexed": counts["add"] + counts["update"], "unchanged": counts["unchanged"]}
        totals |= {"dropped": 0, "deleted": counts["delete"], "failed": counts["fail"]}
        print_json(totals | {"known": counts["known"], "skipped": reading.skipped, "dry_run": True})
        return
    if reading.skipped:
        print(skipped_line(reading.skipped))
    parts = [f"{counts[each]:,} to {each}" for each in ("add", "update", "delete")]
    parts += [
        f"{counts['fail'] + counts['known']:,} unreadable",
        f"{counts['unchanged']:,} unchanged",
    ]
    print("dry run: " + ", ".join(parts))


def print_failures(report: Report) -> None:
    for id, pod, error, origin in report.failures[:_SHOWN_FAILURES]:
        place = f"{origin}: {id}" if origin and origin != id else id
        note(excerpt(f"failed: {place}: in {pod}: {error}", 1000))
    if report.failed > _SHOWN_FAILURES:
        note(f"and {report.failed - _SHOWN_FAILURES:,} more; `flowrt failed` lists them")
