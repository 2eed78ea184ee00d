"""Reorders the best matches with a model that reads the query and a passage together."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from annotated_types import Ge, Le

from flowrt import Context, Document, Executor, Query
from flowrt.executor import SearchTraits
from flowrt.merge import best_first
from flowrt_executors.models import ModelFiles, Precision, open_session

# A passage is cut to the model's window anyway, so more text than this is not tokenised.
_CHARACTERS_PER_TOKEN = 20
_DEPTH = 20


class CrossEncoderReranker(Executor):
    """Scores each of the best matches by its best passage, from 0 to 1. It goes last in a flow.

    Deeper matches follow in their earlier order, with scores below 0.

    Args:
        model: A cross-encoder from the hub, or a folder that holds one.
        depth: How many matches to score. The `Ranker` ahead passes on that many, up to 100.
        precision: `int8` uses quantised weights.
    """

    tuning = frozenset({"precision"})

    def __init__(
        self,
        model: str | Path = "cross-encoder/ms-marco-MiniLM-L6-v2",
        depth: Annotated[int, Ge(1), Le(1000)] = _DEPTH,
        precision: Precision = "int8",
    ) -> None:
        self.files, self.depth, self.precision = ModelFiles(model), depth, precision

    @classmethod
    def search_traits(cls, arguments: Mapping[str, Any]) -> SearchTraits:
        return SearchTraits(arguments.get("depth", _DEPTH), needs_every_vector=False)

    def open(self, context: Context) -> None:
        self.alive = context.alive
        self.window = self.files.window()
        self.tokenizer = self.files.tokenizer()
        self.tokenizer.enable_truncation(self.window)
        self.session = open_session(self.files.onnx(self.precision, "reranker"), context.threads)
        self.inputs = [each.name for each in self.session.get_inputs()]

    def search(self, docs: list[Document]) -> None:
        for doc in docs:
            if not doc.has_text or Query.of(doc).sort:
                continue
            top, deeper = doc.matches[: self.depth], doc.matches[self.depth :]
            for match in top:
                self.alive()
                passage = next((chunk.text for chunk in match.chunks if chunk.text), match.text)
                match.score = self.score(doc.text, passage)
            ceiling = deeper[0].score + 1e-6 if deeper else 0.0
            for match in deeper:
                match.score -= ceiling
            doc.matches = best_first(top) + deeper

    def score(self, query: str, passage: str) -> float:
        most = _CHARACTERS_PER_TOKEN * self.window
        pair = self.tokenizer.encode(query[:most], passage[:most])
        feed = {
            "input_ids": pair.ids,
            "attention_mask": pair.attention_mask,
            "token_type_ids": pair.type_ids,
        }
        arrays = {name: np.array([feed[name]], np.int64) for name in self.inputs}
        logits = self.session.run(None, arrays)[0][0]
        # A model with two classes gives "irrelevant", then "relevant".
        odds = float(logits[-1] - logits[0] if len(logits) == 2 else logits[0])
        return float(1 / (1 + np.exp(-odds)))
