"""Stills, animations and videos behind one interface. The content decides which a file is."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import BinaryIO, Protocol

from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from flowrt_executors.clip_limits import check_size, check_work
from flowrt_executors.gif import Gif

# Pillow knows more, but hands some of them to outside programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "BMP", "TIFF")
_ANIMATED = ("PNG", "WEBP", "AVIF")


class Clip(Protocol):
    # When each frame appears, in seconds.
    times: Sequence[float]

    def frames(self, wanted: Sequence[int]) -> Iterator[Image.Image]:
        """The frames with these ascending numbers, upright, one in memory at a time."""


def open_clip(file: BinaryIO, size: int, alive: Callable[[], None]) -> Clip:
    """A decoder may shrink frames, but not below `size` pixels a side."""
    signature = file.read(6)
    file.seek(0)
    if not signature:
        raise ValueError("the file is empty")
    if signature in (b"GIF87a", b"GIF89a"):
        return Gif(file, alive)

    def opened() -> Image.Image:
        image = Image.open(file, formats=_FORMATS)
        image.draft("RGB", (2 * size, 2 * size))
        return image

    try:
        return Picture(opened, alive)
    except UnidentifiedImageError:
        from flowrt_executors.video import Video

        return Video(file, alive)


class Picture:
    """A still, or an animated PNG, WebP or AVIF."""

    def __init__(self, opened: Callable[[], Image.Image], alive: Callable[[], None]) -> None:
        self._opened, self._alive = opened, alive
        image = opened()
        check_size(*image.size)
        count = getattr(image, "n_frames", 1) if image.format in _ANIMATED else 1
        check_work(count, count * image.width * image.height)
        # An animated PNG may begin with a poster that is no part of the animation.
        self._first = int(count > 1 and bool(image.info.get("default_image")))
        numbers = range(self._first, count - 1)
        delays = (self._load(image, number).info.get("duration") or 100 for number in numbers)
        starts = itertools.accumulate(delays, initial=0)
        self.times: Sequence[float] = [start / 1000 for start in starts]

    def _load(self, image: Image.Image, number: int) -> Image.Image:
        self._alive()
        image.seek(number)
        image.load()
        return image

    def frames(self, wanted: Sequence[int]) -> Iterator[Image.Image]:
        # Pillow cannot rewind an animated PNG from its middle.
        image = self._opened()
        for number in wanted:
            frame = self._load(image, self._first + number)
            is_upright = frame.getexif().get(ExifTags.Base.Orientation, 1) == 1
            yield frame if is_upright else ImageOps.exif_transpose(frame)


def flatten(image: Image.Image, size: int) -> Image.Image:
    """RGB on white, squeezed to at most `size` pixels a side."""
    if image.mode.startswith("I"):
        # Pillow would clip 16-bit grey to white.
        image = image.convert("I").point(lambda value: value / 257)
    mode = "RGBA" if image.has_transparency_data else "RGB"
    if image.mode != mode:
        image = image.convert(mode)
    if mode == "RGBA":
        paper = Image.new("RGB", image.size, "white")
        paper.paste(image, mask=image)
        image = paper
    sides = min(size, image.width), min(size, image.height)
    return image.resize(sides, Image.Resampling.BILINEAR, reducing_gap=2)
