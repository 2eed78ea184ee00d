"""Text as the hashed terms that the keyword index holds."""

import unicodedata

import numpy as np
import xxhash

from flowrt.store.postings import Terms


class Analyzer:
    """Case and accents are folded, and words are stemmed. Queries also lose their stop words."""

    def __init__(self, language: str) -> None:
        from tantivy import Filter, TextAnalyzer, TextAnalyzerBuilder, Tokenizer

        def build(*first: Filter) -> TextAnalyzer:
            builder = TextAnalyzerBuilder(Tokenizer.simple())
            for step in (*first, Filter.ascii_fold(), Filter.stemmer(language)):
                builder = builder.filter(step)
            return builder.build()

        self._all_words = build()
        self._content_words = build(Filter.stopword(language))

    def terms(self, text: str) -> Terms:
        return _hashed(self._all_words.analyze(_folded(text)))

    def query_terms(self, text: str) -> Terms:
        words = self._content_words.analyze(_folded(text))
        return np.unique(_hashed(words) if words else self.terms(text))


def _folded(text: str) -> str:
    return unicodedata.normalize("NFKC", text).casefold()


def _hashed(words: list[str]) -> Terms:
    return np.fromiter(map(xxhash.xxh3_64_intdigest, map(str.encode, words)), "<u8", len(words))
