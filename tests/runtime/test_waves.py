"""Named inputs in waves, mostly into a real GraphQL server with foreign keys."""

import json
import random
import re

import pytest
from shop import MAPPINGS, MUTATIONS, shop  # noqa: F401

from flowrt import Flow, FlowError
from flowrt.spec.loader import load_spec
from flowrt.spec.waves import pace_of
from support import ROOT

# It logs each row's start and end. A row waits until `meet` rows of its group have started.
WATCH = """
import asyncio
from collections import Counter
from pathlib import Path
from flowrt import Executor

class Watch(Executor):
    heavy = False

    def __init__(self):
        self.started = Counter()

    async def process(self, doc):
        self.log("+", doc)
        self.started[doc.tags.get("group")] += 1
        while self.started[doc.tags.get("group")] < doc.tags.get("meet", 0):
            await asyncio.sleep(0.005)
        await asyncio.sleep(doc.tags.get("sleep", 0))
        self.log("-", doc)
        if doc.tags.get("bad") and not Path(__file__).with_name("mended").exists():
            doc.fail("bad row")

    def log(self, sign, doc):
        with Path(__file__).with_name("log").open("a") as file:
            print(sign, doc.collection, doc.id, file=file)
"""


def watched(project, rows, inputs, **options):
    project.write("watch.py", WATCH)
    for name, each in rows.items():
        project.records(f"{name}.jsonl", [{"id": n} | row for n, row in enumerate(each)])
    declared = {n: {"source": f"{n}.jsonl", "collection": n} | inputs.get(n, {}) for n in rows}
    flow = {"with": options, "inputs": declared, "pods": [{"uses": "watch.py:Watch"}]}
    return project.write("flow.yml", json.dumps(flow))


def events(project):
    log = project.folder / "log"
    found = [line.split() for line in log.read_text().splitlines()]
    log.unlink()
    return found


def in_flight(log):
    """The collection of each row under way, after each event."""
    rows = []
    for sign, name, _ in log:
        rows.append(name) if sign == "+" else rows.remove(name)
        yield list(rows)


def shop_flow(project, url, extra=""):
    project.write("remove.graphql", "mutation($id: ID!) { removeUser(id: $id) }")
    project.write("cancel.graphql", "mutation($id: ID!) { removeOrder(id: $id) }")
    deletes, pods = {"users": "remove.graphql", "orders": "cancel.graphql"}, []
    for name, mutation in MUTATIONS.items():
        project.write(f"{name}.graphql", mutation)
        arguments = {"url": url, "mutation": f"{name}.graphql", "mapping": MAPPINGS.get(name)}
        arguments["delete_mutation"] = deletes.get(name)
        pods.append({"name": f"add_{name}", "uses": "GraphQLSink", "with": arguments})
    inputs = {n: {"source": f"{n}.csv", "pods": f"add_{n}"} for n in reversed(MUTATIONS)}
    blocks = f"pods: {json.dumps(pods)}\ninputs: {json.dumps(inputs)}\n{extra}"
    return project.write("shop.yml", blocks + "entityDependencies: {orders: [users, products]}")


def shop_rows(project, count):
    numbers = range(count)
    project.write("users.csv", "id,name\n" + "".join(f"{n},user {n}\n" for n in numbers))
    project.write("products.csv", "id,cost\n" + "".join(f"{n},2.5\n" for n in numbers))
    orders = "".join(f"{n},{count - 1 - n},{count - 1 - n}\n" for n in numbers)
    project.write("orders.csv", "id,buyer,product\n" + orders)


def test_three_entities_load_in_one_run_and_leave_in_reverse(project, shop):  # noqa: F811
    parallel = "parallelProcessing: {concurrency: 5, entityConcurrency: 2, preserveRowOrder: false}"
    flow = shop_flow(project, shop.url, parallel + "\n")
    shop_rows(project, 20)
    summary = project.json("index", flow)
    assert list(summary["inputs"])[-1] == "orders"
    for name, counts in summary["inputs"].items():
        assert (counts["processed"], counts["succeeded"], counts["failed"]) == (20, 20, 0)
        assert counts["rate"] > 0 and counts["seconds"] > 0 and len(shop.rows(name)) == 20
    assert set(shop.calls.values()) == {3}
    assert re.search(r"orders +20 +20 +0 ", project.run("index", flow).stdout)
    project.write("users.csv", "id,name\n" + "".join(f"{n},user {n}\n" for n in range(19)))
    text = (project.folder / "orders.csv").read_text()
    project.write("orders.csv", text.replace("\n0,19,19\n", "\n"))
    assert project.json("index", flow, "--prune")["deleted"] == 2
    assert [len(shop.rows(name)) for name in MUTATIONS] == [19, 20, 19]
    assert set(shop.calls.values()) == {3}


