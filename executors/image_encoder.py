"""Image embeddings on the CPU or a GPU, and text embeddings from a model that has both towers."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from annotated_types import Ge, Le

from flowrt import Context, Document, PermanentError, Query
from flowrt.document import Vector
from flowrt_executors import devices
from flowrt_executors.devices import Device
from flowrt_executors.models import Embed, ModelFiles, Precision, model_identity, open_session, unit

DEFAULT_IMAGE_MODEL = "facebook/dinov2-small"

# These were measured to find copies of a clip reliably from a smaller input than their own.
_SMALL_SIZES = {DEFAULT_IMAGE_MODEL: 112, "microsoft/resnet-18": 128, "microsoft/resnet-50": 128}
_OUTPUTS = ("embeds", "image_embeds", "text_embeds", "pooler_output", "last_hidden_state")


class ImageEncoder(devices.DeviceEncoder):
    """Gives each frame a unit vector, and drops its pixels.

    Args:
        model: A hub model, or a folder that holds one. With CLIP or its kin, text finds images.
        size: The side in pixels of what the model sees. By default the model's own, or a
            smaller one where that is known to do as well.
        precision: `int8` quantises a transformer's weights. Convolutions stay as they are. On a
            GPU it means half precision.
        device: `auto` indexes on a CUDA GPU if there is one, and encodes queries on the CPU.
    """

    reads_tags = False
    tuning = frozenset({"precision", "device"})

    def __init__(
        self,
        model: str | Path = DEFAULT_IMAGE_MODEL,
        size: Annotated[int, Ge(16), Le(2048)] | None = None,
        precision: Precision = "int8",
        device: Device = "auto",
    ) -> None:
        self.device = device
        self.files, self.size, self.precision = ModelFiles(model), size, precision

    @classmethod
    def identity(cls, arguments: Mapping[str, Any]) -> dict[str, Any]:
        model = arguments["model"]
        size = arguments["size"] or _SMALL_SIZES.get(model)
        return {"model": model_identity(model)} | ({"size": size} if size else {})

    def open(self, context: Context) -> None:
        files = self.files
        config = files.config("preprocessor_config.json")
        self.side = self.size or _SMALL_SIZES.get(str(files.model)) or _trained_size(files)

        def on_cpu() -> _Tower:
            tower = _Tower(files.onnx(self.precision, "image", self.side), context.threads)
            # A model's own ONNX file may take one size only.
            if isinstance(fixed := tower.session.get_inputs()[0].shape[-1], int):
                self.side = fixed
            return tower

        def on_card(card: str) -> Embed[np.ndarray]:
            from flowrt_executors.gpu import GpuImageModel

            model = GpuImageModel(files, card, self.precision)
            tower = on_cpu() if files.own_onnx(self.precision, "image") else None
            ramp = np.linspace(-1, 1, 3 * self.side**2, dtype=np.float32)
            model.check(ramp.reshape(3, self.side, self.side), tower)
            return model

        self.images = devices.on_gpu(self.device, context, on_card) or on_cpu()
        deviation = np.array(config.get("image_std", 0.5), np.float32).reshape(-1, 1, 1)
        self.shift = np.array(config.get("image_mean", 0.5), np.float32).reshape(-1, 1, 1) * 255
        self.scale = 1 / (255 * deviation)
        self.texts = _TextTower(files, self.precision) if files.has_text_tower else None

    def accepts(self, doc: Document) -> bool:
        return doc.blob is not None or bool(self.texts and doc.has_text)

    def process_batch(self, docs: list[Document]) -> None:
        # A caption's vector would lie nearer to any text query than every frame's does.
        self._on_frames([doc for doc in docs if doc.blob is not None], queries=False)

    def search(self, docs: list[Document]) -> None:
        for doc in docs:
            is_text = doc.blob is None and doc.embedding is None and doc.has_text
            if is_text and not self.texts and Query.of(doc).retrieval != "keyword":
                doc.fail(
                    PermanentError(
                        f"{self.files.name} reads only images. Search with a file, search "
                        "captions with `retrieval: keyword`, or index with a model such as CLIP."
                    )
                )
        self._on_frames(docs, queries=True)

    def _on_frames(self, docs: list[Document], queries: bool) -> None:
        for doc in docs:
            if doc.blob is not None and doc.embedding is None and not _is_frame(doc.blob):
                cause = "`blob` must be uint8 RGB pixels; put FrameSegmenter ahead of this pod"
                doc.fail(PermanentError(cause))
        good = [doc for doc in docs if not doc.outcome]
        (super().search if queries else super().process_batch)(good)
        for doc in good:
            if _is_frame(doc.blob):
                doc.blob = None

    def encode(self, docs: Sequence[Document], queries: bool) -> list[Vector]:
        frames = [self._pixels(doc.blob) for doc in docs if isinstance(doc.blob, np.ndarray)]
        vectors = iter(unit(self.images(frames)) if frames else ())
        return [
            self.texts.embed(doc.text) if self.texts and doc.blob is None else next(vectors)
            for doc in docs
        ]

    def _pixels(self, frame: np.ndarray) -> np.ndarray:
        from PIL import Image

        square = Image.fromarray(frame).resize((self.side, self.side), Image.Resampling.BICUBIC)
        return np.asarray((np.asarray(square).transpose(2, 0, 1) - self.shift) * self.scale)


class _Tower:
    def __init__(self, weights: Path, threads: int, name: str = "pixel_values") -> None:
        self.name = name
        self.session = open_session(weights, threads)
        names = [each.name for each in self.session.get_outputs()]
        self.output = next((name for name in _OUTPUTS if name in names), names[0])
        self.masked = any(each.name == "attention_mask" for each in self.session.get_inputs())

    def __call__(self, inputs: Sequence[np.ndarray]) -> Vector:
        # One input per run: int8 scales its activations over the whole batch, which would make a
        # vector depend on its batch mates.
        vectors = []
        for each in inputs:
            mask = {"attention_mask": np.ones_like(each[None])} if self.masked else {}
            states = self.session.run([self.output], {self.name: each[None], **mask})[0][0]
            if states.ndim > 1:
                # A transformer's first token stands for the image; a feature map is averaged.
                states = states[0] if states.ndim == 2 else states.mean(axis=(1, 2))
            vectors.append(states)
        return np.array(vectors)


class _TextTower:
    def __init__(self, files: ModelFiles, precision: Precision) -> None:
        config = files.config("config.json")
        is_siglip = config["model_type"].startswith("siglip")
        window = config["text_config"].get("max_position_embeddings", 64 if is_siglip else 77)
        self.tokenizer = files.tokenizer()
        self.tokenizer.enable_truncation(window)
        if is_siglip:
            # It reads its vector from the last position, and was trained on padded text.
            pad = files.config("tokenizer_config.json").get("pad_token", "</s>")
            self.tokenizer.enable_padding(length=window, pad_id=self.tokenizer.token_to_id(pad))
        self.weights = files.onnx(precision, "text_tower")
        self.tower: _Tower | None = None

    def embed(self, text: str) -> Vector:
        # Indexing never needs it in memory.
        self.tower = self.tower or _Tower(self.weights, threads=1, name="input_ids")
        ids = np.array(self.tokenizer.encode(text).ids, np.int64)
        return unit(self.tower([ids])[0])


def _is_frame(blob: object) -> bool:
    if not isinstance(blob, np.ndarray):
        return False
    return blob.dtype == np.uint8 and blob.shape[2:] == (3,) and blob.size > 0


def _trained_size(files: ModelFiles) -> int:
    config = files.config("preprocessor_config.json")
    size = (config.get("do_center_crop", True) and config.get("crop_size")) or config.get("size")
    return int(next(iter(size.values())) if isinstance(size, dict) else size or 224)
