"""Text as the hashed terms that the keyword index holds, and a query as clauses of them."""

import contextlib
import re
import unicodedata
from collections.abc import Iterator
from itertools import groupby, pairwise
from typing import Literal, NamedTuple

import numpy as np
import xxhash

from flowrt.store.postings import Terms

Language = Literal[
    "none", "arabic", "danish", "dutch", "english", "finnish", "french", "german", "greek",
    "hungarian", "italian", "norwegian", "portuguese", "romanian", "russian", "spanish",
    "swedish", "tamil", "turkish",
]  # fmt: skip

Exactly = Literal["", "quoted", "code", "word"]

MAX_CLAUSES = 1024

# Scripts whose words are not set apart: Thai, Lao, Tibetan, Burmese, Khmer, Chinese, Japanese,
# and Korean with its attached particles. Each character is a term, and a word is a phrase.
_HAN = "\u3005-\u3007\u3400-\u9fff\uf900-\ufaff\U00020000-\U0003ffff"
_UNSPACED = f"\u0e00-\u109f\u1780-\u17ff\u3040-\u30ff\uac00-\ud7af{_HAN}"
_TOKEN = (
    rf"[[{_UNSPACED}]&&[\p{{L}}\p{{N}}]]\p{{M}}*|\p{{Emoji_Presentation}}"
    rf"|[[\p{{L}}\p{{N}}]--[{_UNSPACED}]][[\p{{L}}\p{{N}}\p{{M}}]--[{_UNSPACED}]]*"
)
_is_unspaced = re.compile(f"[{_UNSPACED}]").match
_is_han = re.compile(f"[{_HAN}]").match
_WORD = re.compile(f"[{_UNSPACED}]+|[^\\s{_UNSPACED}]+")
# Marks that writers often leave out: Latin and Greek accents, the dots of Cyrillic io, and
# Hebrew and Arabic vowels.
_OPTIONAL = re.compile(
    "(?<=[a-z\u0370-\u03ff])[\u0300-\u036f]+|(?<=[\u0400-\u04ff])[\u0301\u0308]"
    "|[\u0591-\u05bd\u05bf\u05c1\u05c2\u0640\u064b-\u0652\u0670]"
)
# Joiners, soft hyphens and variation selectors.
_INVISIBLE = re.compile("[\u00ad\u200c\u200d\ufe00-\ufe0f]")
# A quotation mark right after a letter or digit, as in 5", opens nothing.
_QUOTED = re.compile(r'(?<![0-9A-Za-z])["“„«]([^"“”„«»]+)["”“»]')
_is_code = re.compile(r"(?=.{4})((?=.*\d).*[^\W\d]|.*\w_\w|(\D*\d){5})").match
_MAX_CODE = 100
# A run of unspaced characters longer than this is taken for several words.
_MAX_WORD = 4


class Clause(NamedTuple):
    """Terms that must stand side by side.

    A `literal` one is meant word for word: it is "quoted", a "code" or the query's only "word".
    """

    terms: tuple[int, ...]
    literal: Exactly = ""


class Analyzer:
    """Words are stemmed, and case and accents are folded. Queries also lose their stop words.

    Outside English a stemmer reads accents, so a word typed without them may get another stem.
    That plain stem is a term too. Quoted phrases are found in a second run of plain stems only.
    """

    def __init__(self, language: Language) -> None:
        from tantivy import Filter, TextAnalyzer, TextAnalyzerBuilder, Tokenizer

        def build(tokenizer: Tokenizer, *steps: Filter) -> TextAnalyzer:
            builder = TextAnalyzerBuilder(tokenizer)
            for step in steps:
                builder = builder.filter(step)
            return builder.build()

        stem = [] if language == "none" else [Filter.stemmer(language)]
        self._ascii = build(Tokenizer.simple(), *stem)
        self._unicode = build(Tokenizer.regex(_TOKEN), Filter.ascii_fold(), *stem)
        self._reads_accents = language not in ("none", "english")
        self._stem = build(Tokenizer.regex(_TOKEN), *stem)
        self._fold = build(Tokenizer.regex(_TOKEN), Filter.ascii_fold())
        self._content = build(Tokenizer.raw())
        # Some languages have no list of stop words.
        with contextlib.suppress(ValueError):
            self._content = build(Tokenizer.simple(), Filter.stopword(language))

    def terms(self, text: str) -> Terms:
        words = self._words(text)
        if self._reads_accents:
            plain, held = self._plain(text), set(words)
            words += self._in_second_run(plain) + [word for word in plain if word not in held]
        hashes = map(xxhash.xxh3_64_intdigest, map(str.encode, words))
        return np.fromiter(hashes, "<u8", len(words))

    def _words(self, text: str) -> list[str]:
        if not self._reads_accents or text.isascii():
            return self._plain(text)
        stems = self._stem.analyze(unicodedata.normalize("NFC", _INVISIBLE.sub("", _lowered(text))))
        return self._fold.analyze(_bare(" ".join(stems)))

    def _plain(self, text: str) -> list[str]:
        """The stems of the words as typed with no accents."""
        if text.isascii():
            return self._ascii.analyze(text.lower())
        return self._unicode.analyze(_bare(text))

    def _in_second_run(self, words: list[str]) -> list[str]:
        return [f'"{word}' for word in words] if self._reads_accents else words

    def clauses(self, text: str) -> list[Clause]:
        """Any text is a valid query. Only paired quotation marks have a meaning."""
        found: dict[tuple[str, ...], Clause] = {}
        for words, literal in self._phrases(text):
            if words and words not in found:
                terms = tuple(xxhash.xxh3_64_intdigest(word.encode()) for word in words)
                found[words] = Clause(terms, literal)
                if len(found) == MAX_CLAUSES:
                    break
        return list(found.values())

    def _phrases(self, text: str) -> Iterator[tuple[tuple[str, ...], Exactly]]:
        for quoted in _QUOTED.findall(text):
            yield tuple(self._in_second_run(self._plain(quoted))), "quoted"
        words = _WORD.findall(unicodedata.normalize("NFKC", text))
        for word in words:
            if len(word) <= _MAX_CODE and _is_code(word):
                yield tuple(self._words(word)), "code"
        if len(words) == 1:
            yield tuple(self._words(text)), "word"
        kept = list(map(self._without_stop_words, words))
        content = list(map(self._words, kept))
        if not any(content):
            kept, content = words, list(map(self._words, words))
        if self._reads_accents:
            content += map(self._plain, kept)
        for terms in content:
            for unspaced, group in groupby(terms, lambda term: bool(_is_unspaced(term))):
                run = list(group)
                if unspaced and len(run) > 1:
                    yield from ((pair, "") for pair in pairwise(run))
                    run = list(filter(_is_han, run)) if len(run) > _MAX_WORD else []
                yield from (((each,), "") for each in run)

    def _without_stop_words(self, word: str) -> str:
        kept = self._content.analyze(word.lower())
        if word.isascii():
            return " ".join(kept)
        # This tokenizer would cut the word at its combining marks, and drop an emoji.
        return word if kept or not any(map(str.isalnum, word)) else ""


def _lowered(text: str) -> str:
    # A Turkish capital I leaves its dot behind.
    return unicodedata.normalize("NFKD", text).casefold().replace("i\u0307", "i")


def _bare(text: str) -> str:
    return unicodedata.normalize("NFC", _INVISIBLE.sub("", _OPTIONAL.sub("", _lowered(text))))
