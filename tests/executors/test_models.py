import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tiny_models

from flowrt import FatalError
from flowrt_executors.models import ModelFiles, open_session


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


def test_replicas_share_one_export_that_agrees_with_pytorch(tmp_path, capfd):
    import torch

    model, _ = tiny_models.save(tmp_path / "bert", "BertModel", **tiny_models.TEXT)
    with ThreadPoolExecutor(3) as pool:
        [weights] = set(pool.map(lambda _: ModelFiles(tmp_path / "bert").onnx("fp32"), range(3)))
    assert capfd.readouterr().err.count("converting bert") == 1
    ids = np.array([[2, 3, 4, 5, 6, 7, 3, 4, 8], [2, 6, 8, 0, 0, 0, 0, 0, 0], [2] * 9])
    feed = {"input_ids": ids, "attention_mask": np.sign(ids), "token_type_ids": ids % 2}
    expected = model(**{name: torch.tensor(each) for name, each in feed.items()})[0]
    np.testing.assert_allclose(open_session(weights, 1).run(None, feed)[0], expected, atol=1e-4)


def test_a_models_own_onnx_files_come_first_and_need_no_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    (tmp_path / "onnx").mkdir()
    for name in ("model", "vision_model", "vision_model_quantized", "text_model"):
        (tmp_path / f"onnx/{name}.onnx").touch()
    files = ModelFiles(tmp_path)
    assert files.onnx("int8", "image").name == "model.onnx"
    (tmp_path / "config.json").write_text('{"text_config": {}, "vision_config": {}}')
    assert files.onnx("int8", "image").name == "vision_model_quantized.onnx"
    assert files.onnx("fp32", "image").name == "vision_model.onnx"
    assert files.onnx("int8", "text_tower").name == "text_model.onnx"


def test_a_missing_extra_is_one_line_with_the_command(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    (tmp_path / "config.json").write_text("{}")
    with pytest.raises(FatalError, match=r"\A.*`vision` extra.* install .*torch.*\Z"):
        ModelFiles(tmp_path).onnx()


def test_a_failed_export_names_its_cause_and_leaves_nothing_to_be_reused(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "no-such-kind"}')
    (tmp_path / "model.safetensors").touch()
    with pytest.raises(FatalError, match=r"cannot convert .*no-such-kind"):
        ModelFiles(tmp_path).onnx()
    assert [path.suffix for path in (tmp_path / "cache/flowrt/onnx").iterdir()] == [".lock"]
