"""The frames of a GIF, as a viewer shows them.

Pillow decompresses the images. Its own GIF reader is not used, because it paints undrawn areas
opaque, grows the canvas, takes each tile for a frame, and must decode to learn the frames' times.
"""

import itertools
import struct
from collections.abc import Callable, Iterator, Sequence
from typing import BinaryIO, NamedTuple

from PIL import Image

from flowrt_executors.clip_limits import check_size, check_work

_CLEAR, _RESTORE = 2, 3


class _Tile(NamedTuple):
    box: tuple[int, int, int, int]
    flags: int
    # Where its colour table and its compressed pixels start, and where they end.
    start: int
    end: int
    disposal: int = 0
    hundredths: int = 0
    transparent: int | None = None


class Gif:
    def __init__(self, file: BinaryIO, alive: Callable[[], None]) -> None:
        self._file, self._alive = file, alive
        width, height, flags = struct.unpack("<6xHHB2x", self._read(13))
        check_size(width, height)
        self._size = width, height
        self._palette = self._read(_table_bytes(flags))
        self._loops = False
        self._tiles = list(self._scan())
        if not self._tiles:
            raise ValueError("it holds no image")
        # An image with no delay is a part of the next frame, unless the file has no delays at all
        # and loops, or is a series of whole pictures.
        is_series = sum(tile.box == (0, 0, width, height) for tile in self._tiles) > 2
        is_timed = any(tile.hundredths for tile in self._tiles)
        plays_all = (self._loops or is_series) and not is_timed
        ends = [n for n, tile in enumerate(self._tiles[:-1]) if plays_all or tile.hundredths]
        self._ends = [*ends, len(self._tiles) - 1]
        # Browsers show a frame for a tenth of a second if it asks for next to none.
        delays = (self._tiles[n].hundredths for n in ends)
        starts = itertools.accumulate((delay if delay > 1 else 10 for delay in delays), initial=0)
        self.times: Sequence[float] = [start / 100 for start in starts]

    def _read(self, count: int) -> bytes:
        data = self._file.read(count)
        if len(data) < count:
            raise ValueError("the file is truncated")
        return data

    def _skip_blocks(self) -> None:
        while length := self._read(1)[0]:
            self._read(length)

    def _scan(self) -> Iterator[_Tile]:
        control: tuple[int, int, int | None] = (0, 0, None)
        count = pixels = 0
        # Some writers leave out the closing byte, and some put stray bytes between blocks.
        while (kind := self._file.read(1)) not in (b";", b""):
            if kind == b"!":
                label, length = self._read(2)
                body = self._read(length)
                if label == 0xF9 and length >= 4:
                    flags, delay, transparent = struct.unpack_from("<BHB", body)
                    control = (flags >> 2 & 7, delay, transparent if flags & 1 else None)
                self._loops |= label == 0xFF and body in (b"NETSCAPE2.0", b"ANIMEXTS1.0")
                if length:
                    self._skip_blocks()
            elif kind == b",":
                left, top, width, height, flags = struct.unpack("<4HB", self._read(9))
                check_size(width, height)
                count, pixels = count + 1, pixels + width * height
                check_work(count, pixels)
                start = self._file.tell()
                self._read(_table_bytes(flags) + 1)
                self._skip_blocks()
                box = (left, top, left + width, top + height)
                yield _Tile(box, flags, start, self._file.tell(), *control)
                control = (0, 0, None)

    def frames(self, wanted: Sequence[int]) -> Iterator[Image.Image]:
        """Each is valid until the next is asked for."""
        shown = {self._ends[number] for number in wanted}
        check_work(len(wanted), len(wanted) * self._size[0] * self._size[1])
        canvas = Image.new("RGBA", self._size)
        for number, tile in enumerate(self._tiles[: max(shown) + 1]):
            self._alive()
            before = canvas.crop(tile.box) if tile.disposal == _RESTORE else None
            self._draw(tile, canvas)
            if number in shown:
                yield canvas
            if before or tile.disposal == _CLEAR:
                canvas.paste(before or (0, 0, 0, 0), tile.box)

    def _draw(self, tile: _Tile, canvas: Image.Image) -> None:
        left, top, right, bottom = tile.box
        self._file.seek(tile.start)
        palette = self._read(_table_bytes(tile.flags)) or self._palette
        bits = self._read(1)[0]
        data = self._read(tile.end - self._file.tell())
        size, interlaced = (right - left, bottom - top), bool(tile.flags & 0x40)
        image = Image.frombytes("P", size, data, "gif", bits, interlaced, -1)
        image.putpalette(palette)
        if tile.transparent is not None:
            image.info["transparency"] = tile.transparent
        image = image.convert("RGBA")
        canvas.paste(image, tile.box, None if tile.transparent is None else image)


def _table_bytes(flags: int) -> int:
    return 6 << (flags & 7) if flags & 0x80 else 0
