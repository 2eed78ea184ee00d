import contextlib
import os
import uuid

import psutil
import pytest
from cluster.fixtures import launcher, on_ray, ray_cluster  # noqa: F401
from hypothesis import settings

from services import enter_own_network
from support import Project, wait_until

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_configure(config):
    if config.option.markexpr == "ray":
        enter_own_network()


def pytest_collection_modifyitems(config, items):
    """Ray's threads outlast a test, so its tests get a process, and a network, to themselves."""
    if config.option.markexpr != "ray":
        config.hook.pytest_deselected(items=[i for i in items if i.get_closest_marker("ray")])
        items[:] = [item for item in items if not item.get_closest_marker("ray")]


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
