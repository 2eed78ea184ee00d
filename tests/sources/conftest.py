import json

import pytest

from flowrt import Flow
from flowrt.store.catalog import Catalog
from support import INDEX_FLOW


@pytest.fixture(scope="module")
def passing(tmp_path_factory):
    """A running flow that changes nothing, shared by the tests that only read."""
    path = tmp_path_factory.mktemp("flow") / "pass.yml"
    path.write_text("pods: [{name: nothing}]")
    with Flow.load(path, path.with_name("workspace"), lazy=True) as flow:
        yield flow


@pytest.fixture
def read(passing, tmp_path):
    """Saves a file, and returns its documents; an unreadable one as its origin and reason."""

    def read(name, content=None, **settings):
        path = tmp_path / name
        if content is not None:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content.encode() if isinstance(content, str) else content)
        return [
            f"{write.origin.removeprefix(f'{tmp_path}/')}: {write.unreadable.reason}"
            if write.unreadable
            else write.doc
            for write in passing.read([str(path)], **settings)
        ]

    return read


class Synced:
    """A project whose encoder notes what it reads."""

    def __init__(self, project):
        self.project, self.log = project, project.folder / "encoded.log"
        noting = f'HashEncoder", with: {{log: {json.dumps(str(self.log))}}}'
        self.flow_text = INDEX_FLOW.replace('HashEncoder"', noting)
        project.write("index.yml", self.flow_text)

    def open(self, workspace=None):
        return Flow.load(self.project.index_flow, workspace or self.project.workspace, lazy=True)

    def sync(self, *inputs, **options):
        with self.open() as flow:
            return flow.sync([str(self.project.folder / each) for each in inputs], **options)

    def encoded(self):
        """The texts encoded since the last call."""
        lines = self.log.read_text().splitlines() if self.log.exists() else []
        self.log.write_text("")
        return sorted(line.strip("'") for line in lines)

    def documents(self, workspace=None):
        with Catalog(workspace or self.project.workspace) as catalog:
            prefix = f"{self.project.folder}/"
            return {doc.id.removeprefix(prefix): doc for doc in catalog.documents()}

    def failed(self):
        return self.project.json("status")["failed"]


@pytest.fixture
def synced(project):
    return Synced(project)
