import numpy as np
import pytest
import tiny_models
from media import picture, write_block_model
from PIL import Image, ImageDraw

from flowrt import Context, Document
from flowrt_executors.image_encoder import ImageEncoder


def opened(*arguments, **options):
    encoder = ImageEncoder(*arguments, **options)
    encoder.open(Context())
    return encoder


def frame(image):
    return Document(blob=np.asarray(image))


def test_both_towers_of_clip_agree_with_pytorch(tmp_path, monkeypatch):
    import torch

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    model, tokenizer = tiny_models.save(
        tmp_path,
        "CLIPModel",
        text_config=tiny_models.TEXT | {"bos_token_id": 2, "eos_token_id": 8, "pad_token_id": 0},
        vision_config=tiny_models.LAYERS | {"image_size": 32, "patch_size": 8},
        projection_dim=24,
    )
    (tmp_path / "preprocessor_config.json").write_text(
        '{"crop_size": {"height": 32, "width": 32}, "image_mean": [0.4, 0.5, 0.6],'
        ' "image_std": [0.2, 0.3, 0.4]}'
    )
    image, texts = picture(1, (32, 32)), ["cat sleeps", "oil prices rose " * 20]
    docs = [Document(text=texts[0]), frame(image), Document(text=texts[1])]
    opened(tmp_path, precision="fp32").search(docs)

    pixels = (np.asarray(image) / 255 - [0.4, 0.5, 0.6]) / [0.2, 0.3, 0.4]
    pixels = torch.tensor(pixels, dtype=torch.float32).permute(2, 0, 1)[None]
    tokenizer.enable_truncation(16)
    for doc in (docs[0], docs[2]):
        expected = model(torch.tensor([tokenizer.encode(doc.text).ids]), pixels)
        np.testing.assert_allclose(doc.embedding, expected.text_embeds[0], atol=1e-4)
    np.testing.assert_allclose(docs[1].embedding, expected.image_embeds[0], atol=1e-4)


def test_dinov2_agrees_with_pytorch_though_its_last_layer_does_less(tmp_path, monkeypatch):
    import torch

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    shape = tiny_models.LAYERS | {"num_hidden_layers": 3, "image_size": 32, "patch_size": 8}
    model, _ = tiny_models.save(tmp_path, "Dinov2Model", initializer_range=0.3, **shape)
    doc = frame(image := picture(1, (32, 32)))
    opened(tmp_path, size=32, precision="fp32").search([doc])

    pixels = torch.tensor(np.asarray(image) / 127.5 - 1, dtype=torch.float32).permute(2, 0, 1)
    [expected] = model(pixels[None]).pooler_output
    np.testing.assert_allclose(doc.embedding, expected / expected.norm(), atol=1e-4)


def test_the_default_model_knows_a_cropped_copy_whatever_shares_its_batch():
    encoder = opened()
    fractal = Image.effect_mandelbrot((256, 256), (-2, -1.5, 1, 1.5), 50)
    lettering = Image.new("RGB", (256, 256), "yellow")
    ImageDraw.Draw(lettering).text((40, 90), "SALE", "red", font_size=72)
    scenes = [fractal, lettering, Image.radial_gradient("L"), picture(0, (256, 256))]
    originals = [scene.convert("RGB") for scene in scenes]
    docs = [frame(image) for image in originals]
    copies = [frame(image.crop((10, 20, 228, 238)).reduce(2)) for image in originals]
    alone = frame(originals[2])
    encoder.process_batch(docs)
    encoder.search(copies)
    encoder.search([alone])
    vectors = np.array([doc.embedding for doc in docs])
    assert [int((vectors @ copy.embedding).argmax()) for copy in copies] == [0, 1, 2, 3]
    assert np.array_equal(alone.embedding, docs[2].embedding)


@pytest.fixture
def encoder(tmp_path):
    return opened(write_block_model(tmp_path / "blocks"))


def test_pixels_go_no_further_even_when_their_vector_was_known(encoder):
    docs = [frame(picture(1)), Document(blob=np.asarray(picture(2)), embedding=[1, 0])]
    encoder.process_batch(docs)
    assert [(doc.blob, len(doc.embedding)) for doc in docs] == [(None, 48), (None, 2)]


def test_what_the_model_cannot_read_fails_alone(encoder):
    keyword = Document(text="cat", parameters={"retrieval": "keyword"})
    docs = [Document(text="cat"), Document(blob=b"GIF89a"), keyword, frame(picture(1))]
    encoder.search(docs)
    assert [doc.outcome and doc.outcome.kind for doc in docs] == ["permanent"] * 2 + [None] * 2
    assert "reads only images" in docs[0].outcome.reason
    assert "FrameSegmenter" in docs[1].outcome.reason
    assert docs[3].embedding is not None


def test_the_input_size_counts_in_the_fingerprint_and_the_precision_does_not():
    def identity(**changes):
        defaults = {"model": "facebook/dinov2-small", "size": None, "precision": "int8"}
        return ImageEncoder.identity(defaults | changes)

    assert identity() == identity(precision="fp32") == identity(size=identity()["size"])
    assert identity() != identity(size=224)
