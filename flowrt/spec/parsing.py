"""From the YAML of a flow file to plain values, with its variables filled in."""

import os
import re
from pathlib import Path
from typing import Any

import yaml

from flowrt.errors import FlowError, PermanentError, Problem
from flowrt.spec.decoding import text_of
from flowrt.spec.source import Place, Source, Trail
from flowrt.spec.variables import Variables, misspelt_reference, retype

MAX_BYTES = 1 << 20
MAX_VALUES = 100_000
MAX_NESTING = 50

# Text copied from a web page has no-break spaces in its indentation and after its keys.
_PASTED_SPACE = re.compile(r"^[ \xa0-]*(?:[\w.]+:[ \xa0]+)?", re.MULTILINE)
# YAML 1.1 would read `010` as 8 and `12:30` as 750. As text, they still fit a number's key.
_NOT_DECIMAL = re.compile(r"[-+]?0[\d_]+|.*:.*")
# What a line that is no YAML looks like, and its fix. The first that fits counts.
_FIXES = {
    r"^ *\t": "Indent with spaces, not tabs.",
    r"^ *```": "Remove the Markdown fence.",
    r"^---": "A file holds one flow, so remove this `---`.",
    r"^[ -]*\w+:[^\s:][^:]*(:\S*)?$": "Put a space after the key's colon.",
    r"\.py: +\w": "Write `file.py:Class` without a space.",
    r'"[^"]*\\': "Between double quotes a backslash is special, so use single quotes.",
    r"[\[{].*\$\{": "Between brackets or braces, a value with `${...}` needs quotes.",
    r"""^[ -]*(\w+: +)?[*%@`]|^[ -]*\w+: +[^\s'"\[].*:(\s|$)""": "Put the value in quotes.",
    r"""^[^'"]*['"][^'"]*$""": "Close the quotes.",
    r"\[[^\]]*$|\{[^}]*$": "Close the bracket.",
    "": "Check the indentation: the keys of one pod or mapping start in one column.",
}


def parse(path: Path, variables: Variables, problems: list[Problem]) -> Place:
    """The root of a file. Raises FlowError if it is no YAML; other mistakes go to `problems`."""
    resolved = path.resolve()
    name = os.path.relpath(path) if resolved.is_relative_to(Path.cwd()) else str(path)
    source = Source(resolved, name, variables, problems)
    source.value = _Parser(source).read()
    return Place(source)


class _Parser:
    def __init__(self, source: Source) -> None:
        self.source = source

    def _refusal(self, line: int, message: str) -> FlowError:
        return FlowError([*self.source.problems, Problem(self.source.name, line, message)])

    def read(self) -> Any:
        try:
            with self.source.path.open("rb") as file:
                raw = file.read(MAX_BYTES + 1)
            if len(raw) > MAX_BYTES:
                raise self._refusal(1, f"a flow file may hold at most {MAX_BYTES >> 20} MiB")
            self._loader = yaml.SafeLoader(text := _PASTED_SPACE.sub(_spaces, text_of(raw)))
            root = self._loader.get_single_node()
            return None if root is None else self._convert(root, ())
        except OSError as error:
            raise self._refusal(1, f"cannot be read: {error.strerror}") from None
        except PermanentError:
            raise self._refusal(1, "its encoding is unknown; save it as UTF-8") from None
        except yaml.MarkedYAMLError as error:
            raise self._refusal(*_syntax_error(error, text.splitlines())) from None
        except yaml.reader.ReaderError as error:
            line, code = text.count("\n", 0, error.position) + 1, error.character
            raise self._refusal(line, f"remove the control character U+{code:04X}") from None
        except (ValueError, OverflowError):
            line = self._loader.line + 1
            raise self._refusal(
                line, "this `\\` escape is no character. Use single quotes"
            ) from None
        except RecursionError:
            raise self._refusal(1, f"values may nest at most {MAX_NESTING} deep") from None

    def _convert(self, node: yaml.Node, trail: Trail) -> Any:
        line = self.source.lines.setdefault(trail, node.start_mark.line + 1)
        if len(trail) > MAX_NESTING:
            raise self._refusal(line, f"values may nest at most {MAX_NESTING} deep")
        if len(self.source.lines) > MAX_VALUES:
            raise self._refusal(line, f"a flow file may hold at most {MAX_VALUES} values")
        tag = {"jtype": node.tag[1:]} if node.tag.startswith("!") else {}
        if isinstance(node, yaml.MappingNode):
            return tag | self._mapping(node, trail)
        if isinstance(node, yaml.SequenceNode):
            return [self._convert(item, (*trail, n)) for n, item in enumerate(node.value)]
        assert isinstance(node, yaml.ScalarNode)
        if tag and node.value:
            self._spoil(trail, f"flowrt knows no `{node.tag}`. Write a variable as `${{NAME}}`.")
        return tag or self._scalar(node, trail)

    def _scalar(self, node: yaml.ScalarNode, trail: Trail) -> Any:
        kind, text = node.tag.rpartition(":")[2], node.value
        if kind == "null":
            return None
        if kind == "binary":
            return self._loader.construct_object(node)
        if kind in ("bool", "int", "float") and not _NOT_DECIMAL.fullmatch(text):
            self.source.written[trail] = text
            try:
                return self._loader.construct_object(node)
            except (ValueError, LookupError):
                return text
        if reference := misspelt_reference(text):
            fix = "Write a default as `${NAME:-default}`, or `$$` for a dollar sign."
            self._spoil(trail, f"`{reference}` is no variable. {fix}")
        text, unset = self.source.variables.expand(text)
        for name in unset:
            fix = f"Pass `--set {name}=VALUE`, or write `${{{name}:-default}}`."
            self._spoil(trail, f"`{name}` is not set. {fix}")
        if text == node.value or node.style:
            return text
        self.source.written[trail] = text
        return retype(text)

    def _spoil(self, trail: Trail, message: str) -> None:
        self.source.problems.append(Problem(self.source.name, self.source.lines[trail], message))
        self.source.spoilt.add(trail)

    def _mapping(self, node: yaml.MappingNode, trail: Trail) -> dict[str, Any]:
        seen: set[str] = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    said = f"the key `{key.value}` appears twice. Keep one, or start a pod with `-`"
                    line = key.start_mark.line + 1
                    self.source.problems.append(Problem(self.source.name, line, said))
                seen.add(key.value)
        self._loader.flatten_mapping(node)
        mapping = {}
        for key, value in node.value:
            # A key is always text: YAML would read `on` and `no` as booleans.
            name = key.value if isinstance(key, yaml.ScalarNode) else f"<{key.id}>"
            self.source.lines[*trail, name] = key.start_mark.line + 1
            mapping[name] = self._convert(value, (*trail, name))
        return mapping


def _spaces(found: re.Match[str]) -> str:
    return found[0].replace("\xa0", " ")


def _syntax_error(error: yaml.MarkedYAMLError, lines: list[str]) -> tuple[int, str]:
    """A key, quote or bracket that never ends is noticed only later than it stands."""
    is_open = any(word in (error.context or "") for word in ("simple key", "quoted", "a flow "))
    mark = (is_open and error.context_mark) or error.problem_mark
    number = min(mark.line if mark else 0, len(lines) - 1)
    written = lines[number].partition(" #")[0].rstrip()[:200]
    fix = next(fix for pattern, fix in _FIXES.items() if re.search(pattern, written))
    return number + 1, f"invalid YAML: {(error.problem or '').removeprefix('but ')}. {fix}"
