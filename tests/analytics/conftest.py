import dataclasses

import pytest

from flowrt import Flow
from flowrt.spec.loader import load_spec
from flowrt.spec.schema import SqlOptions


@pytest.fixture(scope="module", params=["datafusion", "duckdb"])
def engine(request):
    return request.param


@pytest.fixture(scope="session")
def querying():
    """A project's query flow, with some settings of `sql`."""

    def make(project, **options):
        spec = dataclasses.replace(load_spec(project.query_flow), sql=SqlOptions(**options))
        return Flow(spec, project.workspace, lazy=True)

    return make
