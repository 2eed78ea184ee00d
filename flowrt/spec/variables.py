"""`$NAME`, `${NAME}`, `${NAME:-default}` and `${{ ENV.NAME }}` in the values of a flow."""

import os
import re
from collections.abc import Mapping

# A default may hold braces, and so further variables, this many levels deep.
_DEFAULT_DEPTH = 4
_DEFAULT = r"(?:[^{}]|\{" * _DEFAULT_DEPTH + r"[^{}]*+" + r"\})*+" * _DEFAULT_DEPTH
# A bare name must be in upper case, so that `$gte` and a GraphQL `$input` stay text.
_REFERENCE = re.compile(
    r"""\$(?: (?P<dollar>\$)
            | \{\{\s*(?:ENV\.|CONTEXT\.)?(?P<jina>[A-Za-z_]\w*)\s*\}\}
            | \{(?P<braced>[A-Za-z_]\w*)(?::-(?P<default>DEFAULT))?\}
            | (?P<bare>[A-Z_][A-Z0-9_]*)\b )""".replace("DEFAULT", _DEFAULT),
    re.VERBOSE,
)
# A shell's other forms of a default, which would otherwise pass as text.
_MISSPELT = re.compile(r"\$\$|(\$\{[A-Z_][A-Z0-9_]*(?::(?!-)|[-=?+])[^{}]*\})")


def misspelt_reference(text: str) -> str | None:
    return next(filter(None, _MISSPELT.findall(text)), None)


class Variables:
    def __init__(self, given: Mapping[str, object], fallback: Mapping[str, str]) -> None:
        self.given = {name: str(value) for name, value in given.items()}
        self.values = {**fallback, **os.environ, **self.given}
        self.used: set[str] = set()

    def expand(self, text: str) -> tuple[str, list[str]]:
        """The text with its variables filled in, and the names of those that are not set."""
        unset: list[str] = []

        def fill(found: re.Match[str]) -> str:
            if found["dollar"]:
                return "$"
            name = found["jina"] or found["braced"] or found["bare"]
            self.used.add(name)
            if (default := found["default"]) is not None and not self.values.get(name):
                return _REFERENCE.sub(fill, default) if "${" in default else default
            if name not in self.values:
                unset.append(name)
            return self.values.get(name, "")

        return _REFERENCE.sub(fill, text), unset


def retype(text: str) -> object:
    """A variable's value as a number or boolean, where that loses nothing: `007` stays text."""
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    for kind in (int, float):
        try:
            if str(kind(text)) == text and text[-1].isdigit():
                return kind(text)
        except ValueError:
            pass
    return text or None
