"""Real Ray nodes, each in namespaces of its own."""

import contextlib
import json
import os
import secrets
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest.mock import patch

import psutil

from support import wait_until

PORT = 6379
# `ray`, less the dashboard's process, which calls outside addresses whatever the settings say.
_RAY = """
from ray._private.node import Node
from ray.scripts.scripts import main
Node.start_api_server = Node.start_monitor = lambda *arguments, **options: None
main()
"""


class Cluster(contextlib.ExitStack):
    """Sets the variables with which this process and its children can join it.

    Ray calls a node dead after five failed checks, by default 3 seconds apart.
    """

    def __init__(self, head="127.0.0.2", check_seconds=1, **options):
        super().__init__()
        assert not subprocess.check_output(["ip", "route", "show", "default"]), "not isolated"
        # Ray's socket paths leave no room for a deep folder.
        self.folder = Path(self.enter_context(tempfile.TemporaryDirectory(dir="/tmp")))
        self.address = f"{head}:{PORT}"
        settings = {
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
            "RAY_enable_worker_prestart": "0",
            "RAY_health_check_period_ms": str(1000 * check_seconds),
        }
        self.enter_context(patch.dict(os.environ, settings))
        self._count = 0
        self.head = self._start(
            head, ["--head", f"--port={PORT}", f"--temp-dir={self.folder}"], **options
        )

    def add(self, address=None, **options):
        """Returns a Node. It ends with the cluster at the latest."""
        address = address or f"127.0.0.{2 + self._count}"
        return self._start(address, [f"--address={self.address}"], **options)

    def remove(self, node):
        """Returns once Ray has noticed."""
        from flowrt.cluster.nodes import alive

        node.kill()
        wait_until(lambda: all(each.address != node.address for each in alive()))

    def _start(self, address, role, cpus=2, gpus=0, labels=None, mounts=(), prefix=()):
        """`mounts` are the arguments of `mount` commands that hold for this node alone."""
        self._count += 1
        log = self.folder / f"node-{self._count}.log"
        start = [
            *(sys.executable, "-P", "-u", "-c", _RAY, "start", "--block", *role),
            *(f"--node-ip-address={address}", f"--num-cpus={cpus}", f"--num-gpus={gpus}"),
            *(f"--object-store-memory={80 << 20}", "--min-worker-port=0", "--max-worker-port=0"),
            *("--dashboard-agent-listen-port=0", "--disable-usage-stats"),
            *([f"--labels={json.dumps(labels)}"] if labels else []),
        ]
        steps = [*(["mount", *map(str, each)] for each in mounts), ["exec", *start]]
        script = " && ".join(map(shlex.join, steps))
        # The node's processes all die with the first, as with a machine that is switched off.
        apart = ["unshare", "--pid", "--kill-child", "--mount-proc"] if len(role) == 1 else []
        with log.open("w") as output:
            process = subprocess.Popen(
                [*prefix, *apart, "sh", "-c", script], stdout=output, stderr=output, cwd="/"
            )
        node = Node(address, process)
        self.callback(node.kill)
        while "Ray runtime started" not in log.read_text():
            with contextlib.suppress(subprocess.TimeoutExpired):
                raise AssertionError(f"{process.wait(0.1)}: {log.read_text()}")
        return node


class Node:
    def __init__(self, address, process):
        self.address, self._process = address, process

    def processes(self):
        return psutil.Process(self._process.pid).children(recursive=True)

    def commands(self):
        found = []
        for each in self.processes():
            with contextlib.suppress(psutil.Error):
                found.append(" ".join(each.cmdline()))
        return found

    def kill(self):
        if self._process.poll() is None:
            for each in self.processes():
                with contextlib.suppress(psutil.Error):
                    each.kill()
            self._process.kill()
            self._process.wait()
