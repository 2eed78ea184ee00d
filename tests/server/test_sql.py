"""/api/sql and facets, through a real server."""

import io
import json
import socket

import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from support import wait_until

ALL, NORTH = "all-token-0123456789", "north-token-0123456789"
SETTINGS = """
sql:
  engine: {}
  tables: {{regions: regions.csv, salaries: regions.csv, again: workspace}}
  shared: regions
"""


@pytest.fixture(scope="module", params=["datafusion", "duckdb"])
def server(request, start_shared, new_project):
    project = new_project()
    project.query_flow.write_text(project.query_flow.read_text() + SETTINGS.format(request.param))
    project.write("regions.csv", "region,head\nnorth,N\nsouth,S\n")
    tokens = [{"token": ALL, "access": "write"}, {"token": NORTH, "filter": {"region": "north"}}]
    project.write("tokens.yml", json.dumps(tokens))
    server = start_shared(project, "serve", "index.yml", "--tokens", "tokens.yml")
    server.http = server.client(ALL)
    assert server.post("sql", query="SELECT count(*) AS n FROM documents")["rows"] == [{"n": 0}]
    tags = [{"region": "north", "n": 1}] * 2 + [{"region": "south", "n": 2, "secret": "s"}] * 3
    server.index(*({"id": str(n), "text": "Boats.", "tags": each} for n, each in enumerate(tags)))
    return server


def test_each_format_holds_the_result(server):
    def body(format):
        return server.http.post("/api/sql", json={"query": query, "format": format}).content

    query = (
        "SELECT head, sum(n) AS n FROM documents JOIN regions USING (region) GROUP BY 1 ORDER BY 1"
    )
    rows = [{"head": "N", "n": 2}, {"head": "S", "n": 6}]
    reply = server.post("sql", query=query)
    assert (reply["rows"], reply["columns"][0]) == (rows, {"name": "head", "type": "string"})
    assert body("csv") == b"head,n\r\nN,2\r\nS,6\r\n"
    assert list(map(json.loads, body("json").splitlines())) == rows
    assert pq.read_table(io.BytesIO(body("parquet"))).to_pylist() == rows
    assert pa.ipc.open_stream(body("arrow")).read_all().to_pylist() == rows
    assert len(server.post("sql", query="SELECT * FROM range(150000)")["rows"]) == 150_000


def test_a_token_sees_only_its_rows_and_their_columns(server):
    north = server.client(NORTH)
    for table in ("documents", "chunks", "again", "again_chunks", "search('boats')", "regions"):
        assert server.post("sql", 200, north, query=f"SELECT count(*) AS n FROM {table}")[
            "rows"
        ] == [{"n": 2}]
    for query in ("SELECT secret FROM documents", "SELECT * FROM salaries"):
        assert server.post("sql", query=query)["rows"]
        message = server.post("sql", 409, north, query=query)["error"]["message"]
        assert not {"secret", "salaries"} & set(
            message.rpartition("are:")[2].replace(",", " ").split()
        )
    server.post("sql", 401, server.client(), query="SELECT 1")
    server.post("sql", 400, query="SELECT 1", tables={"t": "regions.csv"})
    server.post("sql", 409, query=f"SELECT * FROM '{server.project.folder}/regions.csv'")


@pytest.mark.parametrize("retrieval", ["hybrid", "keyword"])
def test_facets_count_the_matches_that_a_token_sees(server, retrieval):
    def facets(client):
        body = {"data": ["boats"], "top_k": 1, "facets": ["n"], "retrieval": retrieval}
        return server.post("search", 200, client, **body)["search"]["docs"][0]["facets"]

    assert facets(None) == {"n": [{"value": 2, "count": 3}, {"value": 1, "count": 2}]}
    assert facets(server.client(NORTH)) == {"n": [{"value": 1, "count": 2}]}
    reply = server.http.get("/api/search?q=boats&facets=region&facet_size=1").json()
    assert reply["search"]["docs"][0]["facets"] == {"region": [{"value": "south", "count": 3}]}
    server.post("search", 404, data=[{"id": "absent"}], facets=["n"])


@pytest.mark.parametrize(
    "options",
    [{"top_k": 2, "offset": 1}, {"fields": ["tags.region"]}, {"sort": "-n"}, {"top_k": 101}],
)
def test_facets_change_nothing_else_in_a_reply(server, options):
    [plain] = server.post("search", data=["boats"], **options)["search"]["docs"]
    [faceted] = server.post("search", data=["boats"], facets=["n"], **options)["search"]["docs"]
    assert faceted.pop("facets") == {"n": [{"value": 2, "count": 3}, {"value": 1, "count": 2}]}
    assert faceted == plain and plain["matches"]


def test_a_query_ends_when_its_client_leaves(server):
    server.post("sql", query="SELECT 1")
    children = psutil.Process(server.process.pid).children()
    [engine] = [each for each in children if "flowrt.analytics.engine_process" in each.cmdline()]
    before = engine.cpu_times().user
    body = json.dumps(
        {"query": "SELECT max(a.n * b.n) FROM range(9999999) a(n), range(9999999) b(n)"}
    )
    head = f"POST /api/sql HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {ALL}\r\n"
    with socket.create_connection(("127.0.0.1", int(server.port))) as client:
        client.sendall(f"{head}Content-Length: {len(body)}\r\n\r\n{body}".encode())
        wait_until(lambda: engine.cpu_times().user > before + 0.1)
    # Well before the server's own time limit.
    wait_until(lambda: not engine.is_running(), seconds=25)
    assert server.post("sql", query="SELECT 1 AS n")["rows"] == [{"n": 1}]
