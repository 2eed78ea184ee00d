"""From a row to the typed variables of a GraphQL mutation."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import graphql
import orjson

from flowrt import UsageError
from flowrt.errors import suggest
from flowrt.remote import RemoteError
from flowrt.sources.tables import fold
from flowrt_executors.rows import Cell

_MISSING: Any = object()
_TRUTH = {"true": True, "1": True, "false": False, "0": False}


class Mutation:
    """A mutation file, and the column that fills each of its variables."""

    def __init__(self, path: Path, mapping: Mapping[str, Any]) -> None:
        try:
            self.query = path.read_text(encoding="utf-8-sig")
            document = graphql.parse(self.query)
        except (OSError, UnicodeError) as error:
            raise UsageError(f"the mutation file cannot be read: {error}") from None
        except graphql.GraphQLSyntaxError as error:
            line = error.locations[0].line if error.locations else 1
            raise UsageError(f"{path}:{line}: {error.message}") from None
        operation = graphql.get_operation_ast(document)
        if not operation or operation.operation != graphql.OperationType.MUTATION:
            raise UsageError(f"{path} must hold exactly one operation, a mutation")
        # The same for any layout and comments.
        self.canonical = graphql.print_ast(document)
        self._declared = {
            each.variable.name.value: each for each in operation.variable_definitions or ()
        }
        for name in mapping.keys() - self._declared.keys():
            raise UsageError(f"{path.name} declares no `${name}`. {suggest(name, self._declared)}")
        self._mapping = {name: mapping.get(name, name) for name in self._declared}
        self.use_schema(graphql.GraphQLSchema(types=graphql.specified_scalar_types.values()))

    def use_schema(self, schema: graphql.GraphQLSchema) -> None:
        self._types = {
            name: graphql.type_from_ast(schema, each.type) for name, each in self._declared.items()
        }

    @property
    def needs_schema(self) -> bool:
        """Whether a variable has a type that only the server knows."""
        return None in self._types.values()

    def variables(self, row: dict[str, Any]) -> dict[str, Any]:
        variables = {}
        for name, source in self._mapping.items():
            picked, declared = _pick(source, row), self._declared[name]
            value = picked if picked is _MISSING else _coerce(picked, self._types[name], f"${name}")
            is_required = isinstance(declared.type, graphql.NonNullTypeNode)
            if value is not _MISSING:
                variables[name] = value
            elif is_required and not declared.default_value:
                if picked is not _MISSING:
                    raise RemoteError(f"`{source}` is empty, but `${name}` needs a value")
                raise RemoteError(
                    f"the row has no `{source}` for `${name}`. {suggest(str(source), row)}"
                )
        return variables


def _pick(source: Any, row: dict[str, Any]) -> Any:
    if isinstance(source, dict):
        picked = {name: _pick(each, row) for name, each in source.items()}
        return {name: value for name, value in picked.items() if value is not _MISSING}
    if isinstance(source, list):
        return [value for each in source if (value := _pick(each, row)) is not _MISSING]
    if not isinstance(source, str):
        return source
    if source != "$" and not source.startswith("$."):
        return _field(row, source)
    found: Any = row
    for name in source.split(".")[1:]:
        found = _field(found, name) if isinstance(found, dict) else _MISSING
    return found


def _field(fields: dict[str, Any], name: str) -> Any:
    if name in fields:
        return fields[name]
    return next((value for key, value in fields.items() if fold(key) == fold(name)), _MISSING)


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _plain(each) for name, each in value.items()}
    if isinstance(value, list):
        return [_plain(each) for each in value]
    return value.value if isinstance(value, Cell) else value


def _coerce(value: Any, kind: Any, place: str) -> Any:
    """Text, as a CSV file gives it, becomes the declared type. An unknown type takes any value."""
    required = graphql.is_non_null_type(kind)
    kind = kind.of_type if required else kind
    if isinstance(value, Cell):
        named = graphql.get_named_type(kind)
        if not value.text.strip() and kind is not graphql.GraphQLString:
            # Left out, a required value may still have a default.
            return _MISSING if required else None
        is_text = named in (graphql.GraphQLString, graphql.GraphQLID) or graphql.is_enum_type(named)
        value = value.text if is_text else value.value
    if not (graphql.is_list_type(kind) or graphql.is_input_object_type(kind)):
        value = _plain(value)
    if kind is None or value is None:
        return value
    if kind in (graphql.GraphQLString, graphql.GraphQLID):
        return orjson.dumps(value).decode() if isinstance(value, int | float) else value
    if isinstance(value, str) and not value.strip() and not required:
        return None
    if graphql.is_list_type(kind) or graphql.is_input_object_type(kind):
        return _coerce_nested(value, kind, place)
    try:
        if kind is graphql.GraphQLBoolean:
            return _TRUTH[str(value).strip().lower()]
        if isinstance(value, str) and kind in (graphql.GraphQLInt, graphql.GraphQLFloat):
            value = float(value)
            if not math.isfinite(value):
                raise ValueError
        if isinstance(value, float) and kind is graphql.GraphQLInt:
            if not value.is_integer():
                raise ValueError
            return int(value)
    except (KeyError, ValueError):
        raise RemoteError(f"`{place}` must be of type {kind}, but is {value!r:.100}") from None
    return value


def _coerce_nested(value: Any, kind: Any, place: str) -> Any:
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        try:
            value = orjson.loads(value)
        except orjson.JSONDecodeError as error:
            raise RemoteError(
                f"`{place}` must be of type {kind}, written as JSON: {error}"
            ) from None
    if graphql.is_list_type(kind):
        if isinstance(value, list):
            items = (_coerce(each, kind.of_type, place) for each in value)
            return [each for each in items if each is not _MISSING]
        return _coerce(value, kind.of_type, place)
    if not isinstance(value, dict):
        return _plain(value)
    types = {name: field.type for name, field in kind.fields.items()}
    fields = {n: _coerce(each, types.get(n), f"{place}.{n}") for n, each in value.items()}
    return {name: each for name, each in fields.items() if each is not _MISSING}
