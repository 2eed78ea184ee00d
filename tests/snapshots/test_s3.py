"""Against SeaweedFS, where loopback is the only network."""

import os
import subprocess
import sys

import pytest
from snapshots.states import encoded, index, state_of, write_flows
from snapshots.test_reindex import TEXTS

from services import _inside
from support import ROOT, wait_until

pytestmark = pytest.mark.s3

ENDPOINT = "http://127.0.0.1:8333"
KEYS = {"AWS_ACCESS_KEY_ID": "tester", "AWS_SECRET_ACCESS_KEY": "only-for-this-test"}


@pytest.fixture
def s3(project, monkeypatch):
    prefix = subprocess.check_output([ROOT / "scripts/install-seaweedfs"], text=True).strip()
    settings = {"AWS_ENDPOINT_URL": ENDPOINT, "AWS_EC2_METADATA_DISABLED": "true", "NO_PROXY": "*"}
    for name, value in (KEYS | settings).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("no_proxy", "*")
    (data := project.folder / "seaweed").mkdir()
    command = [f"{prefix}/bin/weed", "server", "-s3", "-ip=127.0.0.1", f"-dir={data}"]
    command += ["-master.volumeSizeLimitMB=8", "-volume.minFreeSpace=0", "-master.telemetry=false"]
    with _inside(), (project.folder / "seaweed.log").open("w") as log:
        subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
        with subprocess.Popen(command, cwd=data, stdout=log, stderr=log) as server:
            try:
                wait_until(lambda: server.poll() is not None or _ask("mkdir('backups')"), 180)
                assert server.poll() is None
                yield
            finally:
                server.kill()


def _ask(call):
    """In a process of its own, since the client's thread may be older than the namespace."""
    code = f"import fsspec; fsspec.filesystem('s3').{call}"
    return not subprocess.run([sys.executable, "-c", code], capture_output=True).returncode


def test_a_snapshot_in_a_bucket(project, s3):
    url = "s3://backups/nightly/1"
    write_flows(project)
    index(project, TEXTS)
    encoded(project)
    project.run("snapshot", url)
    assert "overwrites nothing" in project.run("snapshot", url, status=2).stderr
    project.run("restore", url, "-w", "restored")
    project.run("reindex", url, write_flows(project, "other", step="Picky"), "-w", "reindexed")
    for name in ("restored", "reindexed"):
        assert state_of(project.folder / name) == state_of(project.workspace)
    assert not encoded(project)

    wrong = os.environ | {"AWS_SECRET_ACCESS_KEY": "not-the-right-one"}
    said = project.run("restore", url, "-w", "refused", status=2, env=wrong).stderr
    assert url in said and "Traceback" not in said and "not-the-right-one" not in said
    assert _ask("pipe_file('backups/nightly/1/documents/000000.parquet', b'PAR1')")
    said = project.run("restore", url, "-w", "refused", status=2).stderr
    assert "documents/000000.parquet is damaged" in said
    assert not (project.folder / "refused").exists()
