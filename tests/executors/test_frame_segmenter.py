import os
import struct
import zlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from media import distance, encoded, picture, write_video
from PIL import Image

from flowrt import Document, PermanentError
from flowrt_executors.frame_segmenter import FrameSegmenter, MediaCopier

CLIP = [picture(seed) for seed in range(40)]


def frames(source, **options):
    doc = Document(uri=source.as_uri()) if hasattr(source, "as_uri") else Document(blob=source)
    FrameSegmenter(**options).process(doc)
    return doc.chunks


def numbers(chunks):
    return [chunk.tags["frame"] for chunk in chunks]


@pytest.mark.parametrize(
    ("format", "options"), [("GIF", {}), ("PNG", {}), ("WEBP", {"lossless": True})]
)
def test_an_animation_gives_its_frames_with_their_times(format, options):
    chunks = frames(encoded(CLIP[:3], format, duration=[300, 700, 500], **options))
    assert [chunk.tags for chunk in chunks] == [
        {"frame": 0, "time": 0.0},
        {"frame": 1, "time": 0.3},
        {"frame": 2, "time": 1.0},
    ]
    for chunk, original in zip(chunks, CLIP):
        assert chunk.blob.dtype == np.uint8
        assert np.array_equal(chunk.blob, original)


@pytest.mark.parametrize(
    ("name", "codec"),
    [
        ("a.mp4", "libx264"),
        ("a.mkv", "libx264"),
        ("a.ts", "libx264"),
        ("a.webm", "libvpx"),
        ("a.avi", "mpeg4"),
    ],
)
@pytest.mark.parametrize(("cap", "expected"), [(4, [5, 15, 25, 35]), (99, list(range(40)))])
def test_a_video_gives_the_frames_that_its_tags_name(tmp_path, name, codec, cap, expected):
    chunks = frames(write_video(tmp_path / name, CLIP, codec=codec), max_frames=cap)
    assert [chunk.tags for chunk in chunks] == [{"frame": n, "time": n / 4} for n in expected]
    assert max(distance(chunk.blob, CLIP[n]) for chunk, n in zip(chunks, expected)) < 12


def test_a_phone_video_is_turned_upright(tmp_path):
    stored = [CLIP[0].rotate(-90, expand=True)]
    [chunk] = frames(write_video(tmp_path / "a.mp4", stored, rotation=90))
    assert distance(chunk.blob, CLIP[0]) < 12


def test_frames_are_taken_by_number_or_by_time():
    gif = encoded(CLIP[:10], duration=100)
    assert numbers(frames(gif, every_k_frame=4)) == [0, 4, 8]
    assert numbers(frames(gif, every_seconds=0.3)) == [0, 3, 6, 9]


@given(st.integers(1, 5000), st.integers(1, 50), st.integers(1, 7))
def test_the_cap_spreads_frames_over_the_whole_clip(count, cap, step):
    taken = FrameSegmenter(every_k_frame=step, max_frames=cap).sample(range(count))
    assert len(set(taken)) == min(cap, len(range(0, count, step)))
    assert np.diff([0, *taken, count]).max() <= count / cap + 2 * step


def test_repeated_and_blank_frames_are_dropped():
    black = Image.new("RGB", CLIP[0].size)
    brighter = CLIP[0].point(lambda value: value + 3)
    gif = encoded([black, CLIP[0], brighter, CLIP[1], CLIP[0]])
    assert numbers(frames(gif)) == [1, 3]
    assert numbers(frames(gif, min_change=0)) == [0, 1, 2, 3, 4]
    assert numbers(frames(encoded([black]))) == [0]


@pytest.mark.parametrize(
    ("flag", "turn"),
    [
        (2, "FLIP_LEFT_RIGHT"),
        (3, "ROTATE_180"),
        (4, "FLIP_TOP_BOTTOM"),
        (5, "TRANSPOSE"),
        (6, "ROTATE_90"),
        (7, "TRANSVERSE"),
        (8, "ROTATE_270"),
    ],
)
def test_a_photo_is_turned_as_its_exif_says(flag, turn):
    exif = Image.Exif()
    exif[0x0112] = flag
    stored = CLIP[0].transpose(Image.Transpose[turn])
    [chunk] = frames(encoded([stored], "JPEG", exif=exif, quality=95, subsampling=0))
    assert distance(chunk.blob, CLIP[0]) < 4


