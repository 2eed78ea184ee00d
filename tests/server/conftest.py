"""Real servers, started as a user starts them."""

import base64
import contextlib
import io
import re
import signal
import subprocess
import uuid

import httpx
import PIL.Image
import pytest

from support import PODS, Project, wait_until

# Pods that misbehave on request. A file named like the first word holds a query back.
MOODY = """
import os, time
from pathlib import Path
from flowrt import Executor, PermanentError, FatalError

class Moody(Executor):
    def process(self, doc):
        here, word = Path(__file__).parent, doc.text.partition(" ")[0]
        (here / "moody.pid").write_text(str(os.getpid()))
        if word.isalpha() and (here / f"hold-{word}").exists():
            with open(here / "held", "a") as held:
                print(doc.text, file=held)
            while (here / f"hold-{word}").exists():
                time.sleep(0.01)
        if word == "pear":
            time.sleep(0.05)
        if word in ("corrupt", "buggy", "fatal"):
            raise {"corrupt": PermanentError, "buggy": KeyError, "fatal": FatalError}[word](word)

class Colours(Executor):
    '''Stands in for an image model: a picture's vector is its mean colour.'''
    media_types = ("image/",)
    def process(self, doc):
        import io, urllib.request, numpy, PIL.Image
        from flowrt import Document
        if doc.embedding is not None or doc.chunks or not (doc.blob or doc.uri):
            return
        try:
            data = doc.blob or urllib.request.urlopen(doc.uri).read()
            vector = numpy.asarray(PIL.Image.open(io.BytesIO(data)).convert("RGB")).mean((0, 1))
        except OSError:
            if not doc.id:
                raise PermanentError("it is not an image") from None
            vector = numpy.zeros(3)
        doc.chunks = [Document(embedding=vector + 1, tags={"frame": 3, "time": 0.25})]
"""


class Server:
    def __init__(self, project, arguments, **options):
        self.project = project
        self.log_file = project.folder / f"server-{uuid.uuid4().hex}.log"
        with self.log_file.open("w") as log:
            port = () if "--port" in arguments else ("--port", 0)
            self.process = project.start(
                *arguments, *port, stdout=subprocess.DEVNULL, stderr=log, **options
            )

    @property
    def log(self):
        return self.log_file.read_text()

    def wait(self):
        def address():
            assert self.process.poll() is None, self.log
            return re.search(r"serving on (http://[\d.]+:(\d+))", self.log)

        self.url, self.port = wait_until(address).groups()
        self.http = self.client()
        return self

    def client(self, token=None):
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        return httpx.Client(base_url=self.url, headers=headers, timeout=120, trust_env=False)

    def post(self, path, status=200, client=None, **body):
        reply = (client or self.http).post(f"/api/{path}", json=body)
        assert reply.status_code == status, reply.text + self.log[-2000:]
        return reply.json()

    def index(self, *docs, **options):
        return [doc["status"] for doc in self.post("index", data=docs, **options)["index"]["docs"]]

    def matches(self, query, **options):
        return self.post("search", data=[query], **options)["search"]["docs"][0]["matches"]

    def ids(self, query, **options):
        return [match["id"] for match in self.matches(query, **options)]

    def flow(self, name):
        flows = self.http.get("/api/graph").json()["flows"]
        return next(flow for flow in flows if flow["name"] == name)

    def stop(self):
        self.process.send_signal(signal.SIGTERM)
        try:
            self.process.wait(60)
        finally:
            self.process.kill()
        # Only a worker may show one, and only for a user's code.
        assert not re.search(r"(?<!\[moody\] )Traceback", self.log), self.log


@contextlib.contextmanager
def _servers():
    with contextlib.ExitStack() as stack:

        def start(project, *arguments, wait=True, **options):
            server = Server(project, arguments, **options)
            stack.callback(server.stop)
            return server.wait() if wait else server

        yield start


@pytest.fixture
def start(no_process_left):
    with _servers() as start:
        yield start


@pytest.fixture(scope="module")
def start_shared():
    with _servers() as start:
        yield start


@pytest.fixture(scope="module")
def new_project(tmp_path_factory):
    """A project whose flows begin with the moody pod and, with `pictures`, read images."""

    def make(prefetch=32, replicas=1, pictures=False):
        project = Project(tmp_path_factory.mktemp("project"))
        project.write("moody.py", MOODY)
        first = f"pods:\n  - {{name: moody, uses: 'moody.py:Moody', replicas: {replicas}}}\n"
        for flow in (project.index_flow, project.query_flow):
            text = flow.read_text().replace("with: {read_only: true}\n", "")
            text = text.replace("pods:\n", f"with: {{prefetch: {prefetch}}}\n{first}")
            if pictures:
                text = re.sub(r".*chunk_seg.*\n", "", text)
                text = text.replace(f"{PODS}:HashEncoder", "moody.py:Colours")
            flow.write_text(text)
        return project

    return make


def _gif(colour):
    frames = [PIL.Image.new("RGB", (40, 30), colour) for _ in range(2)]
    frames[1].putpixel((0, 0), (255, 255, 255))
    file = io.BytesIO()
    frames[0].save(file, "GIF", save_all=True, append_images=frames[1:], loop=0)
    return file.getvalue()


@pytest.fixture(scope="session")
def gifs():
    return {name: _gif(name) for name in ("red", "crimson", "green", "blue", "navy", "darkred")}


@pytest.fixture(scope="session")
def data_uri():
    return lambda data, kind="image/gif": f"data:{kind};base64,{base64.b64encode(data).decode()}"
