"""Run inputs in waves: a wave starts once every row of the one before it has ended."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from time import monotonic

from flowrt.errors import FlowrtError, RunError, UsageError
from flowrt.routing.window import Window
from flowrt.runtime.index_run import Report, Runs, Steps
from flowrt.runtime.writer import Writer
from flowrt.runtime.writes import Write
from flowrt.spec.model import FlowSpec
from flowrt.spec.schema import InputSpec
from flowrt.spec.waves import pace_of, waves_of

# The name that stands for all inputs which the flow does not declare. They share the first wave.
OTHERS = ""

# An input's writes, in bursts. Each burst is published in full before the next is taken.
Source = Callable[[str], Iterable[Iterable[Write]]]


class Waves:
    def __init__(
        self, spec: FlowSpec, writer: Writer, window: Window, report: Report, redo: bool
    ) -> None:
        self._spec, self._window, self._report = spec, window, report
        self._runs = Runs(writer, report, redo)
        # By input, the failed input that it needs, at whatever remove; for a failed one, itself.
        self._blame: dict[str, str] = {}
        self._errors: dict[str, FlowrtError] = {}

    def run(
        self,
        names: Iterable[str],
        writes: Source,
        removals: Source,
        has_known_failures: Callable[[str], bool] = lambda name: False,
    ) -> None:
        """Removals go last and in reverse, so that no row outlives one that it refers to."""
        waves, wanted = waves_of(self._spec.inputs) or [[]], set(names)
        waves[0].append(OTHERS)
        for wave in waves:
            started = [name for name in wave if self._may_start(name, name in wanted)]
            self._run_wave(started, writes)
            for name in started:
                counts = self._report.inputs.get(name, Counter())
                has_failed = counts["failed"] or counts["known"] or has_known_failures(name)
                if has_failed or name in self._errors:
                    self._blame[name] = name
        wanted -= self._report.skipped_inputs.keys()
        for wave in reversed(waves):
            self._raise_errors()
            self._run_wave([name for name in wave if name in wanted], removals)
        self._raise_errors()

    def _input(self, name: str) -> InputSpec:
        return self._spec.inputs.get(name) or InputSpec(source="-")

    def _may_start(self, name: str, is_wanted: bool) -> bool:
        spec = self._input(name)
        if causes := [self._blame[each] for each in spec.needs if each in self._blame]:
            self._blame[name] = causes[0]
            if is_wanted and pace_of(spec, self._spec.options).skips:
                self._report.skipped_inputs[name] = causes[0]
                return False
        return is_wanted

    def _run_wave(self, names: Sequence[str], source: Source) -> None:
        at_once = max(1, min(self._spec.options.inputs_at_once, len(names)))
        self._runs.drive((self._steps(name, source, at_once) for name in names), at_once)

    def _steps(self, name: str, source: Source, at_once: int) -> Steps:
        window = replace(self._window, max_bytes=self._window.max_bytes // at_once)
        size, started = self._spec.options.request_size, monotonic()
        if rows := pace_of(self._input(name), self._spec.options).rows:
            # A request for each row, so that a slow one holds no other's place.
            window.max_requests, size = rows, 1
        run = self._runs.new(window)
        try:
            for burst in source(name):
                yield from run.steps(burst, size)
        except (RunError, UsageError) as error:
            if run.has_halted:
                raise
            # Its file is unfit, or nearly all of its rows fail. That stops no other input.
            self._errors[name] = error
        finally:
            if name != OTHERS:
                seconds = self._report.input_seconds
                seconds[name] = seconds.get(name, 0.0) + monotonic() - started

    def _raise_errors(self) -> None:
        if self._errors:
            lines = [f"{name}: {e}" if name else str(e) for name, e in self._errors.items()]
            raise type(next(iter(self._errors.values())))("\n".join(lines))
