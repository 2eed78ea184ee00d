"""A real OpenSearch, in a network namespace that has only loopback, since it calls home.

A test imports and takes the fixture `opensearch`, and carries the marks `needs_opensearch`.
It runs inside that namespace, with every process and thread that it starts. Benchmarks, which
isolate themselves, use `running_opensearch`.
"""

import contextlib
import ctypes
import json
import os
import shutil
import subprocess
import tempfile
import urllib.request
from pathlib import Path

import pytest

from support import ROOT, wait_until

_NEW_NETWORK = 0x40000000
_NOBODY = 65534

# One group, so that pytest-xdist starts one server.
needs_opensearch = [pytest.mark.opensearch, pytest.mark.xdist_group("opensearch")]


def _is_isolated():
    links = json.loads(subprocess.check_output(["ip", "-json", "link", "show", "up"]))
    return [link["ifname"] for link in links if link] == ["lo"]


def _libc(name, *arguments):
    if getattr(ctypes.CDLL(None, use_errno=True), name)(*arguments):
        pytest.fail(
            f"{name}: {os.strerror(ctypes.get_errno())}. These tests need root, or a shell whose "
            "only network is loopback. scripts/test leaves them out."
        )


@contextlib.contextmanager
def _inside(namespace=None):
    """Move this thread into a network namespace, by default a new one."""
    with open("/proc/thread-self/ns/net") as home:
        if namespace:
            _libc("setns", namespace.fileno(), _NEW_NETWORK)
        else:
            _libc("unshare", _NEW_NETWORK)
        try:
            yield
        finally:
            _libc("setns", home.fileno(), _NEW_NETWORK)


def enter_own_network():
    """For good: this thread, and all that it starts, has only loopback."""
    _libc("unshare", _NEW_NETWORK)
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)


def install_opensearch():
    script = ROOT / "scripts/install-opensearch"
    return Path(subprocess.check_output([script], text=True).strip())


@contextlib.contextmanager
def running_opensearch(prefix, heap="256m"):
    """Yields the URL of a new, empty server."""
    assert _is_isolated(), "OpenSearch may run only where loopback is the only network"
    home = prefix / "libexec/opensearch"
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        shutil.copytree(home / "config", folder / "config")
        (folder / "logs").mkdir()
        # Its own options write logs into the installation, which may be shared or read-only.
        options = folder / "config/jvm.options"
        options.write_text(options.read_text().replace("logs/", f"{folder}/logs/"))
        settings = {
            "discovery.type": "single-node",
            "network.host": "127.0.0.1",
            "path.data": folder / "data",
            "path.logs": folder / "logs",
            "node.portsfile": "true",
            "cluster.routing.allocation.disk.threshold_enabled": "false",
        }
        environment = {
            "PATH": os.defpath,
            "OPENSEARCH_JAVA_HOME": str(prefix / "lib/jvm"),
            "OPENSEARCH_PATH_CONF": str(folder / "config"),
            "OPENSEARCH_TMPDIR": name,
            "OPENSEARCH_JAVA_OPTS": f"-Xms{heap} -Xmx{heap}",
        }
        # It refuses to run as root. Under another name it can still read what root can.
        rename = ["unshare", f"--map-user={_NOBODY}", f"--map-group={_NOBODY}"] * (not os.geteuid())
        command = [*rename, home / "bin/opensearch", *(f"-E{k}={v}" for k, v in settings.items())]
        log, ports = folder / "output", folder / "logs/http.ports"
        with (
            log.open("w") as output,
            subprocess.Popen(command, env=environment, stdout=output, stderr=output) as server,
        ):
            try:
                wait_until(lambda: ports.exists() or server.poll() is not None, seconds=240)
                assert server.poll() is None, log.read_text()
                url = f"http://{ports.read_text().split()[0]}"
                ask(url, "GET", "/_cluster/health?wait_for_status=green&timeout=120s")
                yield url
            finally:
                server.kill()


def ask(url, method, path, body=None):
    data = None if body is None else json.dumps(body).encode()
    request = urllib.request.Request(
        url + path, data, {"Content-Type": "application/json"}, method=method
    )
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as response:
        return json.load(response)


# Each module that imports a fixture gets its own copy of it, so the server is kept here.
_SERVER = pytest.StashKey()


def _start(config):
    prefix, namespace, session = install_opensearch(), None, contextlib.ExitStack()
    config.add_cleanup(session.close)
    with contextlib.ExitStack() as isolation:
        if not _is_isolated():
            isolation.enter_context(_inside())
            subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
            namespace = session.enter_context(Path("/proc/thread-self/ns/net").open())
        return session.enter_context(running_opensearch(prefix)), namespace


@pytest.fixture
def opensearch(pytestconfig):
    """The URL of the session's server. Give each test's indexes names of their own."""
    if _SERVER not in pytestconfig.stash:
        pytestconfig.stash[_SERVER] = _start(pytestconfig)
    url, namespace = pytestconfig.stash[_SERVER]
    with _inside(namespace) if namespace else contextlib.nullcontext():
        yield url
