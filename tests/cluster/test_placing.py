"""What a flow says about the cluster. No Ray is needed to check it."""

import json

import pytest

from flowrt import Document, Flow, FlowError, WorkspaceError, codec
from flowrt.cluster.placing import leaves_the_gateway
from flowrt.spec.loader import load_spec
from flowrt.store.elsewhere import answerer
from flowrt.store.manifest import Manifest
from support import INDEX_FLOW, PODS, ROOT

SENTENCES = f"uses: '{PODS}:Sentences'"


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        (f"{SENTENCES}, resources: {{gpus: 1.5}}", "whole number"),
        (f"{SENTENCES}, resources: {{gpu: 1}}", "`gpu`.*`gpus`"),
        (f"{SENTENCES}, placement: {{label: {{a: b}}}}", "`label`.*`labels`"),
        (f"{SENTENCES}, placement: home", "gateway"),
        (f"{SENTENCES}, placement: {{labels: {{a: b}}, folder: /data}}", "only an indexer"),
        (f"{SENTENCES}, placement: gateway, resources: {{cpus: 1}}", "remove `resources`"),
        ("uses: ChunkIndexer, placement: {labels: {a: b}}", "name the `folder`"),
        ("uses: ChunkIndexer, placement: {labels: {a: b}, folder: data}", "absolute path"),
    ],
)
def test_a_wrong_placement_is_refused_with_its_line(project, keys, said):
    with pytest.raises(FlowError, match=f"flow.yml:2: .*{said}"):
        load_spec(project.write("flow.yml", f"pods:\n  - {{{keys}}}\n"))


@pytest.mark.parametrize("flow", ["index.yml", "query.yml", "gif/index.yml", "gif/query.yml"])
def test_only_the_pods_that_need_no_local_file_leave_the_gateway(flow):
    pods = [pod for pod in load_spec(ROOT / "flows" / flow).pods if pod.executor]
    away = {pod.executor.cls.__name__ for pod in pods if leaves_the_gateway(pod)}
    assert away - {"TextSegmenter"} in ({"TextEncoder"}, {"ImageEncoder"})


def test_without_ray_a_pinned_flow_makes_a_plain_workspace(project):
    keys = "placement: {labels: {disk: a}, folder: /data}, resources: {cpus: 64},"
    path = project.write(
        "index.yml", INDEX_FLOW.replace("needs: gateway", f"{keys} needs: gateway")
    )
    with Flow.load(path, project.workspace) as flow:
        assert flow.index([Document(id="a", text="Ash.")]).indexed == 1
    manifest = project.workspace / "manifest.json"
    fields = json.loads(manifest.read_text())
    assert fields["format"] == 1 and "pins" not in fields
    manifest.write_text(json.dumps(fields | {"format": 2}))
    with pytest.raises(WorkspaceError, match="damaged: 'pins'"):
        Flow.load(path, project.workspace)


def test_a_manifest_of_format_2_keeps_opening(tmp_path):
    (tmp_path / "manifest.json").write_text(
        """{"format": 2, "flow": "index.yml", "variables": {}, "encoders": [], "writers": {},
        "stores": {"idx": {"shards": 1, "holds": "chunks", "identity": {"class": "ChunkIndexer"}}},
        "pins": {"ray": "10.0.0.1:6379", "home": "/srv/index", "name": "00ff",
                 "shards": {"idx-0": {"labels": {"disk": "a"}, "folder": "/mnt/nvme"}}}}"""
    )
    for _ in range(2):
        manifest = Manifest.read(tmp_path)
        pins, pin = manifest.pins, manifest.pins.shards["idx-0"]
        assert (manifest.format, pins.ray, pin.labels) == (2, "10.0.0.1:6379", {"disk": "a"})
        assert pins.folder_of(pin) == "/mnt/nvme/00ff"
        manifest.write(tmp_path)


@pytest.mark.parametrize(
    ("function", "entry", "arguments"),
    [
        ("flowrt.store.manifest:_content", "../index.yml", []),
        ("flowrt.store.elsewhere:_rows", "idx-0", ["../../other.db", "SELECT 1", []]),
        ("os:remove", "ledger.db", []),
    ],
)
def test_another_host_reaches_nothing_outside_the_workspace(project, function, entry, arguments):
    project.workspace.mkdir()
    answer = answerer(project.workspace)(codec.dumps([function, entry, arguments, {}]))
    failure, said = codec.loads(answer)
    assert failure and ("not in the workspace" in said or "no function of flowrt's" in said)
