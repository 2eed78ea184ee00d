"""Patterns of file names, as in `.gitignore` but for case."""

import re
from collections.abc import Iterable


def glob_regex(pattern: str) -> str:
    from fsspec.utils import glob_translate

    # `**.md` is no valid glob, but its meaning is plain.
    pattern = re.sub(r"(?<=[^/*])\*\*+", "*", re.sub(r"\*\*+", "**", pattern))
    pattern = re.sub(r"\*\*(?=[^/])", "**/*", pattern)
    return str(glob_translate(pattern))


class Patterns:
    """One with a slash inside starts at the input's top; any other matches at every depth.

    A pattern that matches a folder matches all that is in it.
    """

    def __init__(self, patterns: Iterable[str]) -> None:
        expressions = []
        for pattern in patterns:
            trimmed = pattern.rstrip("/")
            whole = trimmed.removeprefix("./").lstrip("/") if "/" in trimmed else f"**/{trimmed}"
            expressions += [glob_regex(whole), glob_regex(f"{whole}/**")]
        self._regex = re.compile("|".join(expressions), re.IGNORECASE) if expressions else None

    def __bool__(self) -> bool:
        return self._regex is not None

    def match(self, path: str) -> bool:
        return self._regex is not None and self._regex.match(path) is not None


class Glob:
    """A pattern below a folder. An empty one matches everything."""

    def __init__(self, pattern: str) -> None:
        self._parts = pattern.rstrip("/").split("/")
        # As in a shell, a folder that a glob matches is an input with all that it holds.
        either = pattern and "|".join(map(glob_regex, (pattern, pattern.rstrip("/") + "/**")))
        self.match = re.compile(either).match

    def may_match_below(self, folder: str) -> bool:
        for part, name in zip(self._parts, folder.split("/")):
            if not part or "**" in part:
                return True
            if not re.match(glob_regex(part), name):
                return False
        return True
