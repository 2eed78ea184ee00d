"""Turns a transformers model into an ONNX file. `ModelFiles.onnx` runs it as a program, once.

python -m flowrt_executors.onnx_export MODEL_FOLDER OUTPUT_FOLDER ROLE PRECISION SIZE
"""

import sys
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from onnxruntime.quantization import QuantType, quantize_dynamic


class Graph(NamedTuple):
    """What to trace: the model's method, sample arguments, and the name of the result."""

    model: Any
    method: str
    inputs: dict[str, Any]
    output: str


def _load(kind: Any, folder: Path) -> Any:
    # Safetensors and built-in architectures only: nothing in a model's files is ever executed.
    return kind.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", trust_remote_code=False
    ).eval()


def _tokens(model: Any) -> dict[str, Any]:
    ids = torch.full((2, 7), 5)
    # With nothing masked, the library would trace a shortcut that ignores the mask.
    mask = torch.ones_like(ids)
    mask[1, -2:] = 0
    inputs = {"input_ids": ids, "attention_mask": mask}
    if getattr(model.config, "type_vocab_size", 0) > 1:
        inputs["token_type_ids"] = torch.zeros_like(ids)
    return inputs


def _graph(folder: Path, role: str, size: int) -> Graph:
    if role == "reranker":
        model = _load(transformers.AutoModelForSequenceClassification, folder)
        return Graph(model, "forward", _tokens(model), "logits")
    model = _load(transformers.AutoModel, folder)
    if role == "text":
        return Graph(model, "forward", _tokens(model), "last_hidden_state")
    if role == "text_tower":
        return Graph(model, "get_text_features", {"input_ids": torch.full((2, 7), 5)}, "embeds")
    pixels: dict[str, Any] = {"pixel_values": torch.zeros(1, 3, size, size)}
    if hasattr(model, "get_image_features"):
        return Graph(model, "get_image_features", pixels, "embeds")
    # A plain ViT's pooler is missing from most checkpoints, so it would be random.
    pooled = model.config.model_type not in ("vit", "deit")
    return Graph(model, "forward", pixels, "embeds" if pooled else "last_hidden_state")


class _Traced(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, graph: Graph) -> None:
        super().__init__()
        self.model, self.graph = graph.model, graph

    def forward(self, *tensors: Any) -> Any:
        result = getattr(self.model, self.graph.method)(**dict(zip(self.graph.inputs, tensors)))
        if self.graph.output == "embeds":
            return result.pooler_output.flatten(1)
        return result[self.graph.output]


def export(folder: Path, target: Path, role: str, precision: str, size: int) -> None:
    graph = _graph(folder, role, size)
    # With a fixed shape, the position table is resized once instead of for every image.
    axes = {} if role == "image" else {0: "batch", 1: "tokens"}
    path = target / "model.onnx"
    with torch.no_grad():
        torch.onnx.export(
            _Traced(graph).eval(),
            tuple(graph.inputs.values()),
            str(path),
            input_names=list(graph.inputs),
            output_names=[graph.output],
            dynamic_axes=dict.fromkeys(graph.inputs, axes),
            opset_version=20,
            # Tracing takes seconds, where the newer exporter takes a minute.
            dynamo=False,
        )
    if precision == "int8":
        # Convolutions are slower in int8. Seven-bit weights cannot overflow on CPUs without VNNI.
        quantize_dynamic(
            path,
            path,
            op_types_to_quantize=["MatMul", "Gather"],
            per_channel=True,
            reduce_range=True,
            weight_type=QuantType.QInt8,
        )


if __name__ == "__main__":
    source, destination, wanted_role, wanted_precision, side = sys.argv[1:]
    export(Path(source), Path(destination), wanted_role, wanted_precision, int(side))
