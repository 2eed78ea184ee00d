"""A model's files, from a local folder or from the Hugging Face hub."""

import contextlib
import fcntl
import importlib.util
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypeVar

import numpy as np
import xxhash

from flowrt import FatalError, extras
from flowrt.document import Vector

if TYPE_CHECKING:
    from tokenizers import Tokenizer

DEFAULT_TEXT_MODEL = "Xenova/all-MiniLM-L6-v2"

Precision = Literal["int8", "fp32"]
Pooling = Literal["mean", "cls", "last"]
Input = TypeVar("Input")
# A loaded model: one vector for each input, as the rows of an array.
Embed = Callable[[Sequence[Input]], Vector]
Role = Literal["text", "reranker", "image", "text_tower"]

# The names that hub models give their ONNX files. One with two towers has a file for each.
_ONNX_STEMS = {"image": "vision_model", "text_tower": "text_model"}
_ONNX_ENDINGS = {"int8": ("_quantized", "_quint8_avx2", ""), "fp32": ("",)}
# Raise it when an export gives other vectors, so that no cached file is taken for a new one.
_EXPORT_VERSION = 2
# Read when ONNX Runtime is imported. Its own switch comes too late: a report is queued by then.
_NO_TELEMETRY = {"ORT_DISABLE_TELEMETRY": "1"}

# ONNX exports leave out the window that these models were trained with.
_TRAINED_WINDOWS = {
    "all-MiniLM-L6-v2": 256,
    "all-MiniLM-L12-v2": 128,
    "all-mpnet-base-v2": 384,
    "paraphrase-multilingual-MiniLM-L12-v2": 128,
}
_FLAG = "pooling_mode_"
_POOLINGS = {"cls_token": "cls", "mean_tokens": "mean", "lasttoken": "last"}
# These hold only an ONNX export of the sentence-transformers model of the same name.
_ORIGINALS = {f"Xenova/{name}": f"sentence-transformers/{name}" for name in _TRAINED_WINDOWS}


class ModelFiles:
    """A hub model is downloaded once. After that it opens with no network and no hub client."""

    def __init__(self, model: str | Path) -> None:
        self.model = _name_or_folder(model)
        self.name = Path(model).name

    def find(self, *names: str) -> Path | None:
        """The first of these files that the model has."""
        for name in names:
            if path := self._file(name):
                return path
        return None

    def require(self, *names: str) -> Path:
        if path := self.find(*names):
            return path
        raise FatalError(f"the model {self.model} has no {' or '.join(names)}")

    def config(self, name: str) -> dict[str, Any]:
        path = self.find(name)
        return dict(json.loads(path.read_bytes())) if path else {}

    def tokenizer(self) -> "Tokenizer":
        """It neither pads nor cuts."""
        from tokenizers import Tokenizer

        tokenizer = Tokenizer.from_file(str(self.require("tokenizer.json")))
        tokenizer.no_padding()
        tokenizer.no_truncation()
        return tokenizer

    def window(self) -> int:
        """The most tokens, special ones included, that the model reads at once."""
        if trained := self.config("sentence_bert_config.json").get("max_seq_length"):
            return int(trained)
        if self.name in _TRAINED_WINDOWS:
            return _TRAINED_WINDOWS[self.name]
        declared = self.config("tokenizer_config.json").get("model_max_length", 512)
        return int(min(declared, self.config("config.json").get("max_position_embeddings", 512)))

    def prompts(self) -> tuple[str, str]:
        """What the model expects before a query, and before a passage."""
        if "e5-" in self.name and "instruct" not in self.name:
            # These say so only on their model cards.
            return "query: ", "passage: "
        prompts = self.config("config_sentence_transformers.json").get("prompts") or {}
        return prompts.get("query", ""), prompts.get("passage") or prompts.get("document", "")

    def pooling(self) -> str:
        """How the model turns token vectors into one. Several ways are joined with `+`."""
        config = self.config("1_Pooling/config.json")
        if not config:
            return "cls" if self.name.startswith("bge-") else "mean"
        # Older files have one flag per way.
        flags = [name for name, is_on in config.items() if name.startswith(_FLAG) and is_on]
        ways = config.get("pooling_mode") or [flag.removeprefix(_FLAG) for flag in flags] or "mean"
        return "+".join(_POOLINGS.get(way, way) for way in ([ways] if type(ways) is str else ways))

    @property
    def has_dense_layer(self) -> bool:
        modules = self.find("modules.json")
        return modules is not None and ".Dense" in modules.read_text()

    @property
    def has_text_tower(self) -> bool:
        return {"text_config", "vision_config"} <= self.config("config.json").keys()

    def safetensors(self) -> Path:
        """The folder that PyTorch loads the model from."""
        files = ModelFiles(_ORIGINALS[str(self.model)]) if self.model in _ORIGINALS else self
        files.require("config.json")
        return files.require("model.safetensors").parent

    def own_onnx(self, precision: Precision, role: Role) -> Path | None:
        stem = _ONNX_STEMS[role] if role in _ONNX_STEMS and self.has_text_tower else "model"
        for ending in _ONNX_ENDINGS[precision]:
            for name in (f"onnx/{stem}{ending}.onnx", f"{stem}{ending}.onnx"):
                if path := self.find(name):
                    # A large model keeps its weights in a second file.
                    self.find(f"{name}_data")
                    return path
        return None

    def onnx(self, precision: Precision = "int8", role: Role = "text", size: int = 0) -> Path:
        """The model's own ONNX file, or else an export. `size` is the side of an image."""
        if own := self.own_onnx(precision, role):
            return own
        # A hub file's path holds its revision.
        config = self.require("config.json")
        source = model_identity(self.model) if isinstance(self.model, Path) else str(config)
        options = [role, precision, str(size)]
        key = repr([_EXPORT_VERSION, source, config.read_bytes(), options]).encode()
        folder = cache_folder() / "onnx" / xxhash.xxh3_128_hexdigest(key)
        if not folder.is_dir():
            folder.parent.mkdir(parents=True, exist_ok=True)
            # Replicas start together: one exports, and the others wait for it.
            with folder.with_suffix(".lock").open("w") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
                if not folder.is_dir():
                    self._export(folder, options)
        return folder / "model.onnx"

    def _export(self, folder: Path, options: list[str]) -> None:
        """In a process of its own, so that no worker keeps PyTorch in memory."""
        if not all(map(importlib.util.find_spec, ("onnx", "torch", "transformers"))):
            raise FatalError(
                f"the model {self.model} has no ONNX file, and making one {extras.needs('vision')}"
            )
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            draft = Path(scratch, "draft")
            draft.mkdir()
            for name in ("config.json", "model.safetensors"):
                Path(scratch, name).symlink_to(self.require(name).resolve())
            print(f"converting {self.name} to ONNX, once", file=sys.stderr, flush=True)
            program = [sys.executable, "-P", "-m", "flowrt_executors.onnx_export"]
            command = [*program, scratch, str(draft), *options]
            done = subprocess.run(
                command,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
                env=os.environ | _NO_TELEMETRY,
            )
            if done.returncode:
                lines = done.stderr.splitlines()
                cause = next(
                    (line for line in reversed(lines) if "Error: " in line),
                    f"the exporter ended with status {done.returncode}",
                )
                raise FatalError(f"cannot convert the model {self.model} to ONNX: {cause}")
            for path in draft.iterdir():
                with path.open("rb") as file:
                    os.fsync(file.fileno())
            draft.rename(folder)

    def _file(self, name: str) -> Path | None:
        if isinstance(self.model, Path):
            return self.model / name if (self.model / name).is_file() else None
        if name not in self._listing:
            return None
        # The hub client takes longer to import than the model to load, so its answers are kept.
        note = self._notes / xxhash.xxh3_64_hexdigest(name.encode())
        if not note.is_file() or not Path(note.read_text()).is_file():
            with _hub_errors(self.model):
                from huggingface_hub import hf_hub_download

                bar = _progress_bar(self.name)
                _remember(note, hf_hub_download(str(self.model), name, tqdm_class=bar))
        return Path(note.read_text())

    @property
    def _notes(self) -> Path:
        return cache_folder() / "hub" / str(self.model).replace("/", "--")

    @cached_property
    def _listing(self) -> list[str]:
        note = self._notes / "files"
        if not note.is_file():
            with _hub_errors(self.model):
                from huggingface_hub import is_offline_mode, list_repo_files, snapshot_download

                if is_offline_mode():
                    folder = Path(snapshot_download(str(self.model)))
                    return [path.relative_to(folder).as_posix() for path in folder.rglob("*")]
                _remember(note, "\n".join(list_repo_files(str(self.model))))
        return note.read_text().splitlines()


