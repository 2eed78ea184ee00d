"""Models on a GPU: half precision, and batches of like length under a budget."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar, Generic

import numpy as np
import torch

from flowrt import FatalError
from flowrt.document import Vector
from flowrt_executors import networks
from flowrt_executors.models import Embed, Input, ModelFiles, Pooling, Precision, Role, unit

# Rounding to int8 leaves about 0.99 between two vectors of one input.
_LEAST_AGREEMENT = 0.97


class _GpuModel(ABC, Generic[Input]):
    role: ClassVar[Role]
    # The most that one batch holds, padding included. It is halved whenever the card is full.
    budget: int

    def __init__(self, files: ModelFiles, card: str, precision: Precision) -> None:
        self.files, self.card = files, card
        # cuDNN's attention builds a plan for each new shape, and nearly every batch has one.
        torch.backends.cuda.enable_cudnn_sdp(False)
        self._load(torch.float32 if precision == "fp32" else torch.float16)

    def _load(self, dtype: Any) -> None:
        folder, self.dtype = self.files.safetensors(), dtype
        try:
            self.network = networks.load(folder, self.role).to(self.card, dtype)
        except Exception as error:
            raise FatalError(f"PyTorch cannot load {self.files.model}: {_cause(error)}") from error

    @abstractmethod
    def size(self, item: Input) -> int:
        """What an item counts against the budget."""

    @abstractmethod
    def run(self, batch: Sequence[Input]) -> Any:
        """The vectors of a batch whose first item is its largest."""

    def __call__(self, items: Sequence[Input]) -> Vector:
        order = sorted(range(len(items)), key=lambda at: -self.size(items[at]))
        try:
            with torch.inference_mode():
                # The card works on one batch while the next is being padded.
                parts = [self.run(batch) for batch in self.batches([items[at] for at in order])]
                vectors: Vector = torch.cat(parts).float().cpu().numpy()
        except torch.OutOfMemoryError:
            if self.budget <= self.size(items[order[0]]):
                raise
            self.budget //= 2
        except torch.AcceleratorError as error:
            # Every later call in this process would fail too, so the worker must be replaced.
            raise SystemExit(f"CUDA failed: {_cause(error)}") from error
        else:
            if self.dtype == torch.float32 or np.isfinite(vectors).all():
                return vectors[np.argsort(order)]
            # Some models, such as T5's kin, overflow in half precision.
            self._load(torch.float32)
        return self(items)

    def batches(self, largest_first: Sequence[Input]) -> Iterator[Sequence[Input]]:
        start = 0
        while start < len(largest_first):
            end = start + max(1, self.budget // max(1, self.size(largest_first[start])))
            yield largest_first[start:end]
            start = end

    def check(self, sample: Input, on_cpu: Embed[Input] | None) -> None:
        """`on_cpu` is the model's own ONNX file, which queries use. It may hold other weights."""
        name = self.files.model
        try:
            ours = unit(self([sample])[0])
        except (Exception, SystemExit) as error:
            raise FatalError(f"{name} does not run on {self.card}: {_cause(error)}") from error
        theirs = unit(on_cpu([sample])[0]) if on_cpu else ours
        if ours.shape != theirs.shape or not ours @ theirs >= _LEAST_AGREEMENT:
            raise FatalError(
                f"the ONNX file and the safetensors of {name} disagree; "
                "if rounding is to blame, `precision: fp32` helps"
            )


def _cause(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0]


class GpuTextModel(_GpuModel[list[int]]):
    role = "text"
    budget = 1 << 15

    def __init__(self, files: ModelFiles, card: str, precision: Precision, pooling: Pooling):
        super().__init__(files, card, precision)
        self.pooling = pooling
        # RoBERTa's kin count positions by the tokens that are not this one.
        self.pad = getattr(self.network.model.config, "pad_token_id", None) or 0

    def size(self, item: list[int]) -> int:
        return len(item)

    def run(self, batch: Sequence[list[int]]) -> Any:
        padded = np.full((len(batch), len(batch[0])), self.pad, np.int64)
        for row, tokens in zip(padded, batch):
            row[: len(tokens)] = tokens
        ids = torch.from_numpy(padded).to(self.card)
        lengths = torch.tensor([len(tokens) for tokens in batch], device=self.card)
        mask = torch.arange(ids.shape[1], device=self.card) < lengths[:, None]
        states = self.network(ids, mask.long())
        if self.pooling == "mean":
            return (states * mask[..., None]).sum(1, dtype=torch.float32) / lengths[:, None]
        rows = torch.arange(len(batch), device=self.card)
        return states[rows, lengths - 1] if self.pooling == "last" else states[:, 0].clone()


class GpuImageModel(_GpuModel[np.ndarray]):
    role = "image"
    budget = 64 * 3 * 224 * 224

    def size(self, item: np.ndarray) -> int:
        return item.size

    def run(self, batch: Sequence[np.ndarray]) -> Any:
        states = self.network(torch.from_numpy(np.stack(batch)).to(self.card).to(self.dtype))
        return states[:, 0].clone() if states.ndim == 3 else states
