"""The live display of an index run, and its closing summary."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from datetime import timedelta
from time import monotonic
from typing import Any

from rich.console import Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.text import Text

from flowrt.cli.output import console, excerpt, print_json, table
from flowrt.routing.lane import PodStats
from flowrt.runtime.index_run import Report

OUTCOMES = ("indexed", "unchanged", "dropped", "deleted", "failed")
_SHOWN_FAILURES = 10


@contextlib.contextmanager
def reported(
    report: Report, as_json: bool, expected: Callable[[], int | None] = lambda: None
) -> Iterator[None]:
    """Show a run's progress, then its summary. A run that is cut short still says what it did."""
    finished = False
    try:
        with _live(report, expected):
            yield
        finished = True
    finally:
        if finished or report.received:
            print_failures(report)
            if as_json:
                print_json(summary(report))
            else:
                print_summary(report)


@contextlib.contextmanager
def _live(report: Report, expected: Callable[[], int | None]) -> Iterator[None]:
    started, screen = monotonic(), console(stderr=True)
    if not screen.is_terminal:
        yield
        return
    with Live(
        get_renderable=lambda: _frame(report, expected(), monotonic() - started),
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
    parts.append(
        f"sent {report.sent:,}, received {report.received:,}, "
        f"pending {report.sent - report.received:,}"
    )
    if report.failed:
        parts.append(f"{report.failed:,} failed")
    if busiest := busiest_pod(report.pods):
        parts.append(f"busiest: {busiest}")
    return Group(ProgressBar(expected, report.received, width=60), Text("\n" + " · ".join(parts)))


def busiest_pod(pods: Mapping[str, PodStats]) -> str | None:
    worked = [name for name, stats in pods.items() if stats.busy_seconds]
    return max(worked, key=lambda name: pods[name].busy_seconds / pods[name].workers, default=None)


def summary(report: Report) -> dict[str, Any]:
    counts = ("workers", "done", "failed", "dropped", "retried", "restarts", "busy_seconds")
    return {
        **{name: getattr(report, name) for name in (*OUTCOMES, "known")},
        "seconds": round(report.seconds, 3),
        "pods": {name: {n: getattr(pod, n) for n in counts} for name, pod in report.pods.items()},
        "inputs": {
            name: dict.fromkeys(OUTCOMES, 0) | dict(counted)
            for name, counted in report.inputs.items()
        },
    }


def print_summary(report: Report) -> None:
    screen = console()
    if busiest_pod(report.pods):
        pods = table("pod", "workers", "done", "dropped", "failed", "restarts", "busy")
        for name, pod in report.pods.items():
            numbers = (pod.workers, pod.done, pod.dropped, pod.failed, pod.restarts)
            busy = pod.busy_seconds / pod.workers / max(report.seconds, 1e-3)
            pods.add_row(name, *(f"{number:,}" for number in numbers), f"{busy:.0%}")
        screen.print(pods, "")
    counts = [f"{getattr(report, name):,} {name}" for name in OUTCOMES if getattr(report, name)]
    if report.known:
        counts.append(f"{report.known:,} known to fail")
    screen.print(f"{', '.join(counts) or 'no documents'} in {report.seconds:.1f} s", style="bold")


def print_failures(report: Report) -> None:
    screen = console(stderr=True)
    for id, pod, error, origin in report.failures[:_SHOWN_FAILURES]:
        place = f"{origin}: {id}" if origin and origin != id else id
        screen.print(excerpt(f"failed: {place}: in {pod}: {error}", 1000), soft_wrap=True)
    if report.failed > _SHOWN_FAILURES:
        screen.print(f"and {report.failed - _SHOWN_FAILURES:,} more; `flowrt failed` lists them")