def test_retry_keeps_the_waves_and_each_inputs_pods(project, shop):  # noqa: F811
    flow = shop_flow(project, shop.url)
    shop_rows(project, 6)
    shop.closed |= {("users", "1"), ("products", "4")}
    inputs = project.json("index", flow, status=3)["inputs"]
    assert [inputs[name]["failed"] for name in MUTATIONS] == [1, 1, 2]
    shop.closed.clear()
    assert project.json("retry")["indexed"] == 4
    assert [len(shop.rows(name)) for name in MUTATIONS] == [6, 6, 6]


def test_a_mapping_gets_each_column_as_it_is_written(project, shop):  # noqa: F811
    project.write("users.graphql", MUTATIONS["users"])
    project.write("users.csv", 'sku,title,text\n007,Dr,"Who "\n8,,Plain\n9,Ms,\n')
    mapping = {"id": "sku", "name": "text"}
    arguments = {"url": shop.url, "mutation": "users.graphql", "mapping": mapping}
    flow = {"pods": [{"uses": "GraphQLSink", "with": arguments}]}
    shop.closed.add(("users", "007"))
    path = project.write("flow.yml", json.dumps(flow))
    project.run("index", path, "users.csv", "--id-field", "sku", status=3)
    shop.closed.clear()
    project.run("retry")
    assert shop.rows("users") == [("007", "Who ", None), ("8", "Plain", None), ("9", "", None)]


def test_a_write_goes_to_the_pods_of_its_collection(project, shop):  # noqa: F811
    shop_rows(project, 1)
    with Flow.load(shop_flow(project, shop.url), project.workspace, lazy=True) as flow:
        assert flow.sync(["users"]).indexed == 1
        assert flow.delete(["0"], "users").deleted == 1 and not shop.rows("users")
        [failure] = flow.sync([str(project.folder / "products.csv")]).failures
        assert "no pod takes the collection `default`" in failure.error


@pytest.mark.parametrize("seed", range(3))
def test_random_graphs_keep_their_waves_limits_and_order(project, seed):
    rng, inputs, depth = random.Random(seed), {}, {}
    for name in "abcdef":
        needs = rng.sample(sorted(inputs), min(len(inputs), rng.randrange(3)))
        depth[name] = max((depth[each] + 1 for each in needs), default=0)
        pace = rng.choice([{"preserve_order": True}, {"concurrency": 2}, {}])
        inputs[name] = {"needs": needs} | pace
    row = lambda: {"sleep": rng.random() / 100, "bad": rng.random() < 0.4}  # noqa: E731
    rows = {name: [row() for _ in range(12)] for name in rng.sample("abcdef", 6)}
    path = watched(project, rows, inputs, inputs_at_once=2, input_concurrency=4)
    bad = sum(each["bad"] for group in rows.values() for each in group)

    def check(log):
        waves = [depth[name] for _, name, _ in log]
        assert waves == sorted(waves)
        for names in in_flight(log):
            assert len(set(names)) <= 2
            assert all(names.count(n) <= inputs[n].get("concurrency", 4) for n in names)
        for name in [each for each in inputs if "preserve_order" in inputs[each]]:
            ids = [int(id) for _, each, id in log if each == name]
            assert ids == sorted(ids)

    with Flow.load(path, project.workspace, lazy=True) as flow:
        report = flow.sync()
        assert (report.indexed, report.failed) == (72 - bad, bad)
        check(events(project))
        project.write("mended", "")
        assert flow.retry().indexed == bad
        check(events(project))


def test_inputs_and_rows_really_run_at_once(project):
    rows = dict.fromkeys("ab", [{"group": 1, "meet": 40}] * 20)
    path = watched(project, rows, {}, inputs_at_once=2, input_concurrency=20, timeout=30)
    assert project.json("index", path)["indexed"] == 40


