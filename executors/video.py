"""The frames of a video. Only the stretches that lead up to the wanted ones are decoded."""

import bisect
from array import array
from collections.abc import Callable, Iterator, Sequence
from typing import BinaryIO

import av
import numpy as np
from PIL import Image

from flowrt_executors.clip_limits import MAX_VIDEO_FRAMES, MAX_VIDEO_PIXELS, check_size

# FFmpeg also reads playlists, which would make it open other files and addresses.
_OPTIONS = {
    "format_whitelist": "mov,matroska,avi,mpegts,mpeg,flv,ogg,asf",
    "protocol_whitelist": "none",
    "fflags": "+genpts",
    "max_pixels": str(MAX_VIDEO_PIXELS),
}


class Video:
    def __init__(self, file: BinaryIO, alive: Callable[[], None]) -> None:
        self._file, self._alive = file, alive
        stamps, keys, end = array("q"), array("q"), 0.0
        with self._open() as container:
            stream = _picture_stream(container)
            check_size(stream.width, stream.height, MAX_VIDEO_PIXELS)
            # Other containers have no index to seek by, or none that holds display times.
            self._seeks = container.format.name.startswith(("mov", "matroska"))
            for packet in container.demux():
                alive()
                stamp = packet.dts if packet.pts is None else packet.pts
                if stamp is None or not packet.time_base:
                    continue
                end = max(end, float((stamp + (packet.duration or 0)) * packet.time_base))
                if packet.stream.index == stream.index:
                    if packet.is_keyframe:
                        keys.append(stamp)
                    if not packet.is_discard:
                        stamps.append(stamp)
                    if len(stamps) > MAX_VIDEO_FRAMES:
                        raise ValueError(f"it has more than {MAX_VIDEO_FRAMES:,} frames")
            declared = (container.duration or 0) / av.time_base
            if not stamps or end < declared - max(0.25, 0.02 * declared):
                raise ValueError(f"the file is truncated at {end:.1f} s of {declared:.1f} s")
            self._stamps, self._keys = np.sort(stamps), sorted(keys)
            seconds = (self._stamps - self._stamps[0]) * float(stream.time_base or 0)
            self.times: Sequence[float] = array("d", seconds.tobytes())

    def _open(self) -> av.container.InputContainer:
        self._file.seek(0)
        try:
            return av.open(self._file, "r", options=_OPTIONS, metadata_errors="ignore")
        except av.FFmpegError:
            raise ValueError("it is no image or video of a known format, or is cut short") from None

    def frames(self, wanted: Sequence[int]) -> Iterator[Image.Image]:
        with self._open() as container:
            stream = _picture_stream(container)
            stream.codec_context.thread_count = 1
            stream.codec_context.options = {"max_pixels": _OPTIONS["max_pixels"]}
            decoded, at = container.decode(stream), -1
            frame = None
            for number in wanted:
                stamp = int(self._stamps[number])
                keys_before = bisect.bisect_right(self._keys, stamp)
                key = self._keys[keys_before - 1] if keys_before else None
                if self._seeks and key is not None and key > self._stamps[at + 1]:
                    container.seek(key, stream=stream)
                    decoded = container.decode(stream)
                for frame in decoded:
                    self._alive()
                    at += 1
                    pts = frame.pts if self._seeks else None
                    if at >= number if pts is None else pts >= stamp:
                        break
                if frame is None:
                    raise ValueError("none of its frames can be decoded")
                at = number
                image = Image.fromarray(frame.to_ndarray(format="rgb24"))
                yield image.rotate(frame.rotation, expand=True) if frame.rotation else image


def _picture_stream(container: av.container.InputContainer) -> av.VideoStream:
    stream = container.streams.best("video")
    if not isinstance(stream, av.VideoStream) or not stream.codec_context:
        raise ValueError("it holds no video in a known codec")
    return stream
