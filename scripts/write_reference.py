"""Write the reference pages from the schema, the commands and the executors' docstrings."""

import inspect
import sys
from importlib.metadata import entry_points
from pathlib import Path

import click

from flowrt.cli import main
from flowrt.loading import parameters
from flowrt.spec import reference

DOCS = Path(__file__).parent.parent / "docs"
GENERATED = "<!-- Written by scripts/write_reference.py. -->\n"
COMMON_OPTIONS = {"workspace", "verbose", "debug", "help"}


def flow_page():
    return (
        "# Reference: flow files\n\n`flowrt schema` prints the same keys as a JSON Schema for "
        f"editors.\n\n{reference.key_tables()}\n## Jina's spellings\n\n{reference.jina_table()}"
    )


def command_page():
    lines = [
        "# Reference: commands\n",
        "Every command takes `-w/--workspace DIR` (default `./workspace`), `-v` to log each "
        "request's route, and `--debug` to show tracebacks. Results go to standard output, and "
        "progress and logs to standard error.\n",
        "| exit status | meaning |\n|---|---|\n| 0 | done |\n| 1 | the run could not go on |\n"
        "| 2 | wrong usage, flow or workspace |\n| 3 | finished, but some documents failed |\n"
        "| 130 | interrupted |\n",
    ]
    for name, command in sorted(main.commands.items()):
        context = click.Context(command, info_name=name)
        usage = " ".join(command.collect_usage_pieces(context)[1:])
        lines += [f"## flowrt {name} {usage}".strip() + "\n", inspect.cleandoc(command.help) + "\n"]
        own = (each for each in command.params if each.name not in COMMON_OPTIONS)
        own = (each for each in own if isinstance(each, click.Option))
        records = [record for each in own if (record := each.get_help_record(context))]
        lines += [f"- `{option}`: {text}" for option, text in records] + [""] * bool(records)
    return "\n".join(lines)


def executor_page():
    lines = ["# Reference: built-in executors\n", "Name one in `uses`; arguments go in `with`.\n"]
    for entry in sorted(entry_points(group="flowrt.executors"), key=lambda each: each.name):
        if not entry.module.startswith("flowrt_executors."):
            continue
        cls = entry.load()
        about, _, arguments = inspect.getdoc(cls).partition("\nArgs:\n")
        lines += [f"## {entry.name}\n", about.strip() + "\n"]
        meanings = {}
        for line in arguments.replace("\n        ", " ").splitlines():
            name, _, meaning = line.strip().partition(": ")
            meanings[name] = meaning
        if signature := parameters(cls):
            lines += ["| argument | default | meaning |", "|---|---|---|"]
            for name, each in signature.items():
                default = "" if each.default in (None, "") else f"`{each.default}`"
                default = "required" if each.default is each.empty else default
                lines.append(f"| `{name}` | {default} | {meanings[name]} |")
            lines.append("")
    return "\n".join(lines)


PAGES = {
    "reference-flows.md": flow_page,
    "reference-commands.md": command_page,
    "reference-executors.md": executor_page,
}

if __name__ == "__main__":
    folder = Path(sys.argv[1]) if sys.argv[1:] else DOCS
    for file_name, page in PAGES.items():
        (folder / file_name).write_text(GENERATED + page())
