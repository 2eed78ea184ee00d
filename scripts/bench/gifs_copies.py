"""Altered copies of real media, as queries and as a larger corpus."""

import io
import random
from collections.abc import Sequence
from pathlib import Path

import av
import harness
from PIL import Image, ImageSequence

Frames = list[tuple[Image.Image, int]]


def originals(data: Path) -> list[Path]:
    return [
        path for name in ("gifs", "video", "photos") for path in sorted((data / name).iterdir())
    ]


def read_halved(path: Path) -> Frames:
    """Frames at half size, each with its milliseconds. A video keeps four a second."""
    if path.suffix != ".mp4":
        frames = ImageSequence.Iterator(Image.open(path))
        return [(f.convert("RGB").reduce(2), f.info.get("duration") or 100) for f in frames]
    with av.open(path) as container:
        rate = container.streams.video[0].average_rate
        step = max(1, round(rate / 4))
        return [
            (frame.to_image().reduce(2), round(1000 * step / rate))
            for number, frame in enumerate(container.decode(video=0))
            if number % step == 0
        ]


def altered(frames: Frames, rng: random.Random, crop: float = 0.15) -> bytes:
    """Half of the frames, from anywhere, less `crop` of the width and of the height."""
    count = max(1, len(frames) // 2)
    start = rng.randint(0, len(frames) - count)
    width, height = frames[0][0].size
    left, top = rng.uniform(0, crop * width), rng.uniform(0, crop * height)
    box = (left, top, left + (1 - crop) * width, top + (1 - crop) * height)
    return as_gif([(image.crop(box), delay) for image, delay in frames[start : start + count]])


def as_gif(frames: Sequence[tuple[Image.Image, int]]) -> bytes:
    first, *rest = (image.quantize(128, Image.Quantize.FASTOCTREE) for image, _ in frames)
    for image in (first, *rest):
        image.info.clear()
    delays = [delay for _, delay in frames]
    file = io.BytesIO()
    first.save(file, "GIF", save_all=True, append_images=rest, duration=delays, optimize=False)
    return file.getvalue()


def queries(data: Path) -> dict[str, bytes]:
    """An altered copy of each original, by its name. They are kept between runs."""
    folder = harness.CACHE / "gif-copies"
    folder.mkdir(parents=True, exist_ok=True)
    for path in originals(data):
        if not (folder / path.name).exists():
            (folder / path.name).write_bytes(altered(read_halved(path), random.Random(path.name)))
    return {path.name: (folder / path.name).read_bytes() for path in originals(data)}


def megabytes_in(folder: Path) -> float:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file()) / 1e6
