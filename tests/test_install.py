"""A built wheel, used from outside the checkout with the real model."""

import json
import os
import shutil
import subprocess
import sys
import zipfile

from support import ROOT

SOURCES = ["flowrt", "executors", "flows", "docs", "setup.cfg", "pyproject.toml", "README.md"]


def test_the_wheel_holds_all_that_a_first_run_needs(project, tmp_path_factory):
    source, site = tmp_path_factory.mktemp("source"), tmp_path_factory.mktemp("site")
    for name in SOURCES:
        (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, source / name)
    build = [sys.executable, "-m", "build", "--wheel", "--no-isolation", source]
    subprocess.run(build, check=True, capture_output=True)
    with zipfile.ZipFile(next(source.glob("dist/*.whl"))) as wheel:
        wheel.extractall(site)
    for package, folder in {"flowrt": "flowrt", "flowrt_flows": "flows"}.items():
        for path in (ROOT / folder).rglob("*.*"):
            if "__pycache__" not in path.parts:
                assert (site / package / path.relative_to(ROOT / folder)).exists(), path

    installed = os.environ | {"PYTHONPATH": str(site)}
    project.run("init", env=installed)
    assert project.json("index", "flows/index.yml", "--limit", 2, env=installed)["indexed"] == 2
    project.write("notes/pets.md", "# Pets\n\nThe puppy needs a walk every morning.")
    project.write("notes/tax.txt", "File the income return before April.")
    project.run("index", "flows/index.yml", "notes", env=installed)
    reply = json.loads(project.run("query", "dog exercise", "--json", env=installed).stdout)
    assert reply["search"]["docs"][0]["matches"][0]["uri"].endswith("pets.md")
