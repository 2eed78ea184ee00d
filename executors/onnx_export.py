"""Turns a transformers model into an ONNX file. `ModelFiles.onnx` runs it as a program, once.

python -m flowrt_executors.onnx_export MODEL_FOLDER OUTPUT_FOLDER ROLE PRECISION SIZE
"""

import sys
from pathlib import Path

import torch
from onnxruntime.quantization import QuantType, quantize_dynamic

from flowrt_executors import networks


def export(folder: Path, target: Path, role: str, precision: str, size: int) -> None:
    network = networks.load(folder, role, size, attention="eager")
    # With a fixed shape, the position table is resized once instead of for every image.
    axes = {} if role == "image" else {0: "batch", 1: "tokens"}
    path = target / "model.onnx"
    with torch.no_grad():
        torch.onnx.export(
            network,
            tuple(network.samples.values()),
            str(path),
            input_names=list(network.samples),
            output_names=[network.output],
            dynamic_axes=dict.fromkeys(network.samples, axes),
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
