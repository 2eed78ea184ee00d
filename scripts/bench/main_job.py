"""Text to a hybrid index: flowrt beside fastembed + LanceDB and the bare encoder loop."""

import argparse
import json
import shutil
import statistics
import sys
import tempfile
from pathlib import Path

import harness
import numpy as np

from flowrt.store.catalog import Catalog
from flowrt_executors.models import DEFAULT_TEXT_MODEL, ModelFiles

PEERS = Path(__file__).parent / "peers"
FP32, INT8 = "onnx/model.onnx", "onnx/model_quantized.onnx"
CONFIGS = ("config.json", "tokenizer_config.json", "special_tokens_map.json")


def copy_model(folder):
    """The same files for the peers, with a tokenizer that does not cut at 128 tokens."""
    files = ModelFiles(DEFAULT_TEXT_MODEL)
    for name in (FP32, INT8, *CONFIGS):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        if not (folder / name).exists():
            shutil.copy(files.require(name), folder / name)
    tokenizer = files.tokenizer()
    tokenizer.save(str(folder / "tokenizer.json"))
    return tokenizer, files.window()


def write_input(data, path, count, tokenizer, window):
    """Distinct articles, each cut to one window, so that everybody encodes the same tokens."""
    texts = {}
    for article in harness.reuters(data):
        text = f"{article['title']}\n{article['text']}".strip()
        offsets = tokenizer.encode(text, add_special_tokens=False).offsets
        if len(offsets) > window - 2:
            text = text[: offsets[window - 2][0]].rsplit(maxsplit=1)[0]
        texts[text] = None
        if len(texts) == count:
            break
    rows = (json.dumps({"id": str(number), "text": text}) for number, text in enumerate(texts))
    path.write_text("\n".join(rows) + "\n")


def flowrt_output(workspace):
    with Catalog(workspace) as catalog:
        status = catalog.status()
        assert status["chunks"] == status["documents"], status
        probe = catalog.document(("default", "0")).chunks[0].embedding
    return {"count": status["documents"], "probe": probe}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with reuters/corpus.jsonl")
    parser.add_argument("--documents", type=int, default=5000)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    peer = harness.peer_python("fastembed", "fastembed", "lancedb")
    model = harness.CACHE / "minilm"
    tokenizer, window = copy_model(model)
    harness.isolate()

    with tempfile.TemporaryDirectory() as scratch:
        source, target = Path(scratch, "input.jsonl"), Path(scratch, "target")
        write_input(arguments.data, source, arguments.documents, tokenizer, window)
        lance = [peer, PEERS / "fastembed_lancedb.py", model]
        flow = harness.ROOT / "flows/index.yml"
        commands = {
            "flowrt": [*harness.FLOWRT, "index", flow, source, "-w", target],
            "bare int8 loop, no index": [sys.executable, PEERS / "bare_encoder.py", model, source],
            "fastembed + LanceDB, int8": [*lance, INT8, source, target],
            "fastembed + LanceDB, fp32": [*lance, FP32, source, target],
        }
        runs = {name: [] for name in commands}
        reference = None
        for _ in range(arguments.rounds):
            for name, command in commands.items():
                shutil.rmtree(target, ignore_errors=True)
                run = harness.measure(command)
                output = flowrt_output(target) if name == "flowrt" else json.loads(run.output)
                reference = output["probe"] if reference is None else reference
                assert output["count"] == arguments.documents, name
                assert np.dot(reference, output["probe"]) > 0.95, name
                runs[name].append(run)

    seconds = {name: statistics.median(run.seconds for run in runs[name]) for name in runs}
    harness.print_machine()
    harness.print_table(
        ["contestant", "docs/s", "flowrt's ratio", "peak PSS, MB"],
        [
            (
                name,
                f"{arguments.documents / seconds[name]:.1f}",
                f"{seconds[name] / seconds['flowrt']:.2f}",
                f"{max(run.megabytes for run in runs[name]):.0f}",
            )
            for name in runs
        ],
    )


if __name__ == "__main__":
    main()
