"""One Ray cluster for all the tests that are marked `ray`."""

import pytest
from cluster.nodes import Cluster

from support import wait_until


@pytest.fixture(scope="session")
def ray_cluster():
    """One node, which shares the tests' files. A test that adds nodes also removes them."""
    import ray

    from flowrt.cluster import nodes

    with Cluster(gpus=2, labels={"role": "head"}) as cluster:
        nodes.connect(cluster.address)
        yield cluster
        ray.shutdown()


@pytest.fixture
def on_ray(ray_cluster, monkeypatch):
    """Flows and commands run on the cluster, and must give back all that they reserve."""
    import ray

    monkeypatch.setenv("FLOWRT_RAY", ray_cluster.address)
    yield ray_cluster
    groups = ray.util.placement_group_table
    wait_until(lambda: all(each["state"] == "REMOVED" for each in groups().values()))


@pytest.fixture(params=["local", pytest.param("ray", marks=pytest.mark.ray)])
def launcher(request):
    """Runs a test on both launchers."""
    if request.param == "ray":
        request.getfixturevalue("on_ray")
    return request.param
