"""The values of a flow file with their lines, so that each mistake is reported where it stands."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar, get_args

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from flowrt.errors import Problem, nearest, suggest
from flowrt.spec.schema import SECTIONS
from flowrt.spec.variables import Variables

T = TypeVar("T")
Model = TypeVar("Model", bound=BaseModel)
Trail = tuple[str | int, ...]

_WANTS_TEXT = ("string_type", "path_type")
# What a value should be, by the start of the type of pydantic's error.
_KINDS = {
    "int_": "a whole number",
    "float_": "a number",
    "bool_": "true or false",
    "byte_size": "a size, such as 500MB or 2GiB",
    "string_type": "text",
    "path_type": "text",
    "list_type": "a list, such as [a, b]",
    "dict_type": "keys and values, with one `key: value` on each line",
    "model_type": "keys and values, with one `key: value` on each line",
}
_MAX_SHOWN = 80


@dataclass(eq=False)
class Source:
    """A file that has been read. `problems` is shared by all the files of one flow."""

    path: Path
    name: str
    variables: Variables
    problems: list[Problem]
    value: Any = None
    lines: dict[Trail, int] = field(default_factory=dict)
    # The text of each value that YAML took for a number or a boolean, such as `1.10` or `no`.
    written: dict[Trail, str] = field(default_factory=dict)
    # Values that have been reported already, such as those with a variable that is not set.
    spoilt: set[Trail] = field(default_factory=set)


@dataclass(frozen=True)
class Place:
    """A value's position in a file. Index it as you would the value."""

    source: Source
    trail: Trail = ()

    def __getitem__(self, step: str | int) -> Place:
        return self._below((step,))

    def __str__(self) -> str:
        return f"{self.source.name}:{self.line}"

    def _below(self, trail: Trail) -> Place:
        return Place(self.source, self.trail + trail)

    @property
    def line(self) -> int:
        trail = self.trail
        while trail and trail not in self.source.lines:
            trail = trail[:-1]
        return self.source.lines.get(trail, 1)

    def path(self, written: str | Path) -> Path:
        """A path as written here, which is relative to this file."""
        if "\0" in (text := str(written)):
            self.report("a path cannot hold a null character")
        path = self.source.path.parent / os.path.expanduser(text.replace("\0", ""))
        # Unlike Path.resolve, this does not raise on a loop of links.
        return Path(os.path.realpath(path))

    def moved_to(self, new: Place) -> None:
        """For a value that was given another key: mistakes in it keep their lines."""
        source, depth = self.source, len(self.trail)
        for old in [each for each in source.lines if each[:depth] == self.trail]:
            trail = new.trail + old[depth:]
            source.lines[trail] = source.lines[old]
            if old in source.written:
                source.written[trail] = source.written[old]
            if old in source.spoilt:
                source.spoilt.add(trail)

    def report(self, message: str) -> None:
        if self.trail not in self.source.spoilt:
            self.source.problems.append(Problem(self.source.name, self.line, message))

    def fitted(self, validate: Callable[[Any], T], value: Any) -> T:
        """Where text is wanted, a value counts as it was written. Raises ValidationError."""
        try:
            return validate(value)
        except ValidationError as invalid:
            for error in invalid.errors():
                trail, _ = _located(value, error)
                text = self.source.written.get(self.trail + trail)
                if error["type"] in _WANTS_TEXT and text:
                    value = _replaced(value, trail, text)
        return validate(value)

    def validate(self, model: type[Model], value: object, **required: object) -> Model:
        """Report each wrong key and go on without it, so that one pass finds every mistake."""
        if not isinstance(value, dict | None):
            self.report(f"expected keys and values here, but found {shown(value)}")
            return model.model_validate(required)
        value = {name: each for name, each in (value or {}).items() if each is not None}
        try:
            return self.fitted(model.model_validate, value)
        except ValidationError as invalid:
            self.report_errors(invalid, value, model)
            wrong = {error["loc"][0] for error in invalid.errors()}
        valid = {name: each for name, each in value.items() if name not in wrong}
        return self.fitted(model.model_validate, required | valid)

    def report_errors(self, invalid: ValidationError, value: Any, kind: object) -> None:
        """`kind` is the type that the value here was checked against."""
        by_trail: dict[Trail, list[ErrorDetails]] = {}
        for error in invalid.errors():
            trail, _ = _located(value, error)
            missing = error["loc"][-1:] if error["type"] == "missing" else ()
            by_trail.setdefault(trail + missing, []).append(error)
        # Of the alternatives of a union, only the one that got furthest was meant.
        passed = {trail[:depth] for trail in by_trail for depth in range(len(trail))}
        for trail in by_trail.keys() - passed:
            place, errors = self._below(trail), by_trail[trail]
            name = next((step for step in reversed(place.trail) if isinstance(step, str)), "")
            model = _model_at(kind, trail[:-1])
            if errors[0]["type"] == "missing":
                place.report(f"the key `{name}` is missing. {_meaning(model, name)}".strip())
            elif errors[0]["type"] == "extra_forbidden":
                place.report(f"unknown key `{name}`. {_instead_of(name, model)}")
            elif errors[0]["loc"][-1:] == ("[key]",):
                place.report(f"`{name}` cannot be a name here: {explain(errors)}")
            else:
                found = _located(value, errors[0])[1]
                written = not isinstance(found, str) and place.source.written.get(place.trail)
                said = f"`{name}` is {written or shown(found)}: {explain(errors)}"
                # Such as `30s`, where the key's meaning gives the unit.
                meaning = _meaning(model, name) if errors[0]["type"] == "float_parsing" else ""
                place.report(f"{said}. {meaning}" if meaning else said)


