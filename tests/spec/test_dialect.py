import pytest

from flowrt import FlowError
from flowrt.spec.loader import load_spec


def shape(spec):
    return [
        (pod.name, pod.needs, pod.executor and pod.executor.identity, pod.options.shards)
        for pod in spec.pods
    ]


OURS = """
    with: {port_expose: 8080}
    pods:
      - {name: cut, uses: TextSegmenter, with: {max_tokens: 64}, shards: 2}
      - {name: store, uses: ChunkIndexer, shards: 3, uses_after: Ranker}
      - {name: keep, uses: DocumentIndexer, needs: gateway}
      - {name: done, needs: [store, keep]}
"""
JINA_0 = """
    !Flow
    with: {port_grpc: 8080, logserver: true, compress_hwm: 1024}
    pods:
      gateway: {}
      cut: {yaml_path: cut.yml, parallel: 2, show_exc_info: true}
      store: {uses: ChunkIndexer, shards: 3, separated_workspace: true, uses_reducing: Ranker}
      keep: {uses: DocumentIndexer, needs: gateway, uses_reducing: _merge_topk_chunks}
      done: {yaml_path: _merge_all, needs: [store, keep], method: needs}
"""
JINA_3 = """
    jtype: Flow
    gateway: {port: 8080, protocol: http, cors: true}
    executors:
      - {name: cut, uses: TextSegmenter, uses_with: {max_tokens: 64}, shards: "${{ ENV.COUNT }}"}
      - name: store
        uses: {jtype: ChunkIndexer}
        shards: 3
        polling: {/search: ALL, '*': ANY}
        uses_after: Ranker
      - {name: keep, uses: DocumentIndexer, needs: gateway}
      - {name: done, needs: [store, keep]}
"""


@pytest.mark.parametrize("text", [JINA_0, JINA_3], ids=["0.x", "3"])
def test_jinas_spellings_give_the_same_flow_with_one_note(project, caplog, text):
    project.write("cut.yml", "!TextSegmenter\nwith: {max_tokens: 64}\nmetas: {name: cutter}\n")
    theirs = load_spec(project.write("jina.yml", text), {"COUNT": 2})
    assert shape(theirs) == shape(load_spec(project.write("ours.yml", OURS)))
    assert theirs.options.port_expose == 8080
    assert len(caplog.messages) == 1
    assert "no effect" in caplog.messages[0]


@pytest.mark.parametrize(
    ("pod", "advice"),
    [
        ("uses: docker://jinahub/pod.encoder:0.1", "uses: file.py:Class"),
        ("uses: jinahub+docker://Sentencizer", "uses: file.py:Class"),
        ("uses: jinaai/hub.examples.encoder", "uses: file.py:Class"),
        ("uses: !NumpyIndexer {}", "use `ChunkIndexer`"),
        ("uses: !Ranker {requests: {on: {[IndexRequest, SearchRequest]: []}}}", "no drivers"),
        ("{parallel: 2, shards: 3}", "mean the same"),
        ("parallel: none", "`shards` is 'none'"),
    ],
)
def test_what_cannot_work_says_what_to_write(project, pod, advice):
    with pytest.raises(FlowError) as raised:
        load_spec(project.write("flow.yml", f"executors:\n  - name: a\n  - {pod}\n"))
    (problem,) = raised.value.problems
    assert problem.line == 3
    assert advice in problem.message