def open_session(weights: Path, threads: int, rounded: bool = False) -> Any:
    """An ONNX Runtime session on the CPU, whose idle threads leave their cores to other workers."""
    os.environ.update(_NO_TELEMETRY)
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 3
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    if rounded:
        # The tanh form of GELU is quicker, and its error is far below that of int8 weights.
        options.add_session_config_entry("optimization.enable_gelu_approximation", "1")
    return onnxruntime.InferenceSession(weights, options, ["CPUExecutionProvider"])


def unit(vectors: Vector) -> Vector:
    return np.asarray(vectors / np.linalg.norm(vectors, axis=-1, keepdims=True))


def _remember(note: Path, text: str) -> None:
    note.parent.mkdir(parents=True, exist_ok=True)
    draft = note.with_suffix(f".{os.getpid()}")
    draft.write_text(text)
    draft.replace(note)


@contextlib.contextmanager
def _hub_errors(model: str | Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        cause = (str(error).strip() or type(error).__name__).splitlines()[0]
        raise FatalError(
            f"cannot fetch the model {model}: {cause}\nCheck its name and the network, "
            "or give the path of a folder that holds it."
        ) from None


def _progress_bar(model: str) -> Any:
    from tqdm import tqdm

    def bar(**options: Any) -> Any:
        small = (options.get("total") or 0) < 1 << 20
        options.update(desc=f"downloading {model}", disable=small, file=sys.stderr, ncols=90)
        return tqdm(**options)

    return bar


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "flowrt"


def _name_or_folder(model: str | Path) -> str | Path:
    """A flow hands over a folder as an absolute path, which no hub name is."""
    return Path(model) if os.path.isabs(model) else model


def model_identity(model: str | Path) -> str:
    """A hub model is known by its name, and a folder by its weights, so that it may move."""
    if not isinstance(model := _name_or_folder(model), Path):
        return model
    digest = xxhash.xxh3_64()
    for path in sorted([*model.rglob("*.onnx"), *model.glob("*.safetensors")]):
        with path.open("rb") as file:
            file.seek(path.stat().st_size // 2)
            digest.update(file.read(1 << 20))
    return f"folder:{digest.hexdigest()}"
