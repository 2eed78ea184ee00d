"""Helpers shared by the tests."""

import json
import subprocess
import sys
import textwrap
import time
from pathlib import Path

ROOT = Path(__file__).parent.parent
PODS = Path(__file__).parent / "pods.py"
FLOWRT = [sys.executable, "-m", "flowrt"]

INDEX_FLOW = f"""
!Flow
pods:
  - {{name: chunk_seg, uses: "{PODS}:Sentences"}}
  - {{name: encode, uses: "{PODS}:HashEncoder"}}
  - name: chunk_idx
    uses: ChunkIndexer
    shards: ${{SHARDS:-2}}
  - {{name: doc_idx, uses: DocumentIndexer, needs: gateway}}
  - {{name: join, needs: [doc_idx, chunk_idx]}}
"""

QUERY_FLOW = f"""
!Flow
with: {{read_only: true}}
pods:
  - {{name: chunk_seg, uses: "{PODS}:Sentences"}}
  - {{name: encode, uses: "{PODS}:HashEncoder"}}
  - {{name: chunk_idx, uses: ChunkIndexer}}
  - {{name: ranker, uses: Ranker}}
  - {{name: doc_idx, uses: DocumentIndexer}}
"""


class Project:
    """A user's folder. `index.yml` and `query.yml` there need no model."""

    def __init__(self, folder):
        self.folder = folder
        self.workspace = folder / "workspace"
        self.index_flow = self.write("index.yml", INDEX_FLOW)
        self.query_flow = self.write("query.yml", QUERY_FLOW)

    def write(self, name, text):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text).lstrip("\n"))
        return path

    def records(self, name, records):
        return self.write(name, "".join(json.dumps(record) + "\n" for record in records))

    def run(self, *arguments, status=0, **options):
        """Run the real command in this folder, and check its exit status."""
        command = [*FLOWRT, *map(str, arguments)]
        done = subprocess.run(command, cwd=self.folder, capture_output=True, text=True, **options)
        assert done.returncode == status, done.stdout + done.stderr
        return done

    def json(self, *arguments, **options):
        return json.loads(self.run(*arguments, "--json", **options).stdout)

    def json_lines(self, *arguments, **options):
        return [json.loads(line) for line in self.run(*arguments, **options).stdout.splitlines()]

    def start(self, *arguments, **options):
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True} | options
        return subprocess.Popen([*FLOWRT, *map(str, arguments)], cwd=self.folder, **options)


def wait_until(condition, seconds=60):
    """Returns the condition's first true value. The limit only guards against a hang."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)
    return value
