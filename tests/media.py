"""Made-up pictures and clips, and an image model that needs no download."""

import io
import json

import av
import numpy as np
from PIL import Image


def picture(seed, size=(64, 48)):
    """Blocks of colour. Two seeds give unlike pictures."""
    blocks = np.random.default_rng(seed).integers(0, 256, (4, 4, 3), np.uint8)
    return Image.fromarray(blocks).resize(size, Image.Resampling.NEAREST)


def encoded(images, format="GIF", **options):
    first, *rest = images
    file = io.BytesIO()
    if rest:
        options = {"save_all": True, "append_images": rest, "duration": 250} | options
    first.save(file, format, **options)
    return file.getvalue()


def write_video(path, images, rate=4, codec="libx264", muxing=None, rotation=0):
    with av.open(path, "w", options=muxing or {}) as container:
        stream = container.add_stream(codec, rate=rate)
        stream.width, stream.height = images[0].size
        stream.bit_rate = 2_000_000
        stream.codec_context.gop_size = 8
        if rotation:
            stream.set_display_rotation(rotation)
        for image in images:
            container.mux(stream.encode(av.VideoFrame.from_image(image)))
        container.mux(stream.encode())
    return path


def distance(a, b):
    """The mean difference of two pictures, from 0 to 255."""
    return np.abs(np.asarray(a, float) - np.asarray(b, float)).mean()


def write_block_model(folder):
    """An ONNX model whose vector is the picture's mean colours on a grid of 4 by 4."""
    import onnx

    folder.mkdir()
    model = onnx.parser.parse_model("""
        <ir_version: 9, opset_import: ["" : 17]>
        blocks (float[n, 3, 32, 32] pixel_values) => (float[n, 48] pooler_output) {
            cells = AveragePool <kernel_shape = [8, 8], strides = [8, 8]> (pixel_values)
            pooler_output = Flatten (cells)
        }
    """)
    onnx.save(model, folder / "model.onnx")
    (folder / "config.json").write_text(json.dumps({"model_type": "blocks"}))
    return folder
