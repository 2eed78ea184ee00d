"""Whether an encoder runs on the CPU or on a GPU, and how its pod is sized for that."""

import importlib.util
import os
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Literal, TypeVar

from flowrt import Context, Encoder, FatalError, extras
from flowrt.executor import Sizing

Device = Literal["auto", "cpu", "cuda"]
Loaded = TypeVar("Loaded")

# While one worker's batch is on the card, the others prepare theirs. Each costs a CUDA context.
WORKERS_PER_CARD = 4
_CORES_PER_WORKER = 3
GPU_BATCH_SIZE = 512
_CUDA_BUILD = "lib/libtorch_cuda.so"


def local_cards() -> int:
    """The GPUs that PyTorch is likely to find. Importing it to ask would take seconds."""
    torch = importlib.util.find_spec("torch")
    if not (torch and torch.origin and Path(torch.origin).parent.joinpath(_CUDA_BUILD).exists()):
        return 0
    # WSL has one device file for all cards.
    present = len([*Path("/dev").glob("nvidia[0-9]*"), *Path("/dev").glob("dxg")])
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is None:
        return present
    return min(present, len([name for name in visible.split(",") if name not in ("", "-1")]))


def _wants_gpu(device: Device, read_only: bool, count: int) -> bool:
    # A query is encoded on the CPU long before CUDA could have started.
    return device == "cuda" or (device == "auto" and not read_only and count > 0)


class DeviceEncoder(Encoder):
    """An encoder that takes `device`."""

    @classmethod
    def sizing(
        cls, arguments: Mapping[str, Any], cores: int, read_only: bool, cards: int | None = None
    ) -> Sizing:
        count = local_cards() if cards is None else cards
        if not _wants_gpu(arguments.get("device", "auto"), read_only, count):
            return super().sizing(arguments, cores, read_only)
        count = max(1, count)
        replicas = min(max(cores // _CORES_PER_WORKER, count), WORKERS_PER_CARD * count)
        return Sizing(replicas, GPU_BATCH_SIZE)


def on_gpu(device: Device, context: Context, load: Callable[[str], Loaded]) -> Loaded | None:
    """What `load` makes for this worker's card, or None if the worker is to use the CPU."""
    if not _wants_gpu(device, context.read_only, local_cards()):
        return None
    try:
        return load(_card(context.replica))
    except FatalError as error:
        if device == "cuda":
            raise FatalError(f"`device` is `cuda`, but {error}") from error
        if not context.replica:
            print(f"running on the CPU, because {error}", file=sys.stderr, flush=True)
        return None


def _card(replica: int) -> str:
    if not all(map(importlib.util.find_spec, ("torch", "transformers"))):
        raise FatalError(f"a GPU {extras.needs('gpu')}")
    import torch

    if not torch.version.cuda:
        raise FatalError(f"PyTorch {torch.__version__} is a build without CUDA")
    if not torch.cuda.is_available():
        raise FatalError("CUDA finds no GPU; check `nvidia-smi` and CUDA_VISIBLE_DEVICES")
    return f"cuda:{replica % torch.cuda.device_count()}"
