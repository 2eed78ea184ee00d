"""The sink against a real GraphQL server, whose SQLite tables have foreign keys."""

import asyncio
import json
from collections import Counter

import pytest
from aiohttp import web
from shop import MAPPINGS, MUTATIONS, shop  # noqa: F401

from flowrt import Document, Flow, FlowError, RunError
from mock_services import refusal, serving
from support import wait_until


def flow_file(project, url, entity="users", arguments=None, **keys):
    project.write(f"{entity}.graphql", MUTATIONS[entity])
    given = {"url": url, "mutation": f"{entity}.graphql", "mapping": MAPPINGS.get(entity)}
    pod = {"name": entity, "uses": "GraphQLSink", "with": given | (arguments or {}), **keys}
    return project.write(f"{entity}.yml", json.dumps({"pods": [pod]}))


def load(project, *arguments, **keys):
    return Flow.load(flow_file(project, *arguments, **keys), project.workspace)


def users(count):
    return [Document(id=n, tags={"name": f"user {n}"}) for n in range(count)]


def success():
    return web.json_response({"data": {"addUser": 1}})


def test_three_entities_load_from_csv_and_a_rerun_sends_only_what_failed(project, shop):  # noqa: F811
    def index(entity, csv, status=0):
        file, flow = project.write(f"{entity}.csv", csv), flow_file(project, shop.url, entity)
        return project.json("index", flow, file, "-w", f"{entity}-workspace", status=status)

    people = 'id,name,admin\nu1,"""){ removeUser(id: 1) } $x",TRUE\nu2,007,\n'
    orders = "id,buyer,product,count\no1,u1,p1,2\no2,u3,p1,1\no3,u2,p1,many\n"
    index("users", people)
    index("products", 'id,cost,sizes\np1,2.50,"[1, 2]"\n')
    assert index("orders", orders, status=3)["failed"] == 2
    failed = project.json_lines("failed", "--json", "-w", "orders-workspace")
    assert "FOREIGN KEY" in failed[0]["error"] and "`$count` must be" in failed[1]["error"]
    index("users", people + "u3,Late,0\n")
    index("orders", orders.replace("many", "3"))
    assert shop.rows("users") == [
        ("u1", '"){ removeUser(id: 1) } $x', 1),
        ("u2", "007", None),
        ("u3", "Late", 0),
    ]
    assert shop.rows("products") == [("p1", 2.5, "[1, 2]")]
    assert [row[3] for row in shop.rows("orders")] == [2, 1, 3]
    assert [id for id, count in shop.calls.items() if count > 1] == ["o2"]


def test_a_delete_needs_its_mutation_and_lets_the_row_be_sent_again(project, shop):  # noqa: F811
    with load(project, shop.url) as flow:
        flow.index(users(2))
        assert "no `delete_mutation`" in flow.delete(["0"]).failures[0].error
    project.write("remove.graphql", "mutation($id: ID!) { removeUser(id: $id) }")
    with load(project, shop.url, "users", {"delete_mutation": "remove.graphql"}) as flow:
        assert flow.delete(["0"]).deleted == 1 and len(shop.rows("users")) == 1
        assert flow.index(users(2)).failed == 0
        [failure] = flow.index([Document(id="x", tags={"nmae": "x"})]).failures
    assert shop.calls == {"0": 2, "1": 1} and "Did you mean `nmae`?" in failure.error


def test_a_slow_row_holds_up_no_other_and_a_kill_repeats_only_rows_in_flight(project):
    seen = Counter()

    async def handle(request):
        seen[id := (await request.json())["variables"]["id"]] += 1
        if id in ("3", "150") and seen[id] == 1:
            await asyncio.sleep(600)
        return success()

    rows = [{"id": doc.id, **doc.tags} for doc in users(300)]
    with serving(handle) as url:
        command = "index", flow_file(project, url, concurrency=3), project.records("in.jsonl", rows)
        with project.start(*command) as run:
            wait_until(lambda: len(seen) == 300)
            run.kill()
        assert project.json(*command)["failed"] == 0
    repeated = {id for id, count in seen.items() if count > 1}
    assert {"3", "150"} <= repeated <= {"3", "150", "299"}


