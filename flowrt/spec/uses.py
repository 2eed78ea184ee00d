"""From a pod's `uses` and `with` to an executor class with checked arguments."""

import ast
import contextlib
import inspect
import json
import sys
from collections.abc import Mapping
from functools import cache
from importlib.metadata import EntryPoints, entry_points
from pathlib import Path
from typing import Any, get_args

import xxhash
from pydantic import ConfigDict, PydanticUserError, TypeAdapter, ValidationError
from pydantic_core import to_jsonable_python

from flowrt.errors import FlowError, FlowrtError, describe, suggest
from flowrt.executor import READS_TAGS, Encoder, Executor
from flowrt.loading import Recipe, executors_in, load_class, load_module, parameters, takes_path
from flowrt.spec import dialect
from flowrt.spec.model import ExecutorSpec
from flowrt.spec.schema import ExecutorFile, Uses
from flowrt.spec.source import Place, Source, explain

Arguments = dict[str, tuple[Any, Place]]


def python_files(names: list[str], place: Place) -> list[str]:
    """The `py_modules` that exist and import."""
    paths = [str(place.path(name)) for name in names]
    return [path for path in paths if _imports(path, place)]


def resolve(
    uses: Uses, place: Place, arguments: Arguments, modules: list[str], version: str | None
) -> ExecutorSpec | None:
    """None for a plain join, and after a mistake has been reported."""
    if isinstance(uses, str) and uses.lower().endswith((".yml", ".yaml")):
        if not (path := place.path(uses)).is_file():
            place.report(_missing(path))
            return None
        try:
            source = Source(path, place.source.variables, place.source.problems)
        except FlowError as error:
            place.source.problems.extend(error.problems)
            return None
        uses, place = source.value or {}, Place(source)
    if not isinstance(uses, str):
        dialect.translate_executor(uses, place)
        file = place.validate(ExecutorFile, uses, jtype="_pass")
        modules = modules + python_files(file.py_modules + file.metas.py_modules, place)
        arguments = located(file.with_, place["with"]) | arguments
        uses = file.jtype
    if uses in dialect.JOINS:
        for name, (_, where) in arguments.items():
            where.report(f"`{name}` is an argument, but this pod has no executor in `uses`")
        return None
    if not (found := _find(uses, place, modules)):
        return None
    module, name = found
    try:
        cls = load_class(module, name)
    except FlowrtError as error:
        place.report(str(error))
        return None
    plain, typed, identity = _bind(cls, arguments, place)
    identity = {"class": name, **identity}
    if stamp := version or _code_version(cls):
        identity["version"] = stamp
    digest = xxhash.xxh3_128(json.dumps(identity, sort_keys=True).encode())
    if version is None and not _is_built_in(cls):
        for file_name in dict.fromkeys([load_module(module).__file__, *modules]):
            digest.update(Path(file_name).read_bytes() if file_name else b"")
    recipe = Recipe(module, name, plain, tuple(typed), tuple(modules))
    mark = READS_TAGS if issubclass(cls, Encoder) and cls.reads_tags else ""
    return ExecutorSpec(cls, recipe, identity, digest.hexdigest() + mark)


def _code_version(cls: type[Executor]) -> str | None:
    """A hash of a user's class and its bases, which comments and layout do not change."""
    code = []
    for base in cls.__mro__:
        file = getattr(sys.modules.get(base.__module__), "__file__", None) or ""
        if issubclass(base, Executor) and file.endswith(".py") and not _is_built_in(base):
            nodes = ast.walk(ast.parse(Path(file).read_bytes()))
            classes = (node for node in nodes if isinstance(node, ast.ClassDef))
            code += [ast.unparse(node) for node in classes if node.name == base.__name__]
    return f"code-{xxhash.xxh32_hexdigest(repr(code).encode())}" if code else None


def _is_built_in(cls: type) -> bool:
    return cls.__module__.partition(".")[0] in ("flowrt", "flowrt_executors")


def located(values: Mapping[str, Any], place: Place) -> Arguments:
    return {name: (value, place[name]) for name, value in values.items()}


