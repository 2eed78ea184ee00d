"""The YAML or TOML block at the top of a Markdown file."""

import itertools
import re
import tomllib
from collections.abc import Iterator
from typing import Any

import yaml

from flowrt.errors import PermanentError
from flowrt.sources.formats import MAX_NESTING
from flowrt.spec.variables import retype

_YAML = re.compile(r"\s*---[ \t]*\n(.{0,65536}?\n)(?:---|\.\.\.)[ \t]*(?:\n|\Z)", re.DOTALL)
_TOML = re.compile(r"\s*\+\+\+[ \t]*\n(.{0,65536}?\n)\+\+\+[ \t]*(?:\n|\Z)", re.DOTALL)
_MAX_VALUES = 10_000


class _Loader(yaml.BaseLoader):
    """YAML's own rules would read `007` as 7, `NO` as false and `12:30` as 750."""

    def construct_scalar(self, node: Any) -> Any:
        text = node.value
        if node.style:
            return text
        if re.fullmatch(r"\d{4}-\d\d-\d\d \d\d:\d\d\S*", text):
            return text.replace(" ", "T")
        if re.fullmatch(r"-?(0|[1-9]\d*)\.\d+", text):
            return float(text)
        return None if text in ("null", "~") else retype(text)


def split(text: str) -> tuple[str, dict[str, Any]]:
    """The text below the block, and the block's values."""
    if not (found := _YAML.match(text) or _TOML.match(text)):
        return text, {}
    try:
        matter = yaml.load(found[1], _Loader) if found.re is _YAML else tomllib.loads(found[1])
    except (yaml.YAMLError, ValueError, OverflowError, RecursionError):
        matter = None
    if not isinstance(matter, dict):
        # Two rules with prose between them, or a slip: either way it stays searchable.
        return text, {}
    return text[found.end() :].lstrip("\n"), _plain(matter, itertools.count(), 0)


def _plain(value: Any, counter: Iterator[int], depth: int) -> Any:
    """A copy within bounds, since YAML's aliases can make a few lines stand for gigabytes."""
    if depth > MAX_NESTING or next(counter) > _MAX_VALUES:
        raise PermanentError(
            f"its front matter has over {_MAX_VALUES} values, or nests over {MAX_NESTING} deep"
        )
    if isinstance(value, dict):
        return {_whole(str(name)): _plain(v, counter, depth + 1) for name, v in value.items()}
    if isinstance(value, list):
        return [_plain(each, counter, depth + 1) for each in value]
    if isinstance(value, str):
        return _whole(value)
    return str(value) if isinstance(value, int) and abs(value) >= 1 << 63 else value


def _whole(text: str) -> str:
    """YAML leaves an emoji that is written as two escapes in halves."""
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
