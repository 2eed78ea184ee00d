"""A pod's `with`, checked against the constructor of its executor."""

import inspect
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, NamedTuple, get_args

from pydantic import PydanticUserError, TypeAdapter, ValidationError, WrapValidator
from pydantic_core import to_jsonable_python

from flowrt import codec
from flowrt.errors import describe, suggest
from flowrt.executor import Executor
from flowrt.loading import parameters, takes_path
from flowrt.spec.schema import PodOptions
from flowrt.spec.source import Place, keys_of
from flowrt.spec.values import no_boolean_as_number

Arguments = dict[str, tuple[Any, Place]]


class Bound(NamedTuple):
    """The `arguments` and `typed` of a Recipe, and those arguments that decide the results."""

    plain: dict[str, Any]
    typed: tuple[str, ...]
    identity: dict[str, Any]


def located(values: Mapping[str, Any], place: Place) -> Arguments:
    return {name: (value, place[name]) for name, value in values.items()}


def bind(cls: type[Executor], arguments: Arguments, place: Place) -> Bound:
    signature = parameters(cls)
    named = {
        name: each
        for name, each in signature.items()
        if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)
    }
    takes_any = any(each.kind is each.VAR_KEYWORD for each in signature.values())
    missing = [n for n, each in named.items() if each.default is each.empty and n not in arguments]
    for name in missing:
        place.report(f"{cls.__name__} needs the argument `{name}`; add it under `with`")
    plain, typed, checked = {}, [], {}
    for name, (value, where) in arguments.items():
        if name not in named and not takes_any:
            is_pods = name in keys_of(PodOptions)
            fix = "It is a key of the pod: move it out of `with`." if is_pods else None
            where.report(f"{cls.__name__} has no argument `{name}`. {fix or suggest(name, named)}")
            continue
        kind = named[name].annotation if name in named else Any
        try:
            value = _checked(kind, value, where)
            plain[name] = to_jsonable_python(anchored := _anchored(value, where))
            codec.dumps(plain[name])
        except ValidationError as error:
            where.report_errors(error, value, kind)
        except ValueError as error:
            where.report(f"`{name}` cannot be sent to a worker: {error}")
        else:
            checked[name] = anchored if isinstance(value, Path) else value
            if plain[name] != anchored or type(plain[name]) is not type(anchored):
                typed.append(name)
    if missing or checked.keys() != arguments.keys():
        return Bound({}, (), {})
    # Defaults count too, so that spelling one out changes nothing.
    defaults = {name: each.default for name, each in named.items()}
    return Bound(plain, tuple(typed), _identity(cls, defaults | checked, arguments, place))


def _identity(
    cls: type[Executor], values: dict[str, Any], arguments: Arguments, place: Place
) -> dict[str, Any]:
    try:
        identity = dict(cls.identity(values))
    except Exception as error:
        place.report(describe(error))
        return {}
    for name in identity.keys() & arguments.keys():
        if isinstance(identity[name], Path):
            # A path counts as it is written, so that a project can move.
            identity[name] = arguments[name][0]
    return dict(to_jsonable_python(identity, fallback=lambda value: type(value).__name__))


def _checked(kind: Any, value: Any, place: Place) -> Any:
    if kind in (Any, inspect.Parameter.empty):
        return value
    if takes_path(kind) and isinstance(value, str):
        # `str | Path` means a name or a path, whichever exists.
        is_name = str in get_args(kind) and not place.path(value).exists()
        return value if is_name else Path(value)
    try:
        adapter: TypeAdapter[Any] = TypeAdapter(
            Annotated[kind, WrapValidator(no_boolean_as_number)]
        )
    except PydanticUserError:
        return value
    return place.fitted(adapter.validate_python, value)


def _anchored(value: Any, place: Place) -> Any:
    """Paths are relative to the file that names them, in a list or a mapping too."""
    if type(value) in (list, tuple):
        return type(value)(_anchored(each, place) for each in value)
    if type(value) is dict:
        return {name: _anchored(each, place) for name, each in value.items()}
    return place.path(value) if isinstance(value, Path) else value
