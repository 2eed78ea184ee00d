"""A YAML file as plain values, each of which still knows its line."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import yaml
from pydantic import BaseModel, ValidationError

from flowrt.errors import FlowError, PermanentError, Problem, suggest
from flowrt.spec.decoding import text_of
from flowrt.spec.variables import Variables, retype

MAX_BYTES = 1 << 20
MAX_VALUES = 100_000
MAX_NESTING = 50

# Text copied from a web page has no-break spaces in its indentation and after its keys.
_PASTED_SPACE = re.compile(r"^[ \xa0-]*(?:[\w.]+:[ \xa0]+)?", re.MULTILINE)

Model = TypeVar("Model", bound=BaseModel)
Trail = tuple[str | int, ...]


@dataclass(frozen=True)
class Place:
    """A value's position in a file. Index it as you would the value."""

    source: Source
    trail: Trail = ()

    def __getitem__(self, step: str | int) -> Place:
        return Place(self.source, (*self.trail, step))

    def __str__(self) -> str:
        return f"{self.source.name}:{self.line}"

    @property
    def line(self) -> int:
        trail = self.trail
        while trail and trail not in self.source.lines:
            trail = trail[:-1]
        return self.source.lines.get(trail, 1)

    def path(self, written: str) -> Path:
        """A path as written here, which is relative to this file."""
        return (self.source.path.parent / os.path.expanduser(written)).resolve()

    def report(self, message: str) -> None:
        # A value with an unset variable has been reported once already.
        if self.trail not in self.source.unset:
            self.source.problems.append(Problem(self.source.name, self.line, message))

    def validate(self, model: type[Model], value: object, **required: object) -> Model:
        """Report each wrong key and go on without it, so that one pass finds every mistake."""
        if value is None:
            value = {}
        if not isinstance(value, dict):
            self.report(f"expected keys and values here, but found {value!r}")
            value = {}
        value = {str(name): each for name, each in value.items() if each is not None}
        known = [field.alias or name for name, field in model.model_fields.items()]
        try:
            return model.model_validate(value)
        except ValidationError as invalid:
            errors = {str(error["loc"][0]): error for error in reversed(invalid.errors())}
        for name, error in errors.items():
            if name not in known:
                self[name].report(f"unknown key `{name}`. {suggest(name, known)}")
            elif name not in value:
                self.report(f"the key `{name}` is missing")
            elif error["type"] == "extra_forbidden":
                self[name][error["loc"][-1]].report(f"unknown key `{error['loc'][-1]}`")
            else:
                self[name].report(f"`{name}` is {value[name]!r}: {explain([error])}")
        valid = {name: each for name, each in value.items() if name not in errors}
        return model.model_validate(required | valid)


def explain(errors: Sequence[Any]) -> str:
    message: str = errors[0]["msg"]
    if errors[0]["type"] == "string_pattern_mismatch":
        return "use only letters, digits and underscores, and do not start with a digit"
    return message.replace("Input should", "it should").replace("Value error, ", "")


def _spaces(found: re.Match[str]) -> str:
    return found[0].replace("\xa0", " ")


def _cause(text: str, line: int) -> str:
    written = "".join(text.splitlines()[line - 1 : line]).lstrip(" ")
    if written.startswith("\t"):
        return ". Indent with spaces, not tabs."
    return ". Remove the Markdown fence." if written.startswith("```") else ""


class Source:
    """Raises FlowError if the file is no YAML. Other mistakes go to `problems`."""

    def __init__(self, path: Path, variables: Variables, problems: list[Problem]) -> None:
        self.path = path.resolve()
        self.name = os.path.relpath(path) if self.path.is_relative_to(Path.cwd()) else str(path)
        self.variables = variables
        self.problems = problems
        self.lines: dict[Trail, int] = {}
        self.unset: set[Trail] = set()
        self.value = self._read()

    def _refuse(self, line: int, message: str) -> FlowError:
        return FlowError([*self.problems, Problem(self.name, line, message)])

    def _read(self) -> Any:
        try:
            with self.path.open("rb") as file:
                raw = file.read(MAX_BYTES + 1)
            if len(raw) > MAX_BYTES:
                raise self._refuse(1, f"a flow file may hold at most {MAX_BYTES >> 20} MiB")
            self._loader = yaml.SafeLoader(text := _PASTED_SPACE.sub(_spaces, text_of(raw)))
            root = self._loader.get_single_node()
            return None if root is None else self._convert(root, ())
        except OSError as error:
            raise self._refuse(1, f"cannot be read: {error.strerror}") from None
        except PermanentError:
            raise self._refuse(1, "its encoding is unknown; save it as UTF-8") from None
        except yaml.MarkedYAMLError as error:
            line = error.problem_mark.line + 1 if error.problem_mark else 1
            raise self._refuse(line, f"invalid YAML: {error.problem}{_cause(text, line)}") from None
        except (yaml.YAMLError, ValueError) as error:
            raise self._refuse(1, f"invalid YAML: {str(error).splitlines()[0]}") from None
        except RecursionError:
            raise self._refuse(1, f"values may nest at most {MAX_NESTING} deep") from None

    def _convert(self, node: yaml.Node, trail: Trail) -> Any:
        line = self.lines.setdefault(trail, node.start_mark.line + 1)
        if len(trail) > MAX_NESTING:
            raise self._refuse(line, f"values may nest at most {MAX_NESTING} deep")
        if len(self.lines) > MAX_VALUES:
            raise self._refuse(line, f"a flow file may hold at most {MAX_VALUES} values")
        tag = {"jtype": node.tag[1:]} if node.tag.startswith("!") else {}
        if isinstance(node, yaml.MappingNode):
            return tag | self._mapping(node, trail)
        if isinstance(node, yaml.SequenceNode):
            return [self._convert(item, (*trail, n)) for n, item in enumerate(node.value)]
        if tag:
            return tag
        assert isinstance(node, yaml.ScalarNode)
        if node.tag.endswith(":timestamp"):
            return node.value
        if not node.tag.endswith(":str"):
            return self._loader.construct_object(node)
        text, unset = self.variables.expand(node.value)
        for name in unset:
            fix = f"Pass `--set {name}=VALUE`, or write `${{{name}:-default}}`."
            self.problems.append(Problem(self.name, line, f"`{name}` is not set. {fix}"))
            self.unset.add(trail)
        return text if text == node.value or node.style else retype(text)

    def _mapping(self, node: yaml.MappingNode, trail: Trail) -> dict[str, Any]:
        seen: set[str] = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    message = f"the key `{key.value}` appears twice"
                    self.problems.append(Problem(self.name, key.start_mark.line + 1, message))
                seen.add(key.value)
        self._loader.flatten_mapping(node)
        mapping = {}
        for key, value in node.value:
            # A key is always text: YAML would read `on` and `no` as booleans.
            name = key.value if isinstance(key, yaml.ScalarNode) else f"<{key.id}>"
            self.lines[*trail, name] = key.start_mark.line + 1
            mapping[name] = self._convert(value, (*trail, name))
        return mapping
