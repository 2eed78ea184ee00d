"""Two nodes in network namespaces of their own, with one link between them that fails and heals.

Run it with scripts/partition, which gives this process, the head's host, its empty network.
"""

import contextlib
import logging
import os
import subprocess
import tempfile
import threading
import time
from pathlib import Path

from cluster.nodes import Cluster
from cluster.work import documents, index_around, write_flow
from snapshots.states import answers, state_of

from flowrt import Flow
from support import Project, wait_until

HEAD, FAR = "10.77.0.1", "10.77.0.2"
# For each cut: its seconds, and whether the far node's workers must have been replaced.
CUTS = {"a short cut": (5, False), "a long cut": (14, True)}


def run(command, prefix=()):
    subprocess.run([*prefix, *command.split()], check=True)


@contextlib.contextmanager
def far_network():
    """Yields the prefix of a command that is to run there."""
    with subprocess.Popen(["unshare", "--net", "cat"], stdin=subprocess.PIPE) as holder:
        namespace = f"/proc/{holder.pid}/ns/net"
        wait_until(lambda: os.readlink(namespace) != os.readlink("/proc/self/ns/net"))
        inside = ["nsenter", f"--net={namespace}"]
        run(f"ip link add near type veth peer name far netns {holder.pid}")
        for link, address, prefix in (("near", HEAD, ()), ("far", FAR, inside)):
            run("ip link set lo up", prefix)
            run(f"ip address add {address}/24 dev {link}", prefix)
            run(f"ip link set {link} up", prefix)
        yield inside


def main():
    logging.basicConfig(format="%(relativeCreated)6.0f ms  %(message)s")
    docs = documents(1500)
    with contextlib.ExitStack() as stack:
        project = Project(Path(stack.enter_context(tempfile.TemporaryDirectory())))
        path = write_flow(project)
        with Flow.load(path, project.folder / "local") as flow:
            flow.index(docs)
        expected = state_of(project.folder / "local"), answers(project, "local")

        inside = stack.enter_context(far_network())
        cluster = stack.enter_context(Cluster(HEAD, check_seconds=3))
        stack.callback(shut_down_ray)
        hidden = [("-t", "tmpfs", "none", project.folder)]
        far = cluster.add(FAR, mounts=hidden, prefix=inside)

        def far_workers():
            return sum("fork_server" in each for each in far.commands())

        for name, (seconds, replaces) in CUTS.items():
            mend = threading.Timer(seconds, run, ["ip link set far up", inside])

            def cut(mend=mend):
                assert far_workers(), "no worker runs on the far node"
                run("ip link set far down", inside)
                mend.start()

            started = time.monotonic()
            with Flow.load(path, project.folder / name, ray=cluster.address) as flow:
                # Documents go on coming after the link is back, when late replies arrive.
                report = index_around(flow, docs, cut, mend.join)
                if replaces:
                    wait_until(lambda: not far_workers())
            replaced = sum(pod.restarts for pod in report.pods.values())
            assert (report.indexed, report.failed) == (len(docs), 0), report
            assert bool(replaced) == replaces, report
            assert (state_of(project.folder / name), answers(project, name)) == expected
            print(
                f"{name} of {seconds} s: {report.indexed} documents indexed, none failed, "
                f"{replaced} workers replaced, the same index as a local run "
                f"({time.monotonic() - started:.0f} s)"
            )

        with Flow.load(path, project.folder / "after", ray=cluster.address) as flow:
            assert far_workers() and flow.index(docs[:50]).indexed == 50
        print("after the cuts: the far node takes workers again")


def shut_down_ray():
    import ray

    ray.shutdown()


if __name__ == "__main__":
    main()
