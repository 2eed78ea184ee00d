"""Sentence embeddings with ONNX Runtime."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np

from flowrt import Context, Document, Encoder
from flowrt.document import Vector
from flowrt_executors.models import DEFAULT_TEXT_MODEL, ModelFiles, model_identity, open_session


class TextEncoder(Encoder):
    """Gives each chunk a unit vector. A text beyond the window is averaged over its parts.

    Args:
        model: A hub model, or a folder that holds one.
        pooling: How token vectors become one. By default, as the model's files say, else `mean`.
        max_tokens: The window. By default the model's own.
        query_prefix: Text put before a query. By default the model's own prompt, if any.
        passage_prefix: Text put before a passage. By default the model's own prompt, if any.
        precision: `int8` uses quantised weights where the model has them.
    """

    reads_tags = False
    tuning = frozenset({"precision"})

    def __init__(
        self,
        model: str | Path = DEFAULT_TEXT_MODEL,
        pooling: Literal["mean", "cls", "last"] | None = None,
        max_tokens: int | None = None,
        query_prefix: str | None = None,
        passage_prefix: str | None = None,
        precision: Literal["int8", "fp32"] = "int8",
    ) -> None:
        self.files = ModelFiles(model)
        self.pooling, self.max_tokens, self.precision = pooling, max_tokens, precision
        self.query_prefix, self.passage_prefix = query_prefix, passage_prefix

    @classmethod
    def identity(cls, arguments: Mapping[str, Any]) -> dict[str, Any]:
        chosen = {name: v for name, v in super().identity(arguments).items() if v is not None}
        return chosen | {"model": model_identity(arguments["model"])}

    def open(self, context: Context) -> None:
        files = self.files
        self.tokenizer = files.tokenizer()
        self.tokenizer.enable_truncation(self.max_tokens or files.window())
        self.pooling = self.pooling or _pooling_of(files)
        query, passage = files.prompts()
        self.prefixes = {
            True: query if self.query_prefix is None else self.query_prefix,
            False: passage if self.passage_prefix is None else self.passage_prefix,
        }
        weights = files.onnx(self.precision)
        self.session = open_session(weights, context.threads, rounded=self.precision == "int8")
        self.inputs = [each.name for each in self.session.get_inputs()]
        self.output = [self.session.get_outputs()[0].name]

    def accepts(self, doc: Document) -> bool:
        return doc.has_text

    def encode(self, docs: Sequence[Document], queries: bool) -> list[Vector]:
        # One unpadded text per call: with int8 weights a padded batch is no faster, and it
        # makes a vector depend on its batch mates.
        return [self._encode(self.prefixes[queries] + doc.text) for doc in docs]

    def _encode(self, text: str) -> Vector:
        first = self.tokenizer.encode(text)
        parts = [part.ids for part in (first, *first.overflowing)]
        vector: Vector = np.sum([len(ids) * self._pooled(ids) for ids in parts], axis=0)
        return vector / np.linalg.norm(vector)

    def _pooled(self, ids: list[int]) -> Any:
        tokens = np.array([ids], np.int64)
        feed = {
            "input_ids": tokens,
            "attention_mask": np.ones_like(tokens),
            "token_type_ids": np.zeros_like(tokens),
            "position_ids": np.arange(len(ids))[None],
        }
        states = self.session.run(self.output, {name: feed[name] for name in self.inputs})[0][0]
        if states.ndim == 1:
            return states
        return states.mean(0) if self.pooling == "mean" else states[-(self.pooling == "last")]


def _pooling_of(files: ModelFiles) -> Literal["mean", "cls", "last"]:
    config = files.config("1_Pooling/config.json")
    if config.get("pooling_mode_cls_token") or (not config and files.name.startswith("bge-")):
        return "cls"
    return "last" if config.get("pooling_mode_lasttoken") else "mean"