def _find(uses: str, place: Place, modules: list[str]) -> tuple[str, str] | None:
    """The module and the name of the class that `uses` means."""
    if uses.endswith(".py"):
        place.report(f"name the class too, as in `{uses}:MyExecutor`")
        return None
    module, _, name = uses.rpartition(":")
    if not module:
        known = {each: path for path in modules for each in executors_in(load_module(path))}
        if name in known:
            return known[name], name
        if name not in _registered().names:
            # Its package may have been installed since.
            _registered.cache_clear()
        if name not in (registered := _registered()).names:
            choices = [*registered.names, *known, "_merge"]
            unknown = f"unknown executor `{name}`. {suggest(name, choices)}"
            place.report(dialect.refusal(name) or unknown)
            return None
        module, name = registered[name].module, registered[name].attr
    elif module.endswith(".py"):
        module = str(place.path(module))
    elif refusal := dialect.refusal(uses):
        place.report(refusal)
        return None
    return (module, name) if _imports(module, place) else None


@cache
def _registered() -> EntryPoints:
    """Finding them reads a file of every installed package."""
    return entry_points(group="flowrt.executors")


def _imports(module: str, place: Place) -> bool:
    if "/" in module and not Path(module).is_file():
        place.report(_missing(Path(module)))
        return False
    try:
        with contextlib.redirect_stdout(sys.stderr):
            load_module(module)
    except (Exception, SystemExit) as error:
        place.report(f"{Path(module).name} cannot be imported: {describe(error)}")
        return False
    return True


def _missing(path: Path) -> str:
    siblings = [each.name for each in path.parent.glob(f"*{path.suffix}")]
    return f"the file {path} does not exist. {suggest(path.name, siblings) if siblings else ''}"


def _bind(
    cls: type[Executor], arguments: Arguments, place: Place
) -> tuple[dict[str, Any], list[str], dict[str, Any]]:
    """The arguments in plain form, the names of those with richer types, and the identity."""
    signature = parameters(cls)
    named = {
        name: each
        for name, each in signature.items()
        if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)
    }
    takes_any = any(each.kind is each.VAR_KEYWORD for each in signature.values())
    for name, parameter in named.items():
        if parameter.default is parameter.empty and name not in arguments:
            place.report(f"{cls.__name__} needs the argument `{name}`; add it under `with`")
    plain, typed = {}, []
    # Defaults count too, so that spelling one out changes nothing.
    effective = {n: each.default for n, each in named.items() if each.default is not each.empty}
    for name, (value, where) in arguments.items():
        if name not in named and not takes_any:
            where.report(f"{cls.__name__} has no argument `{name}`. {suggest(name, named)}")
            continue
        try:
            checked = _check(named.get(name), value, where)
        except ValidationError as error:
            where.report(f"`{name}` is {value!r}: {explain(error.errors())}")
            continue
        plain[name] = to_jsonable_python(checked)
        if plain[name] != checked or type(plain[name]) is not type(checked):
            typed.append(name)
        effective[name] = checked
    try:
        identity = cls.identity(effective)
    except FlowrtError as error:
        place.report(str(error))
        identity = {}
    for name in identity.keys() & arguments.keys():
        if isinstance(identity[name], Path):
            # A path counts as it is written, so that a project can move.
            identity[name] = arguments[name][0]
    return plain, typed, to_jsonable_python(identity, fallback=lambda value: type(value).__name__)


def _check(parameter: inspect.Parameter | None, value: Any, place: Place) -> Any:
    if parameter is None or parameter.annotation is parameter.empty:
        return value
    if takes_path(parameter.annotation) and isinstance(value, str):
        # `str | Path` means a name or a path, whichever exists.
        path = place.path(value)
        return path if str not in get_args(parameter.annotation) or path.exists() else value
    try:
        adapter = TypeAdapter(parameter.annotation, config=ConfigDict(coerce_numbers_to_str=True))
    except PydanticUserError:
        try:
            adapter = TypeAdapter(parameter.annotation)
        except PydanticUserError:
            return value
    return adapter.validate_python(value)
