"""The `flowrt` command. Commands import what they need when they run, so `--help` is quick."""

import atexit
import contextlib
import gc
import importlib
import os
import pkgutil
import signal
import sys
from collections.abc import Iterator
from time import monotonic
from typing import Any

import click

from flowrt.cli import commands
from flowrt.cli.options import Command, Section
from flowrt.cli.output import INTERRUPTED, note, stopping
from flowrt.errors import FlowrtError

# A wrapper such as `timeout` or `uv run` passes on a signal that its child has already got.
_ECHO_SECONDS = 0.1
_SHOW_CURSOR = b"\x1b[?25h\n"


@contextlib.contextmanager
def _interruptible() -> Iterator[None]:
    """The first Ctrl-C or SIGTERM unwinds the command. The second ends the process at once."""
    first = 0.0

    def interrupt(number: int, frame: object) -> None:
        nonlocal first
        if not first:
            first = monotonic()
            stopping.set()
            raise KeyboardInterrupt
        if monotonic() - first > _ECHO_SECONDS:
            with contextlib.suppress(OSError):
                os.write(2, _SHOW_CURSOR * os.isatty(2) + b"interrupted\n")
            # As safe as any crash: the workers end with this process, and commits are whole.
            os._exit(INTERRUPTED)

    before = {each: signal.signal(each, interrupt) for each in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield
    finally:
        if not first:
            for number, handler in before.items():
                signal.signal(number, handler)


@contextlib.contextmanager
def _errors_reported(ctx: click.Context) -> Iterator[None]:
    """Every error is `error: ...` on standard error, and ends with its kind's exit status."""
    try:
        yield
    except click.exceptions.NoArgsIsHelpError:
        raise
    except click.UsageError as error:
        note(f"error: {error.format_message()}\nSee `{(error.ctx or ctx).command_path} --help`.")
        sys.exit(error.exit_code)
    except KeyboardInterrupt:
        note("interrupted")
        sys.exit(INTERRUPTED)
    except BrokenPipeError:
        # The reader, such as `head`, has what it wanted.
        sys.exit(0)
    except (FlowrtError, OSError) as error:
        if ctx.meta.get("debug"):
            raise
        note(f"error: {error}")
        sys.exit(error.exit_status if isinstance(error, FlowrtError) else 1)
    finally:
        for stream in (sys.stdout, sys.stderr):
            try:
                stream.flush()
            except OSError:
                # What cannot be written must not fail again as the interpreter exits.
                os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


class _Commands(click.Group):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        with _errors_reported(ctx):
            return super().parse_args(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        with _errors_reported(ctx), _interruptible():
            try:
                return super().invoke(ctx)
            finally:
                with contextlib.suppress(BrokenPipeError):
                    sys.stdout.flush()

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        width = max(map(len, self.commands))
        for section in Section:
            rows = [
                (name.ljust(width), each.get_short_help_str(limit=200))
                for name, each in sorted(self.commands.items())
                if isinstance(each, Command) and each.section is section
            ]
            with formatter.section(section.value):
                formatter.write_dl(rows)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="flowrt")
def main() -> None:
    """Index and search documents through a flow described in YAML.

    \b
    To begin:
      flowrt init
      flowrt index flows/index.yml YOUR_FOLDER
      flowrt query "a question"
    """
    # Collecting every module's objects would be most of the time that an exit takes.
    atexit.register(gc.freeze)


for _module in pkgutil.iter_modules(commands.__path__, f"{commands.__name__}."):
    for _value in vars(importlib.import_module(_module.name)).values():
        if isinstance(_value, Command):
            main.add_command(_value)
