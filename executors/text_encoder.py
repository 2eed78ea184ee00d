"""Sentence embeddings with ONNX Runtime on the CPU, or with PyTorch on a GPU."""

from collections.abc import Mapping, Sequence
from itertools import accumulate
from pathlib import Path
from typing import Annotated, Any, get_args

import numpy as np
from annotated_types import Ge

from flowrt import Context, Document, FatalError
from flowrt.document import Vector
from flowrt.executor import SearchTraits
from flowrt_executors import devices
from flowrt_executors.devices import Device
from flowrt_executors.models import (
    DEFAULT_TEXT_MODEL,
    Embed,
    ModelFiles,
    Pooling,
    Precision,
    model_identity,
    open_session,
    unit,
)


class TextEncoder(devices.DeviceEncoder):
    """Gives each chunk a unit vector. A text beyond the window is averaged over its parts.

    Args:
        model: A hub model, or a folder that holds one.
        pooling: How token vectors become one. By default, as the model's files say, else `mean`.
        max_tokens: The window. By default the model's own.
        query_prefix: Text put before a query. By default the model's own prompt, if any.
        passage_prefix: Text put before a passage. By default the model's own prompt, if any.
        precision: `int8` uses quantised weights where the model has them, or on a GPU half
            precision.
        device: `auto` indexes on a CUDA GPU if there is one, and encodes queries on the CPU.
    """

    reads_tags = False
    tuning = frozenset({"precision", "device"})

    def __init__(
        self,
        model: str | Path = DEFAULT_TEXT_MODEL,
        pooling: Pooling | None = None,
        max_tokens: Annotated[int, Ge(1)] | None = None,
        query_prefix: str | None = None,
        passage_prefix: str | None = None,
        precision: Precision = "int8",
        device: Device = "auto",
    ) -> None:
        self.files = ModelFiles(model)
        self.pooling, self.max_tokens, self.precision = pooling, max_tokens, precision
        self.query_prefix, self.passage_prefix = query_prefix, passage_prefix
        self.device = device

    @classmethod
    def identity(cls, arguments: Mapping[str, Any]) -> dict[str, Any]:
        chosen = {name: v for name, v in super().identity(arguments).items() if v is not None}
        return chosen | {"model": model_identity(arguments["model"])}

    @classmethod
    def search_traits(cls, arguments: Mapping[str, Any]) -> SearchTraits:
        return SearchTraits(needs_every_vector=False, only_adds_vectors=True)

    def open(self, context: Context) -> None:
        files = self.files
        self.tokenizer = files.tokenizer()
        self.tokenizer.enable_truncation(self.max_tokens or files.window())
        pooling = self.pooling or _pooling_of(files, is_indexing=not context.read_only)
        query, passage = files.prompts()
        self.prefixes = {
            True: query if self.query_prefix is None else self.query_prefix,
            False: passage if self.passage_prefix is None else self.passage_prefix,
        }

        def on_cpu() -> _CpuModel:
            return _CpuModel(files, self.precision, pooling, context.threads)

        def on_card(card: str) -> Embed[list[int]]:
            from flowrt_executors.gpu import GpuTextModel

            model = GpuTextModel(files, card, self.precision, pooling)
            sample = self.tokenizer.encode("Both devices should give this text one vector.").ids
            model.check(sample, on_cpu() if files.own_onnx(self.precision, "text") else None)
            return model

        self.embed = devices.on_gpu(self.device, context, on_card) or on_cpu()

    def accepts(self, doc: Document) -> bool:
        return doc.has_text

    def encode(self, docs: Sequence[Document], queries: bool) -> Vector:
        texts = [self.prefixes[queries] + doc.text for doc in docs]
        wholes = [(first, *first.overflowing) for first in self.tokenizer.encode_batch_fast(texts)]
        parts = [part.ids for whole in wholes for part in whole]
        lengths = np.array([[len(ids)] for ids in parts], np.float32)
        starts = list(accumulate(map(len, wholes[:-1]), initial=0))
        return unit(np.add.reduceat(self.embed(parts) * lengths, starts))


class _CpuModel:
    def __init__(
        self, files: ModelFiles, precision: Precision, pooling: Pooling, threads: int
    ) -> None:
        self.pooling = pooling
        self.session = open_session(files.onnx(precision), threads, rounded=precision == "int8")
        self.inputs = [each.name for each in self.session.get_inputs()]
        self.output = [self.session.get_outputs()[0].name]

    def __call__(self, texts: Sequence[list[int]]) -> Vector:
        # One unpadded text per call: with int8 weights a padded batch is no faster, and it
        # makes a vector depend on its batch mates.
        return np.array([self._pooled(ids) for ids in texts])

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


def _pooling_of(files: ModelFiles, is_indexing: bool) -> Pooling:
    """Refuses to index with part of a model. Vectors that are stored can still be searched."""
    named = files.pooling()
    known: Pooling | None = next((way for way in get_args(Pooling) if way == named), None)
    if is_indexing and (files.has_dense_layer or not known):
        lack = "ends in a Dense layer" if known else f"pools by `{named}`"
        raise FatalError(
            f"the model {files.model} {lack}, which flowrt does not run; "
            "choose another model, or set `pooling` to do without"
        )
    return known or "mean"