def test_long_files_that_are_read_in_turns_arrive_whole(project):
    for name in "ab":
        project.records(f"{name}.jsonl", [{"id": f"{name}{n}"} for n in range(6000)])
    flow = "with: {inputs_at_once: 2}\ninputs: {a: a.jsonl, b: b.jsonl}\npods: [{}]"
    assert project.json("index", project.write("flow.yml", flow))["indexed"] == 12_000


def test_dependants_of_a_failed_input_are_skipped_only_on_request(project):
    rows = {"a": [{"bad": True}, {}], "tries": [{}], "skips": [{}], "far": [{}], "free": [{}]}
    inputs = {"tries": {"needs": "a", "after_failure": "try"}, "skips": {"needs": "a"}}
    path = watched(project, rows, inputs | {"far": {"needs": "tries"}}, after_failure="skip")
    assert "skips was skipped, because a has failed" in project.run("index", path, status=3).stdout
    assert {name for _, name, _ in events(project)} == {"a", "tries", "free"}
    project.write("mended", "")
    assert project.json("index", path)["indexed"] == 3


def test_an_input_that_breaks_down_stops_no_other(project):
    rows = {"a": [{"bad": True}] * 300, "unfit": [{}], "b": [{}]}
    inputs = {"a": {"concurrency": 20}, "unfit": {"id_field": "sku"}, "b": {"needs": "a"}}
    done = project.run("index", watched(project, rows, inputs), "--json", status=1)
    assert "a: stopped, because" in done.stderr and "no `sku`" in done.stderr
    assert json.loads(done.stdout)["inputs"]["b"]["indexed"] == 1


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("inputs: {a: {source: x, needs: b}, b: {source: y, needs: a}}", ":2: inputs need each"),
        ("inputs: {a: {source: x, needs: a}}", "a -> a"),
        ("inputs: {a: {source: x, needs: usrs}, users: y}", "`usrs`, which is no input.*users"),
        ("inputs: {a: {source: x, pods: on}}", "`on`, which is no pod"),
        ("inputs: {a: {source: x, pods: onee}}", "`onee`, which is no pod"),
        ("inputs: {a: {source: x, pods: kept}}", "is an indexer"),
        ("inputs: {a: {source: x, pods: one, collection: default}, b: y}", "different pods"),
        ("inputs: {a: x}\nentityDependencies:\n  a: [b]", ":4: `a` needs `b`"),
        ("inputs: {a: x}\nentityDependencies: {b: [a]}", ":3: `b` is no input"),
        ("inputs: {a: x}\nentityConfig: {a: {concurency: 2}}", ":3: unknown key `concurency`"),
        ("parallelProcessing: {concurrency: 0}", ":2: `concurrency` is 0"),
    ],
)
def test_mistakes_are_refused_with_their_line(project, text, message):
    pods = "pods: [{name: one}, {name: kept, uses: DocumentIndexer}]\n"
    with pytest.raises(FlowError, match=message):
        load_spec(project.write("flow.yml", pods + text))


def test_the_page_loads_and_gql_ingests_blocks_keep_their_meaning(project, caplog):
    flow, blocks = re.findall(r"```yaml\n(.*?)```", (ROOT / "docs/waves.md").read_text(), re.DOTALL)
    for name, mutation in MUTATIONS.items():
        project.write(f"{name}.graphql", mutation)

    def paces(text):
        spec = load_spec(project.write("flow.yml", text))
        return spec, [pace_of(each, spec.options).rows for each in spec.inputs.values()]

    assert paces(flow)[1] == [1, 10, 50]
    bare = re.sub(
        r"(?m)^with:.*\n|, (needs: \[.*?\]|concurrency: \d+|preserve_order: true)", "", flow
    )
    spec, rows = paces(bare + blocks)
    assert (rows, spec.options.inputs_at_once) == ([1, 10, 50], 2)
    assert spec.inputs["orders"].needs == ["users", "products"]
    assert [pod.options.retries for pod in spec.pods] == [3, 3, 4]
    assert spec.pods[2].options.concurrency == 50
    assert paces(bare + "parallelProcessing: {concurrency: 9}")[1] == [1, 1, 1]
    assert "preserveRowOrder: false" in caplog.text