@pytest.mark.parametrize(
    ("mode", "colour", "format", "expected"),
    [
        ("L", 90, "JPEG", (90, 90, 90)),
        ("I;16", 90 * 257, "PNG", (90, 90, 90)),
        ("1", 1, "BMP", (255, 255, 255)),
        ("CMYK", (0, 255, 255, 0), "TIFF", (255, 0, 0)),
        ("RGBA", (9, 9, 9, 0), "PNG", (255, 255, 255)),
        ("LA", (0, 128), "PNG", (127, 127, 127)),
    ],
)
def test_every_colour_mode_becomes_rgb_on_white(mode, colour, format, expected):
    [chunk] = frames(encoded([Image.new(mode, (300, 20), colour)], format))
    assert chunk.blob.shape == (20, 224, 3)
    assert distance(chunk.blob, expected) <= 1


def test_pixels_are_taken_as_a_still():
    assert np.array_equal(frames(np.asarray(CLIP[0]))[0].blob, CLIP[0])


def png_of_size(side):
    png = encoded(CLIP[:1], "PNG")
    header = b"IHDR" + struct.pack(">II", side, side) + png[24:29]
    return png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (b"<html>Not found</html>", "no image or video"),
        (encoded(CLIP)[:-40], "truncated"),
        (encoded(CLIP[:1], "JPEG")[:-200], "truncated"),
        (encoded(CLIP[:1], "PNG")[:-60], "truncated"),
        (encoded(CLIP, "WEBP")[:-60], "decoded"),
        (b"GIF89a\xff\xff\xff\xff\0\0\0;", "65,535 by 65,535"),
        (png_of_size(12_000), "12,000 by 12,000"),
        (png_of_size(65_535), "exceeds limit"),
    ],
    ids=range(9),
)
def test_a_bad_file_fails_with_its_cause(content, cause):
    with pytest.raises(PermanentError, match=cause):
        frames(content)


@pytest.mark.parametrize(
    ("name", "muxing"), [("a.mp4", {}), ("a.mp4", {"movflags": "faststart"}), ("a.mkv", {})]
)
def test_a_truncated_video_fails(tmp_path, name, muxing):
    whole = write_video(tmp_path / name, CLIP, muxing=muxing).read_bytes()
    with pytest.raises(PermanentError, match=r"truncated|cut short"):
        frames(whole[: len(whole) * 2 // 3])


@given(st.sampled_from(["GIF", "PNG", "WEBP"]), st.integers(0, 10**6), st.binary(max_size=4))
def test_a_damaged_file_gives_frames_or_a_permanent_error(format, position, junk):
    content = bytearray(encoded(CLIP[:3], format))
    at = 10 + position % (len(content) - 10)
    content[at : at + len(junk)] = junk
    try:
        assert frames(bytes(content))[0].blob.shape[2] == 3
    except PermanentError as error:
        assert "cannot be decoded" in str(error)


def test_a_playlist_cannot_name_another_file(tmp_path, monkeypatch):
    write_video(tmp_path / "private.mp4", CLIP[:2])
    monkeypatch.chdir(tmp_path)
    with pytest.raises(PermanentError, match="no image or video"):
        frames(b"ffconcat version 1.0\nfile private.mp4\n")


def test_a_file_is_known_by_its_content_whatever_its_name(tmp_path):
    path = tmp_path / os.fsdecode(b"caf\xe9 #1?.gif")
    path.write_bytes(encoded(CLIP[:1], "PNG"))
    assert np.array_equal(frames(path)[0].blob, CLIP[0])


@pytest.mark.parametrize("executor", [FrameSegmenter(), MediaCopier()])
def test_a_query_never_opens_its_uri(tmp_path, executor):
    path = tmp_path / "a.gif"
    path.write_bytes(encoded(CLIP[:1]))
    queries = [Document(id=id, uri=path.as_uri(), mime_type="image/gif") for id in ("", "a")]
    executor.search(queries)
    assert [(query.chunks, query.blob) for query in queries] == [([], None)] * 2


def test_only_file_urls_are_read():
    with pytest.raises(PermanentError, match="`file:` URL"):
        FrameSegmenter().process(Document(uri="s3://bucket/a.gif", mime_type="image/gif"))


def test_the_copier_loads_a_file_up_to_its_limit(tmp_path):
    path = tmp_path / "a.gif"
    path.write_bytes(encoded(CLIP))
    doc = Document(uri=path.as_uri(), mime_type="image/gif")
    with pytest.raises(PermanentError, match="max_megabytes"):
        MediaCopier(max_megabytes=0.001).process(doc)
    MediaCopier().process(doc)
    assert doc.blob == path.read_bytes()
