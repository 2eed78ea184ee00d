"""The command that installs an extra works wherever flowrt came from."""

import configparser
import importlib.util
import shlex
import sys

import pytest
from packaging.requirements import Requirement

from flowrt import extras
from support import ROOT


@pytest.mark.parametrize("has_pip", [True, False])
@pytest.mark.parametrize("extra", ["sql", "duckdb", "s3", "ray", "vision", "gpu"])
def test_it_names_this_python_and_the_extras_own_packages(monkeypatch, extra, has_pip):
    (setup := configparser.ConfigParser()).read(ROOT / "setup.cfg")
    wanted = setup["options.extras_require"][extra].split()
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: has_pip)
    words = shlex.split(extras.needs(extra).partition("with: ")[2])
    command, packages = words[: -len(wanted)], words[-len(wanted) :]
    assert [*map(Requirement, packages)] == [*map(Requirement, wanted)]
    assert sys.executable in command and (command[0] == "uv") != has_pip
