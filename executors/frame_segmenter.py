"""Cuts images, animations and videos into frames."""

import contextlib
import io
import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Annotated, BinaryIO
from urllib.parse import unquote_to_bytes, urlsplit

import numpy as np
from annotated_types import Ge, Gt, Le

from flowrt import Context, Document, Executor, PermanentError

MEDIA_TYPES = ("image/", "video/")
# Frames are compared by their mean colours on a grid with this many cells a side.
_GRID = 16
_BLANK = 0.02


class FrameSegmenter(Executor):
    """Each kept frame becomes a chunk: uint8 RGB in `blob`, and the tags `frame` and `time`.

    It reads a document's `blob`, or else the file that its `uri` names; of a query, only `blob`.
    A document's text, or else its `caption` tag, becomes one more chunk, for keyword search.

    Args:
        every_k_frame: Take every k-th frame, instead of sampling by time.
        every_seconds: Take a frame this often.
        max_frames: The most frames to take. They are spread over the whole clip.
        min_change: Drop a frame unless some region differs from each kept frame by this share of
            the colour range. 0 keeps every frame, blank ones too.
        size: Frames are squeezed to at most this many pixels a side.
    """

    media_types = MEDIA_TYPES
    heavy = False

    def __init__(
        self,
        every_k_frame: Annotated[int, Ge(1)] | None = None,
        every_seconds: Annotated[float, Gt(0)] = 0.25,
        max_frames: Annotated[int, Ge(1), Le(4096)] = 32,
        min_change: Annotated[float, Ge(0), Le(1)] = 0.05,
        size: Annotated[int, Ge(1), Le(2048)] = 224,
    ) -> None:
        self.every_k_frame, self.every_seconds = every_k_frame, every_seconds
        self.max_frames, self.min_change, self.size = max_frames, min_change, size
        self.alive: Callable[[], None] = Context().alive

    def open(self, context: Context) -> None:
        self.alive = context.alive

    def process(self, doc: Document) -> None:
        if doc.chunks or doc.embedding is not None or not _is_media(doc):
            return
        doc.chunks = self._frames(doc)
        if doc.has_text:
            doc.chunks.append(Document(text=doc.text, tags={"start": 0, "end": len(doc.text)}))
        elif caption := doc.tags.get("caption"):
            doc.chunks.append(Document(text=str(caption)))

    def search(self, docs: list[Document]) -> None:
        for doc in docs:
            try:
                if doc.chunks or doc.embedding is not None:
                    continue
                if doc.blob is not None:
                    # Left in place, the file would travel to every shard and back.
                    doc.chunks, doc.blob = self._frames(doc), None
                elif doc.uri and not doc.has_text and not doc.id:
                    raise PermanentError("a query's `uri` is never read; send the file's bytes")
            except PermanentError as error:
                doc.fail(error)

    def sample(self, times: Sequence[float]) -> list[int]:
        """The numbers of the frames to decode, given when each frame appears."""
        numbers = np.arange(0, len(times), self.every_k_frame or 1)
        if not self.every_k_frame:
            slots = np.floor(np.asarray(times) / self.every_seconds + 1e-6)
            numbers = np.unique(slots, return_index=True)[1]
        if len(numbers) > self.max_frames:
            # The middle of each stretch, since a clip's very ends are often titles or black.
            middles = (np.arange(self.max_frames) + 0.5) * len(numbers) / self.max_frames
            numbers = numbers[middles.astype(int)]
        return [int(number) for number in numbers]

    def _frames(self, doc: Document) -> list[Document]:
        from PIL import Image

        from flowrt_executors.clips import Picture, flatten, open_clip

        frames, grids, blob = [], [], doc.blob
        with _decoding(), contextlib.ExitStack() as files:
            clip = (
                Picture(lambda: Image.fromarray(blob), self.alive)
                if isinstance(blob, np.ndarray)
                else open_clip(files.enter_context(_open(doc)), self.size, self.alive)
            )
            wanted = self.sample(clip.times)
            for image, number in zip(clip.frames(wanted), wanted):
                small = flatten(image, self.size)
                tags = {"frame": number, "time": round(clip.times[number], 3)}
                frames.append(Document(blob=np.asarray(small), tags=tags))
                grids.append(np.asarray(small.resize((_GRID, _GRID), Image.Resampling.BOX)))
        return [frames[n] for n in self._distinct(np.array(grids) / np.float32(255))]

    def _distinct(self, grids: np.ndarray) -> list[int]:
        if not self.min_change:
            return list(range(len(grids)))
        # A blank frame would match every other clip that fades out.
        pictures = np.flatnonzero(np.ptp(grids, axis=(1, 2)).max(axis=1) > _BLANK).tolist()
        kept: list[int] = []
        for n in pictures or range(len(grids)):
            if (np.abs(grids[kept] - grids[n]).max(axis=(1, 2, 3)) >= self.min_change).all():
                kept.append(n)
        return kept


class MediaCopier(Executor):
    """Loads each media file into `blob`, so that a `DocumentIndexer` behind it keeps a copy.

    Args:
        max_megabytes: A larger file fails.
    """

    media_types = MEDIA_TYPES
    heavy = False

    def __init__(self, max_megabytes: Annotated[float, Gt(0), Le(900)] = 100) -> None:
        self.max_megabytes = max_megabytes

    def process(self, doc: Document) -> None:
        if doc.blob is None and _is_media(doc):
            with _open(doc) as file:
                if os.fstat(file.fileno()).st_size > self.max_megabytes * 1e6:
                    raise PermanentError(f"it is larger than `max_megabytes`, {self.max_megabytes}")
                doc.blob = file.read()

    def search(self, docs: list[Document]) -> None:
        """A query never names a file to read."""


def _is_media(doc: Document) -> bool:
    if doc.blob is not None:
        return True
    is_bare_link = bool(doc.uri) and not (doc.has_text or doc.mime_type)
    return doc.mime_type.startswith(MEDIA_TYPES) or is_bare_link


def _open(doc: Document) -> BinaryIO:
    if doc.blob is not None:
        return io.BytesIO(bytes(doc.blob))
    url = urlsplit(doc.uri)
    if url.scheme != "file" or url.netloc not in ("", "localhost"):
        raise PermanentError("it needs its bytes in `blob`, or a `file:` URL in `uri`")
    path = Path(os.fsdecode(unquote_to_bytes(url.path)))
    # Opening a pipe or a device could wait for ever.
    if not path.is_file():
        raise FileNotFoundError(f"{path} is missing, or is no regular file")
    return path.open("rb")


@contextlib.contextmanager
def _decoding() -> Iterator[None]:
    """Decoders report bad data with many kinds of exception."""
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except (PermanentError, FileNotFoundError, PermissionError, MemoryError):
        raise
    except Exception as error:
        cause = str(error) or type(error).__name__
        raise PermanentError(f"it cannot be decoded: {cause}") from error