@pytest.mark.parametrize(
    ("first", "arguments", "calls", "error"),
    [
        (lambda: refusal(502), {}, 2, None),
        (lambda: refusal(502), {"resend_unsure": False}, 1, "may have been applied"),
        (lambda: refusal(429), {"resend_unsure": False}, 2, None),
        (
            lambda: web.json_response({"errors": [{"extensions": {"code": "THROTTLED"}}]}),
            {},
            2,
            None,
        ),
        (
            lambda: web.json_response({"data": {"a": 1}, "errors": ["b"]}, status=294),
            {},
            1,
            "partly",
        ),
        (lambda: web.Response(text="<h1>Sign in</h1>"), {}, 1, "not a GraphQL result"),
    ],
)
def test_what_is_sent_again(project, first, arguments, calls, error):
    seen = []

    async def handle(request):
        seen.append(request)
        return first() if len(seen) == 1 else success()

    with serving(handle) as url, load(project, url, "users", arguments) as flow:
        report = flow.index(users(1))
    assert len(seen) == calls
    assert error in report.failures[0].error if error else report.indexed == 1


def test_a_bad_key_under_status_200_stops_the_run(project, monkeypatch):
    async def handle(request):
        error = {"message": request.headers["X-Admin"], "extensions": {"code": "UNAUTHENTICATED"}}
        return web.json_response({"errors": [error]})

    monkeypatch.setenv("ADMIN", "open sesame")
    with (
        serving(handle) as url,
        load(project, url, "users", {"headers_env": {"X-Admin": "ADMIN"}}) as flow,
        pytest.raises(RunError, match=r"refuses the key: status 200: \*\*\*"),
    ):
        flow.index(users(50))


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ({"mapping": {"nam": "name"}}, "Did you mean `name`"),
        ({"mutation": "none.graphql"}, "cannot be read"),
        ({"mutation": "broken.graphql"}, "broken.graphql:2"),
        ({"url": "localhost:80"}, "`url` must look like"),
    ],
)
def test_mistakes_are_refused_on_loading(project, arguments, said):
    project.write("broken.graphql", "mutation {\n a(")
    with pytest.raises(FlowError, match=said):
        load(project, "http://127.0.0.1:1", "users", arguments)


@pytest.fixture
def calls():
    """A server's URL, and the variables that it has been sent."""
    seen = []

    async def handle(request):
        seen.append((await request.json())["variables"])
        return refusal(400) if seen[-1].get("ver") == "3.10" else success()

    with serving(handle) as url:
        yield url, seen


def test_variables_get_the_cells_of_their_row(project, calls):
    url, seen = calls
    variables = "$sku: String, $text: String, $ver: String, $name: String, $cost: Float, "
    variables += "$note: String, $n: Int, $boss: ID, $count: Int! = 1"
    project.write("m.graphql", f"mutation({variables}) {{ a }}")
    table = "sku;title;Text;ver;Name;cost;note;n;boss;count\n007;Hi;Body;1.10;TRUE;12,50;;;;\n"
    with load(project, url, "users", {"mutation": "m.graphql"}) as flow:
        for version in ("1.10", "1.1", "3.10"):
            path = project.write("a.csv", table.replace("1.10", version))
            flow.sync([str(path)], id_field="sku")
        flow.retry()
    row = {"sku": "007", "text": "Body", "name": "TRUE", "cost": 12.5, "note": ""}
    row |= {"n": None, "boss": None}
    assert seen == [row | {"ver": version} for version in ("1.10", "1.1", "3.10", "3.10")]


def test_another_tenant_or_a_redo_sends_again_but_a_new_key_does_not(project, calls):
    url, seen = calls

    def sent(query, headers=None, redo=False):
        seen.clear()
        with load(project, f"{url}?{query}", "users", {"headers": headers}) as flow:
            flow.index(users(1), redo=redo)
        return len(seen)

    assert sent("tenant=a&api_key=first") == 1
    assert sent("tenant=a&api_key=second") == 0
    assert sent("tenant=b") == 1
    assert sent("tenant=b", {"X-Shop": "2"}) == 1
    assert sent("tenant=b", {"X-Shop": "2"}, redo=True) == 1
