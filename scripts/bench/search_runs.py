"""What the search benchmarks share: contestants in other processes, and servers under load."""

import contextlib
import http.client
import json
import re
import subprocess
import time
from pathlib import Path
from statistics import median

from harness import FLOWRT, ROOT

from flowrt import Flow

PEERS = Path(__file__).parent / "peers"

_WRK_SCRIPT = """
local bodies, sent = {}, 0
for line in io.lines("BODIES") do bodies[#bodies + 1] = line end
function request()
  sent = sent + 1
  return wrk.format("POST", nil, {["Content-Type"] = "application/json"}, bodies[sent])
end
"""


class Timings:
    def __init__(self):
        self.seconds, self.found = [], []

    @property
    def p50(self):
        """In milliseconds."""
        return 1000 * median(self.seconds)

    def add(self, seconds, found):
        self.seconds += seconds
        self.found += found


class Contestant(subprocess.Popen):
    """A script from peers/. It ends when its input is closed."""

    def __init__(self, python, script, *arguments):
        command = [python, PEERS / script, *arguments]
        super().__init__(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        self.first_line = self.stdout.readline()
        if not self.first_line:
            raise SystemExit(f"{script} did not start")

    def time(self, start, end):
        print(start, end, file=self.stdin, flush=True)
        return json.loads(self.stdout.readline())


class Endpoint:
    """`matches` picks the ids out of a reply, best first."""

    def __init__(self, port, path, matches):
        self.port, self.path, self.matches = port, path, matches

    def time(self, bodies):
        """One request at a time, on one connection."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port)
        seconds, found = [], []
        for body in [json.dumps(each).encode() for each in bodies]:
            started = time.perf_counter()
            connection.request("POST", self.path, body, {"Content-Type": "application/json"})
            response = connection.getresponse()
            reply = response.read()
            seconds.append(time.perf_counter() - started)
            assert response.status == 200, reply
            found.append([int(match["id"]) for match in self.matches(json.loads(reply))])
        connection.close()
        return seconds, found

    def rate(self, bodies, seconds, scratch):
        """Requests a second over 16 connections. No body is sent twice."""
        (scratch / "bodies").write_text("\n".join(map(json.dumps, bodies)))
        (scratch / "load.lua").write_text(_WRK_SCRIPT.replace("BODIES", str(scratch / "bodies")))
        url = f"http://127.0.0.1:{self.port}{self.path}"
        command = ["wrk", "-t1", "-c16", f"-d{seconds}s", "-s", scratch / "load.lua", url]
        output = subprocess.check_output(command, text=True)
        assert not re.search("Non-2xx|Socket errors", output), output
        assert int(re.search(r"(\d+) requests in", output)[1]) < len(bodies)
        return float(re.search(r"Requests/sec:\s*(\S+)", output)[1])


def index(workspace, docs, shards=2):
    """With the shipped flow."""
    with Flow.load(ROOT / "flows/index.yml", workspace, {"SHARDS": shards}) as flow:
        report = flow.index(docs)
    assert report.indexed == report.received > 0, report
    return report


@contextlib.contextmanager
def serving(workspace):
    """`flowrt search`, with its `pid` and the `seconds` that it took to be ready."""
    started = time.perf_counter()
    command = [*FLOWRT, "search", "-w", workspace, "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            port = next(found[1] for x in process.stderr if (found := re.search(r"1:(\d+)", x)))
            endpoint = Endpoint(port, "/api/search", lambda r: r["search"]["docs"][0]["matches"])
            endpoint.pid, endpoint.seconds = process.pid, time.perf_counter() - started
            yield endpoint
        finally:
            process.terminate()
