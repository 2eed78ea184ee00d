import subprocess
import sys
from pathlib import Path

import pytest


# Drawing from the recursive filter schema is slow.
@pytest.mark.timeout(900)
def test_schemathesis_finds_no_fault(start, project):
    server = start(project, "serve", "index.yml")
    server.index({"id": "a1", "text": "Oil prices rose.", "tags": {"year": 2020}}, "Gold fell.")
    command = [Path(sys.executable).with_name("schemathesis"), "run", f"{server.url}/openapi.json"]
    options = ["--checks", "all", "--max-examples", "25", "--seed", "1", "--no-color"]
    options += ["--request-timeout", "300"]
    done = subprocess.run(command + options, cwd=project.folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "Tested: 10" in done.stdout
