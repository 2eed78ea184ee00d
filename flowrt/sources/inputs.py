"""From what a user names to the files that it stands for."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path

from flowrt.errors import UsageError

STANDARD_INPUT = "-"
_MANUAL = "flowrt://manual"


@dataclass(frozen=True)
class InputOptions:
    id_field: str | None = None
    text_fields: tuple[str, ...] = ()
    limit: int | None = None


@dataclass(frozen=True)
class Input:
    """`path` is None for standard input."""

    name: str
    path: Path | None


def resolve_inputs(given: Sequence[str], declared: Mapping[str, str]) -> list[Input]:
    if not given and not declared:
        raise UsageError("name a file or folder to read, or add `inputs` to the flow")
    named = [_named(each) for each in given] or list(declared.items())
    return list(dict.fromkeys(_input(name, written) for name, written in named))


def _named(written: str) -> tuple[str, str]:
    found = re.fullmatch(r"([\w-]+)=(.+)", written)
    return (found[1], found[2]) if found and not os.path.exists(written) else ("", written)


def _input(name: str, written: str) -> Input:
    if written == STANDARD_INPUT:
        return Input(name or "stdin", None)
    path = Path(str(files("flowrt_manual")) if written == _MANUAL else written).resolve()
    if not path.exists():
        raise UsageError(f"the input {written} does not exist")
    return Input(name or str(path), path)


def walk(folder: Path, workspace: Path) -> Iterator[Path]:
    """The files below a folder in sorted order, without hidden ones and the workspace."""
    for parent, folders, names in os.walk(folder):
        kept = (each for each in folders if not each.startswith("."))
        folders[:] = sorted(each for each in kept if Path(parent, each) != workspace)
        yield from (Path(parent, name) for name in sorted(names) if not name.startswith("."))
