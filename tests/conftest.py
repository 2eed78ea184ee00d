import contextlib
import os
import uuid

import psutil
import pytest
from hypothesis import settings

from support import Project, wait_until

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture
def project(tmp_path, no_process_left):
    return Project(tmp_path)


@pytest.fixture
def no_process_left(monkeypatch):
    """Fails a test whose processes outlive it. They are known by a mark in their environment."""
    mark = uuid.uuid4().hex
    monkeypatch.setenv("FLOWRT_TEST_MARK", mark)

    def marked():
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process.pid != os.getpid() and process.environ().get("FLOWRT_TEST_MARK") == mark:
                    found.append(process)
        return found

    yield marked
    try:
        wait_until(lambda: not marked(), seconds=15)
    finally:
        for process in marked():
            with contextlib.suppress(psutil.Error):
                process.kill()
