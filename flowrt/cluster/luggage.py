"""The user's Python files, which travel to every node that runs a worker."""

import os
import site
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

from flowrt.errors import UsageError
from flowrt.loading import Recipe
from flowrt.runtime.worker import Setup

MAX_BYTES = 64 << 20


class Luggage:
    """`files` go by their absolute paths, and a node keeps them so under a folder of its own."""

    def __init__(self, recipes: Iterable[Recipe]) -> None:
        modules = [name for recipe in recipes for name in (recipe.module, *recipe.py_modules)]
        self._roots = list(dict.fromkeys(filter(None, map(_root_of, modules))))
        paths = {Path(name) for name in modules if name.endswith(".py")}
        for root in self._roots:
            paths.update(_importable(root), _imported(root))
        if sum(path.stat().st_size for path in paths) > MAX_BYTES:
            raise UsageError(
                f"the Python files in {', '.join(map(str, self._roots))} pass {MAX_BYTES >> 20} "
                "MiB. Give the executors a folder of their own, or install them on every node."
            )
        self.files = {str(path): path.read_bytes() for path in paths}

    def unpacked(self, setup: Setup, folder: str) -> Setup:
        """A setup whose modules are those in a node's folder."""

        def moved(module: str) -> str:
            return folder + module if module.endswith(".py") else module

        recipe = setup.recipe | {
            "module": moved(setup.recipe["module"]),
            "py_modules": list(map(moved, setup.recipe["py_modules"])),
        }
        return replace(setup, recipe=recipe, sys_path=[f"{folder}{root}" for root in self._roots])


def _root_of(module: str) -> Path | None:
    """The folder from which a module is imported, unless it is an installed one."""
    if module.endswith(".py"):
        return Path(module).parent
    file = sys.modules[module].__file__
    if not file or module.partition(".")[0] in ("flowrt", "flowrt_executors") or _is_library(file):
        return None
    return Path(file).absolute().parents[module.count(".") + file.endswith("__init__.py")]


def _is_library(file: str) -> bool:
    places = sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages()
    return file.startswith(tuple(place + os.sep for place in places))


def _importable(folder: Path) -> Iterator[Path]:
    """Also what an executor imports only once it runs."""
    yield from filter(Path.is_file, folder.glob("*.py"))
    for package in folder.glob("*/__init__.py"):
        yield from filter(Path.is_file, package.parent.rglob("*.py"))


def _imported(folder: Path) -> Iterator[Path]:
    """A folder with no __init__.py is known for a package only by having been imported."""
    for module in list(sys.modules.values()):
        file = getattr(module, "__dict__", {}).get("__file__") or ""
        if file.startswith(f"{folder}{os.sep}") and file.endswith(".py") and not _is_library(file):
            yield from filter(Path.is_file, [Path(file)])
