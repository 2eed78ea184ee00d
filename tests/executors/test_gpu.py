"""The GPU's code path, with PyTorch's CPU standing in for the card."""

import random

import numpy as np
import pytest
import tiny_models
from media import picture

from flowrt import Context, Document, FatalError
from flowrt_executors import devices
from flowrt_executors.image_encoder import ImageEncoder
from flowrt_executors.models import ModelFiles
from flowrt_executors.text_encoder import TextEncoder


@pytest.fixture
def card(monkeypatch):
    monkeypatch.setattr(devices, "local_cards", lambda: 1)
    monkeypatch.setattr(devices, "_card", lambda replica: "cpu")


@pytest.fixture
def bert(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    tiny_models.save(tmp_path / "bert", "BertModel", **tiny_models.TEXT)
    return tmp_path / "bert"


def opened(encoder, **context):
    encoder.open(Context(**context))
    return encoder


def encode(encoder, texts):
    return encoder.encode([Document(text=text) for text in texts], False)


def is_on_card(model):
    return hasattr(model, "card")


@pytest.mark.parametrize("pooling", ["mean", "cls", "last"])
def test_padded_batches_give_the_vectors_of_single_texts(card, bert, pooling):
    words = random.Random(1)
    texts = [" ".join(words.choices(tiny_models.WORDS[3:8], k=n % 40 + 1)) for n in range(99)]
    batched = opened(TextEncoder(bert, pooling, precision="fp32"))
    single = opened(TextEncoder(bert, pooling, precision="fp32", device="cpu"))
    assert is_on_card(batched.embed) and not is_on_card(single.embed)
    batched.embed.budget, sizes, run = 64, [], batched.embed.run
    batched.embed.run = lambda batch: sizes.append(len(batch) * len(batch[0])) or run(batch)
    np.testing.assert_allclose(encode(batched, texts), encode(single, texts), atol=1e-4)
    assert max(sizes) == 64


def test_the_default_model_in_half_precision_matches_the_cpu(card):
    texts = ["a dog barks", "income tax rates rose again in the third quarter"]
    half, rounded = opened(TextEncoder()), opened(TextEncoder(), read_only=True)
    assert str(half.embed.dtype) == "torch.float16" and not is_on_card(rounded.embed)
    assert (encode(half, texts) * encode(rounded, texts)).sum(1).min() > 0.98


def test_a_full_card_halves_the_batches(card, bert):
    import torch

    encoder = opened(TextEncoder(bert))
    texts, run, room = ["oil prices rose"] * 50, encoder.embed.run, 8

    def cramped(batch):
        if len(batch) > room:
            raise torch.OutOfMemoryError
        return run(batch)

    encoder.embed.run = cramped
    assert encode(encoder, texts).shape == (50, 32)
    room = 0
    with pytest.raises(torch.OutOfMemoryError):
        encode(encoder, texts)


def test_a_cuda_fault_ends_the_worker_and_at_the_start_means_the_cpu(card, bert, monkeypatch):
    import torch

    from flowrt_executors.gpu import GpuTextModel

    def fault(self, batch):
        raise torch.AcceleratorError("device-side assert triggered")

    encoder = opened(TextEncoder(bert))
    monkeypatch.setattr(GpuTextModel, "run", fault)
    with pytest.raises(SystemExit, match="device-side assert"):
        encode(encoder, ["cat"])
    assert not is_on_card(opened(TextEncoder(bert)).embed)


def test_a_model_that_overflows_in_half_precision_runs_in_full(card, tmp_path):
    model, _ = tiny_models.save(tmp_path, "BertModel", **tiny_models.TEXT)
    model.embeddings.word_embeddings.weight *= 1e8
    model.save_pretrained(tmp_path)
    encoder = opened(TextEncoder(tmp_path))
    assert np.isfinite(encode(encoder, ["cat sleeps"])).all()
    assert str(encoder.embed.dtype) == "torch.float32"


def test_frames_get_the_same_vectors_on_both_devices(card, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    tiny_models.save(tmp_path, "ViTModel", **tiny_models.LAYERS, image_size=32, patch_size=8)
    frames = [Document(blob=np.asarray(picture(n))) for n in range(5)]
    batched = opened(ImageEncoder(tmp_path, 32))
    single = opened(ImageEncoder(tmp_path, 32, "fp32", "cpu"))
    assert is_on_card(batched.images)
    batched.images.budget = 2 * 3 * 32 * 32
    np.testing.assert_allclose(
        batched.encode(frames, False), single.encode(frames, False), atol=5e-3
    )


@pytest.mark.parametrize("fault", ["has no model.safetensors", "disagree"])
def test_a_model_that_is_unfit_for_the_gpu_is_named(card, bert, capsys, fault):
    (bert / "model.onnx").symlink_to(ModelFiles(bert).onnx())
    (bert / "model.safetensors").unlink()
    if fault == "disagree":
        tiny_models.save(
            bert,
            "BertModel",
            **tiny_models.TEXT | {"intermediate_size": 48, "initializer_range": 1.0},
        )
    with pytest.raises(FatalError, match=fault):
        opened(TextEncoder(bert, device="cuda"))
    assert not is_on_card(opened(TextEncoder(bert)).embed)
    assert fault in capsys.readouterr().err


def test_asking_for_an_absent_gpu_stops_the_run(tmp_path, monkeypatch):
    from flowrt import Flow, RunError

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    path = tmp_path / "flow.yml"
    path.write_text("!Flow\npods:\n  - {name: encode, uses: TextEncoder, with: {device: cuda}}\n")
    with pytest.raises(RunError, match=r"`cuda`, but .*CUDA"), Flow.load(path) as flow:
        list(flow.map([Document(text="oak")]))


def test_a_gpu_gets_few_workers_and_large_batches(card):
    assert TextEncoder.sizing({}, 16, read_only=False) == (4, 512)
    assert TextEncoder.sizing({}, 96, read_only=False, cards=8) == (32, 512)
    assert TextEncoder.sizing({}, 16, read_only=False, cards=0) == (16, 32)
    assert TextEncoder.sizing({}, 2, read_only=False) == (1, 512)
    assert TextEncoder.sizing({}, 16, read_only=True) == (16, 32)
    assert TextEncoder.sizing({"device": "cpu"}, 16, read_only=False) == (16, 32)
