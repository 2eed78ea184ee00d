"""Where a text's tokens start. Words recur, so each is tokenised only once."""

import re
from itertools import chain, pairwise
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from tokenizers import Tokenizer

_REMEMBERED_CHARACTERS = 1 << 20


class TokenStarts:
    def __init__(self, tokenizer: "Tokenizer") -> None:
        self._tokenizer, self._by_word = tokenizer, _reads_words_apart(tokenizer)
        self._known: dict[str, tuple[int, ...]] = {}
        self._characters = 0

    def __call__(self, text: str) -> NDArray[np.int64]:
        words = text.replace("\n", " ").split(" ") if self._by_word else [text]
        if self._characters > _REMEMBERED_CHARACTERS:
            self._known, self._characters = {}, 0
        if new := set(words).difference(self._known):
            self._learn(list(new))
        within = list(map(self._known.__getitem__, words))
        counts = np.fromiter(map(len, within), np.int64, len(words))
        starts = np.fromiter(chain.from_iterable(within), np.int64)
        return starts + np.repeat(_offsets(words)[:-1], counts)

    def _learn(self, words: list[str]) -> None:
        """In one call, since a call costs more than a word does."""
        text, offsets = " ".join(words), _offsets(words)
        spans = self._tokenizer.encode(text, add_special_tokens=False).offsets
        starts = np.array([start for start, _ in spans], np.int64)
        owners = np.searchsorted(offsets, starts, "right") - 1
        within = (starts - offsets[owners]).tolist()
        bounds = np.searchsorted(owners, np.arange(len(offsets))).tolist()
        self._known.update(zip(words, (tuple(within[a:b]) for a, b in pairwise(bounds))))
        self._characters += len(text)


def _offsets(words: list[str]) -> NDArray[np.int64]:
    """Where each starts once they are joined by spaces, and where one more would."""
    return np.cumsum(np.fromiter(chain([-1], map(len, words)), np.int64, len(words) + 1) + 1)


def _reads_words_apart(tokenizer: "Tokenizer") -> bool:
    """BERT's kind does. For any other, a whole text counts as one word."""
    from tokenizers.normalizers import BertNormalizer
    from tokenizers.pre_tokenizers import BertPreTokenizer

    added = tokenizer.get_added_tokens_decoder().values()
    return (
        isinstance(tokenizer.normalizer, BertNormalizer)
        and isinstance(tokenizer.pre_tokenizer, BertPreTokenizer)
        and not any(each.lstrip or each.rstrip or re.search(r"\s", each.content) for each in added)
    )
