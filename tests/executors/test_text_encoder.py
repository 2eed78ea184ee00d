import json
import subprocess
import sys

import numpy as np
import pytest
from searching import QUERY_FLOW, writing

from flowrt import Context, Document, FatalError, Flow
from flowrt_executors.models import DEFAULT_TEXT_MODEL, ModelFiles
from flowrt_executors.text_encoder import TextEncoder


def opened(**arguments):
    encoder = TextEncoder(**arguments)
    encoder.open(Context())
    return encoder


def vectors(encoder, *texts, queries=False):
    return np.array(encoder.encode([Document(text=text) for text in texts], queries))


@pytest.fixture(scope="module")
def encoder():
    return opened()


def test_meaning_decides_nearness_and_int8_agrees_with_full_precision(encoder):
    texts = ("a dog barks", "the puppy is yapping", "income tax rates")
    dog, puppy, tax = full = vectors(opened(precision="fp32"), *texts)
    assert dog @ puppy > 0.4 > 0.2 > dog @ tax
    rounded = vectors(encoder, *texts)
    assert rounded.shape == (3, 384)
    assert np.linalg.norm(rounded, axis=1) == pytest.approx(1)
    assert (rounded * full).sum(1).min() > 0.98


def test_a_vector_does_not_depend_on_its_batch_mates(encoder):
    assert (vectors(encoder, "oak")[0] == vectors(encoder, "elm " * 99, "oak")[1]).all()


def test_text_beyond_the_window_still_counts():
    encoder = opened(max_tokens=16)
    plain, longer, word = vectors(encoder, "moss " * 14, "moss " * 14 + "lighthouse", "lighthouse")
    assert longer @ word > plain @ word + 0.05


def test_a_folder_brings_its_own_pooling_window_and_prefixes(encoder, tmp_path):
    hub = ModelFiles(DEFAULT_TEXT_MODEL)
    (tmp_path / "tokenizer.json").symlink_to(hub.require("tokenizer.json"))
    (tmp_path / "model.onnx").symlink_to(hub.require("onnx/model_quantized.onnx"))
    (tmp_path / "1_Pooling").mkdir()
    for name, config in {
        "1_Pooling/config.json": {"pooling_mode_cls_token": True},
        "sentence_bert_config.json": {"max_seq_length": 40},
        "config_sentence_transformers.json": {"prompts": {"query": "find: "}},
    }.items():
        (tmp_path / name).write_text(json.dumps(config))
    local = opened(model=tmp_path)
    assert local.tokenizer.truncation["max_length"] == 40
    assert (
        vectors(local, "oak", queries=True) == vectors(opened(pooling="cls"), "find: oak")
    ).all()
    assert not np.allclose(vectors(local, "oak"), vectors(encoder, "oak"), atol=1e-3)


@pytest.mark.parametrize(
    ("config", "way"),
    [
        ({"pooling_mode": "cls"}, "cls"),
        ({"pooling_mode": ["lasttoken"]}, "last"),
        ({"pooling_mode_mean_tokens": True, "pooling_mode_cls_token": False}, "mean"),
        ({"pooling_mode_max_tokens": True}, None),
        ({"pooling_mode": ["cls", "mean"]}, None),
    ],
)
def test_pooling_is_read_in_either_spelling_or_refused(tmp_path, config, way):
    hub = ModelFiles(DEFAULT_TEXT_MODEL)
    (tmp_path / "tokenizer.json").symlink_to(hub.require("tokenizer.json"))
    (tmp_path / "model.onnx").symlink_to(hub.require("onnx/model_quantized.onnx"))
    (tmp_path / "1_Pooling").mkdir()
    (tmp_path / "1_Pooling/config.json").write_text(json.dumps(config))
    if way:
        assert opened(model=tmp_path).embed.pooling == way
        (tmp_path / "modules.json").write_text('[{"type": "sentence_transformers.models.Dense"}]')
    with pytest.raises(FatalError, match="Dense layer" if way else "pools by"):
        opened(model=tmp_path)


def test_every_window_of_a_long_text_counts():
    encoder = opened(max_tokens=16)
    parts = []
    encoder.embed = lambda ids: parts.extend(ids) or np.ones((len(ids), 2), np.float32)
    vectors(encoder, "moss " * 140)
    assert list(map(len, parts)) == [16] * 10


def test_onnx_runtime_keeps_no_telemetry(tmp_path):
    weights = ModelFiles(DEFAULT_TEXT_MODEL).onnx()
    program = f"from flowrt_executors.models import open_session; open_session({str(weights)!r}, 1)"
    subprocess.run([sys.executable, "-c", program], env={"HOME": str(tmp_path)}, check=True)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("has_own_pod", [False, True])
def test_a_keyword_query_is_encoded_only_for_a_users_own_pod(project, encoder, has_own_pod):
    texts = ["a dog barks", "income tax rates"]
    with writing(project) as flow:
        flow.index(Document(id=t, text=t, embedding=vectors(encoder, t)[0]) for t in texts)
    own = project.write("own.py", "import flowrt\nclass Own(flowrt.Executor):\n  process = print")
    lines = [line for line in QUERY_FLOW.splitlines() if has_own_pod or "BETWEEN" not in line]
    text = "\n".join(lines).replace("USES", f"{own}:Own").replace("SETTINGS", "{}")
    text = text.replace("pods:", "pods:\n  - {name: encode, uses: TextEncoder}")
    with Flow.load(project.write("encoding.yml", text), project.workspace) as flow:
        [by_words] = flow.search("tax", retrieval="keyword")
        assert [match.id for match in by_words.matches] == texts[1:]
        assert (by_words.embedding is not None) == has_own_pod
        assert [match.id for match in flow.search("puppy")[0].matches] == texts


def test_precision_is_no_part_of_the_identity():
    identity = TextEncoder.identity({"model": "a/b", "precision": "fp32", "pooling": None})
    assert identity == {"model": "a/b"}
