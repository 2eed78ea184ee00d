"""From a pod's `uses` and `with` to an executor class with checked arguments."""

import ast
import contextlib
import json
import sys
import threading
from functools import cache
from importlib.metadata import EntryPoints, entry_points
from pathlib import Path

import xxhash

from flowrt.errors import FlowError, FlowrtError, describe, nearest, suggest
from flowrt.executor import READS_TAGS, Encoder, Executor
from flowrt.loading import Recipe, executors_in, load_class, load_module
from flowrt.spec import dialect
from flowrt.spec.arguments import Arguments, bind, located
from flowrt.spec.model import ExecutorSpec
from flowrt.spec.parsing import parse
from flowrt.spec.schema import ExecutorFile
from flowrt.spec.source import Place
from flowrt.spec.values import Uses

# In some releases of Python, two threads that build syntax trees can raise SystemError.
_parsing = threading.Lock()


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
            place = parse(path, place.source.variables, place.source.problems)
        except FlowError as error:
            place.source.problems.extend(error.problems)
            return None
        uses = place.source.value or {}
    if not isinstance(uses, str):
        if not (isinstance(uses, dict) and "jtype" in uses):
            place.report("this names no executor. Start with its class as a tag: `!TextEncoder`")
            return None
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
    plain, typed, identity = bind(cls, arguments, place)
    identity = {"class": name, **identity}
    if stamp := version or _code_version(cls):
        identity["version"] = stamp
    digest = xxhash.xxh3_128(json.dumps(identity, sort_keys=True).encode())
    if version is None and not _is_built_in(cls):
        for file_name in dict.fromkeys([load_module(module).__file__, *modules]):
            digest.update(Path(file_name).read_bytes() if file_name else b"")
    recipe = Recipe(module, name, plain, typed, tuple(modules))
    mark = READS_TAGS if issubclass(cls, Encoder) and cls.reads_tags else ""
    return ExecutorSpec(cls, recipe, identity, digest.hexdigest() + mark)


def _code_version(cls: type[Executor]) -> str | None:
    """A hash of a user's class and its bases, which comments and layout do not change."""
    code = []
    for base in cls.__mro__:
        file = getattr(sys.modules.get(base.__module__), "__file__", None) or ""
        if issubclass(base, Executor) and file.endswith(".py") and not _is_built_in(base):
            with _parsing:
                nodes = ast.walk(ast.parse(Path(file).read_bytes()))
            classes = (node for node in nodes if isinstance(node, ast.ClassDef))
            code += [ast.unparse(node) for node in classes if node.name == base.__name__]
    return f"code-{xxhash.xxh32_hexdigest(repr(code).encode())}" if code else None


def _is_built_in(cls: type) -> bool:
    return cls.__module__.partition(".")[0] in ("flowrt", "flowrt_executors")


def _find(uses: str, place: Place, modules: list[str]) -> tuple[str, str] | None:
    """The module and the name of the class that `uses` means."""
    if uses.rstrip(":").endswith(".py"):
        place.report(f"name the class too, as in `{uses.rstrip(':')}:MyExecutor`")
        return None
    module, _, name = uses.replace(".py::", ".py:").rpartition(":")
    if not module:
        known = {each: path for path in modules for each in executors_in(load_module(path))}
        if name in known:
            return known[name], name
        if name not in _registered().names:
            # Its package may have been installed since.
            _registered.cache_clear()
        if name not in (registered := _registered()).names:
            place.report(dialect.refusal(name) or _unknown(name, [*registered.names, *known]))
            return None
        module, name = registered[name].module, registered[name].attr
    elif module.endswith(".py"):
        module = str(place.path(module))
    elif refusal := dialect.refusal(uses):
        place.report(refusal)
        return None
    return (module, name) if _imports(module, place) else None


def _unknown(name: str, choices: list[str]) -> str:
    said = f"unknown executor `{name}`. {suggest(name, [*choices, '_merge'])}"
    if nearest(name, choices):
        return said
    return f"{said} Name your own as `file.py:Class`, and a model under `with`."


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
    hint = suggest(path.name, siblings) if siblings else "A path is relative to this file."
    return f"the file {path} does not exist. {hint}"