def explain(errors: Sequence[Any]) -> str:
    """What a value should be, from pydantic's errors about it."""
    wanted = []
    for error in errors:
        kind, message = error["type"], error["msg"]
        if kind == "value_error":
            return str(message.removeprefix("Value error, "))
        plain = (text for start, text in _KINDS.items() if kind.startswith(start))
        wanted.append(next(plain, "") or message.removeprefix("Input should be "))
    if not wanted[0][0].isupper():
        is_syntax = "text" in wanted and isinstance(errors[0]["input"], dict)
        quotes = ". Put quotes around text that starts with `{` or `!`, or holds `: `" * is_syntax
        return f"it should be {', or '.join(dict.fromkeys(wanted))}{quotes}"
    return re.sub(r"^\w+ should", "it should", wanted[0])


def shown(value: object) -> str:
    text = "empty" if value is None else repr(value)
    return text if len(text) <= _MAX_SHOWN else f"{text[:_MAX_SHOWN]}..."


def _located(value: Any, error: ErrorDetails) -> tuple[Trail, Any]:
    """The part of a value that an error is about. Its `loc` also names alternatives of unions."""
    trail: Trail = ()
    for step in error["loc"]:
        if step in (range(len(value)) if isinstance(value, list) else _keys(value)):
            trail, value = (*trail, step), value[step]
    return trail, value


def _keys(value: object) -> Mapping[Any, Any]:
    return value if isinstance(value, dict) else {}


def _replaced(value: Any, trail: Trail, new: object) -> Any:
    if not trail:
        return new
    copy = value.copy()
    copy[trail[0]] = _replaced(value[trail[0]], trail[1:], new)
    return copy


def keys_of(model: type[BaseModel]) -> dict[str, Any]:
    return {each.alias or name: each for name, each in model.model_fields.items()}


def _model_at(kind: object, trail: Trail) -> type[BaseModel] | None:
    """The model that checks the mapping at the end of a trail into a type."""
    if not (isinstance(kind, type) and issubclass(kind, BaseModel)):
        return next(filter(None, (_model_at(each, trail) for each in get_args(kind))), None)
    for depth, step in enumerate(trail):
        if step in (keys := keys_of(kind)):
            return _model_at(keys[str(step)].annotation, trail[depth + 1 :])
    return kind


def _meaning(model: type[BaseModel] | None, name: str) -> str:
    key = keys_of(model).get(name) if model else None
    return (key and key.description) or ""


def _instead_of(name: str, model: type[BaseModel] | None) -> str:
    known = keys_of(model) if model else {}
    if name == "jtype" and "uses" in known:
        return "A `!Tag` goes behind `uses:`."
    homes = [title for title, other in SECTIONS.items() if name in keys_of(other)]
    if homes and model in SECTIONS.values():
        return f"It is a key of {' and of '.join(homes).lower()}, so check its indentation."
    if "with" in known and "inputs" not in known and not nearest(name, known):
        return f"An executor's arguments go under `with`, indented. {suggest(name, known)}"
    return suggest(name, known)
