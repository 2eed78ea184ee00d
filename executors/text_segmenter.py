"""Cuts text into chunks that an encoder can read whole."""

import bisect
import re
from collections.abc import Iterator, Mapping
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Any

from annotated_types import Ge

from flowrt import Context, Document, Executor, FatalError
from flowrt.executor import Sizing
from flowrt_executors.models import DEFAULT_TEXT_MODEL, ModelFiles
from flowrt_executors.token_starts import TokenStarts

# Best first. A chunk ends where a match ends.
_BOUNDARIES = [
    re.compile(pattern)
    for pattern in (
        r"\n(?=#{1,6} )",
        r"\n[ \t\r]*\n|\f",
        r"[.!?…][\"'’”)\]]*(?=\s)|[。！？]",
        r"\n",
        r"[;:,](?=\s)|[、，；]",
        r"\s",
    )
]
_WORD_START = re.compile(r"\S")
# Text is tokenised this many characters at a time, so a huge one takes little memory.
_BLOCK = 50_000


class TextSegmenter(Executor):
    """Cuts at a heading, else a paragraph, a sentence, a line, a clause or a word.

    A chunk's tags hold its `start` and `end` in the document's text, and its `page` in a PDF.
    A document that already has chunks or an embedding passes as it is.

    Args:
        model: The encoder's model, whose tokens are counted.
        max_tokens: The most tokens in a chunk. By default the model's window.
    """

    heavy = False

    def __init__(
        self,
        model: str | Path = DEFAULT_TEXT_MODEL,
        max_tokens: Annotated[int, Ge(1)] | None = None,
    ) -> None:
        self.files = ModelFiles(model)
        self.max_tokens = max_tokens

    @classmethod
    def sizing(
        cls, arguments: Mapping[str, Any], cores: int, read_only: bool, cards: int | None = None
    ) -> Sizing:
        # Cutting a text costs about a third of all that a GPU leaves to the cores.
        return super().sizing(arguments, max(1, cores // 3), read_only)

    def open(self, context: Context) -> None:
        self.alive = context.alive
        self.tokenizer = self.files.tokenizer()
        self._token_starts = TokenStarts(self.tokenizer)
        added = max(len(self.tokenizer.encode(prompt).ids) for prompt in self.files.prompts())
        self.limit = (self.max_tokens or self.files.window()) - added
        if self.limit < 2:
            raise FatalError(f"`max_tokens` must be at least {added + 2} for this model")

    def process(self, doc: Document) -> None:
        if doc.chunks or doc.embedding is not None:
            return
        paged = doc.mime_type == "application/pdf"
        offset = 0
        # A chunk never spans pages, which a PDF's text separates by form feeds.
        for page, text in enumerate(doc.text.split("\f") if paged else [doc.text], 1):
            for start, end in self._spans(text):
                tags = {"start": offset + start, "end": offset + end}
                tags |= {"page": page} if paged else {}
                doc.chunks.append(Document(text=text[start:end], tags=tags))
            offset += len(text) + 1

    def _spans(self, text: str) -> Iterator[tuple[int, int]]:
        start = 0
        for end in self._ends(text):
            if first := _WORD_START.search(text, start, end):
                yield first.start(), start + len(text[start:end].rstrip())
            start = end

    def _ends(self, text: str) -> Iterator[int]:
        # An ASCII character never makes more than one token, and a word adds at most one.
        if text.isascii() and len(text) < self.limit // 2:
            yield len(text)
            return
        start, size = 0, max(_BLOCK, 50 * self.limit)
        while start < len(text):
            self.alive()
            block = text[start : start + size]
            cuts = list(self._checked_cuts(block))
            # A block's last chunk may be cut short, so it starts the next block instead.
            if start + size < len(text) and len(cuts) > 1:
                cuts.pop()
            yield from (start + cut for cut in cuts)
            start += cuts[-1]

    def _checked_cuts(self, block: str) -> Iterator[int]:
        """Part of a word can make more tokens than it did within the word, so count again."""
        for start, end in pairwise([0, *self._cuts(block)]):
            edges = (block[at - 1 : at + 1] for at in (start, end) if 0 < at < len(block))
            if all(any(map(str.isspace, edge)) for edge in edges):
                yield end
            else:
                yield from (start + cut for cut in self._checked_cuts(block[start:end]))

    def _cuts(self, block: str) -> Iterator[int]:
        starts = self._token_starts(block)
        token = 0
        while (left := len(starts) - token) > self.limit:
            # Cut in the second half of the window, and leave no crumb for the last chunk.
            most = min(self.limit, left - self.limit // 4)
            low, high = int(starts[token + self.limit // 2]), int(starts[token + most])
            cut = _boundary(block, low, high)
            token = max(token + 1, bisect.bisect_left(starts, cut))
            yield cut
        yield len(block)


def _boundary(text: str, low: int, high: int) -> int:
    for pattern in _BOUNDARIES:
        # The look-aheads need to see a little past the limit.
        ends = [found.end() for found in pattern.finditer(text, max(low - 1, 0), high + 8)]
        if fitting := [end for end in ends if low <= end <= high]:
            return fitting[-1]
    return high
