import io
import struct

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from media import encoded, picture
from PIL import Image, ImageSequence

from flowrt_executors.gif import Gif

COLOURS = {"r": (255, 0, 0), "g": (0, 255, 0), "b": (0, 0, 255), "k": (0, 0, 0)}
LOOP = b"!\xff\x0bNETSCAPE2.0\x03\x01\0\0\0"


def tile(row, left=0, delay=10, disposal=1):
    """An image one pixel high, spelled in COLOURS. A dot is transparent."""
    # Three-bit codes: each pixel follows a "clear" (4), and 5 ends the data.
    codes = [code for letter in row for code in (4, "rgb.".index(letter))] + [5]
    packed = sum(code << 3 * n for n, code in enumerate(codes))
    data = packed.to_bytes((3 * len(codes) + 7) // 8, "little")
    control = struct.pack("<3sBHBx", b"!\xf9\x04", disposal << 2 | 1, delay, 3)
    return (
        control + struct.pack("<c4H3B", b",", left, 0, len(row), 1, 0, 2, len(data)) + data + b"\0"
    )


def gif(*blocks, size=(3, 1)):
    palette = b"".join(map(bytes, COLOURS.values()))
    header = struct.pack("<6sHHB2x", b"GIF89a", *size, 0x81)
    return Gif(io.BytesIO(header + palette + b"".join(blocks) + b";"), lambda: None)


def shown(clip):
    letters = {(*colour, 255): letter for letter, colour in COLOURS.items()}
    return [
        "".join(letters.get(tuple(pixel), ".") for pixel in np.asarray(frame)[0])
        for frame in clip.frames(range(len(clip.times)))
    ]


@pytest.mark.parametrize(
    ("blocks", "expected"),
    [
        ([tile("g", left=1)], [".g."]),
        ([tile("gbr", left=2)], ["..g"]),
        ([tile("rrr"), tile("g.b")], ["rrr", "grb"]),
        ([tile("rrr"), tile("gg", disposal=2), tile("b")], ["rrr", "ggr", "b.r"]),
        ([tile("rrr"), tile("gg", disposal=3), tile("b")], ["rrr", "ggr", "brr"]),
        ([tile("r", delay=0), tile("g", 1), tile("b", 2)], ["rg.", "rgb"]),
        ([tile("r", delay=0), tile("g", 1, delay=0)], ["rg."]),
        ([LOOP, tile("r", delay=0), tile("g", 1, delay=0)], ["r..", "rg."]),
        ([tile(row, delay=0) for row in ("rrr", "ggg", "bbb")], ["rrr", "ggg", "bbb"]),
    ],
)
def test_images_are_laid_on_the_canvas_as_the_format_says(blocks, expected):
    assert shown(gif(*blocks)) == expected


def test_a_delay_of_next_to_nothing_counts_as_a_tenth_of_a_second():
    assert gif(tile("r", delay=1), tile("g", delay=2), tile("b")).times == [0, 0.1, 0.12]


def test_endless_frames_are_refused_before_any_is_decoded():
    with pytest.raises(ValueError, match="50,000 frames"):
        gif(tile("r") * 50_001)


@given(st.lists(st.integers(0, 9), min_size=1, max_size=5), st.booleans(), st.booleans())
def test_opaque_animations_decode_as_in_pillow(seeds, interlace, optimize):
    canvas, images = picture(99), []
    for seed in seeds:
        canvas.paste(picture(seed, (20, 20)), (4 * seed, 2 * seed))
        images.append(canvas.copy())
    content = encoded(images, interlace=interlace, optimize=optimize)
    clip = Gif(io.BytesIO(content), lambda: None)
    ours = [frame.tobytes() for frame in clip.frames(range(len(clip.times)))]
    theirs = ImageSequence.Iterator(Image.open(io.BytesIO(content)))
    assert ours == [frame.convert("RGBA").tobytes() for frame in theirs]
