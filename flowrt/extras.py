"""What to tell a user who lacks an optional part of flowrt."""

import importlib.metadata
import importlib.util
import shlex
import sys


def needs(extra: str) -> str:
    """The end of a message, such as f"SQL {needs('sql')}".

    The command names this Python and the extra's own packages, so it works from any folder,
    wherever flowrt came from.
    """
    parts = (each.partition(";") for each in importlib.metadata.requires("flowrt") or ())
    packages = [package.strip() for package, _, marker in parts if f'"{extra}"' in marker]
    if importlib.util.find_spec("pip"):
        command = [sys.executable, "-m", "pip", "install"]
    else:
        command = ["uv", "pip", "install", "--python", sys.executable]
    return f"needs the `{extra}` extra. Install it with: {shlex.join(command + packages)}"
