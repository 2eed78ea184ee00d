"""What earlier versions wrote. Never change it; scripts/write_format_fixture.py adds more."""

import subprocess
from pathlib import Path

import pytest
from searching import ids, reading
from snapshots.states import state_of

from flowrt.snapshots import archive
from flowrt.store import manifest

FORMATS = Path(__file__).parent / "formats"


def test_the_current_formats_have_a_fixture():
    assert (FORMATS / f"{manifest.FORMAT}-{archive.FORMAT}").is_dir()


@pytest.mark.parametrize("folder", sorted(FORMATS.iterdir()), ids=lambda folder: folder.name)
def test_it_still_opens(project, folder):
    subprocess.run(["tar", "-xf", folder / "workspace.tar.gz", "-C", project.folder], check=True)
    project.run("restore", folder / "snapshot", "--shards", 3, "-w", "restored")
    for name in ("workspace", "restored"):
        assert project.json("verify", "-w", name)["rebuilt"] == []
        assert project.json("failed", "-w", name)["id"] == "flat"
        with reading(project, name) as flow:
            assert ids(flow, "green needle", retrieval="keyword") == ["fir"]
            assert ids(flow, [1, 0], retrieval="dense") == ["elm", "fir", "oak"]
            assert ids(flow, [1, 0], retrieval="dense", filter={"height": 10}) == ["oak"]
    assert state_of(project.folder / "restored") == state_of(project.workspace)
    report = project.json("reindex", folder / "snapshot", folder / "index.yml", "-w", "copied")
    assert report["indexed"] == 3
