"""A transformers model as a function from tensors to one tensor, to export or to run on a GPU."""

from pathlib import Path
from typing import Any

import torch
import transformers


class Network(torch.nn.Module):  # type: ignore[misc]
    """`samples` are example arguments by name, and `output` names the result."""

    def __init__(self, model: Any, method: str, samples: dict[str, Any], output: str) -> None:
        super().__init__()
        self.model, self.method, self.samples, self.output = model, method, samples, output
        self.eval().requires_grad_(False)

    def forward(self, *tensors: Any) -> Any:
        result = getattr(self.model, self.method)(**dict(zip(self.samples, tensors)))
        return result.pooler_output.flatten(1) if self.output == "embeds" else result[self.output]


def load(folder: Path, role: str, size: int = 0, attention: str | None = None) -> Network:
    """`size` is the side of an image. With no `attention`, the quickest that the model has."""
    is_reranker = role == "reranker"
    kind = (
        transformers.AutoModelForSequenceClassification if is_reranker else transformers.AutoModel
    )
    transformers.logging.disable_progress_bar()
    # Safetensors and built-in architectures only: nothing in a model's files is ever executed.
    model = kind.from_pretrained(
        folder,
        dtype=torch.float32,
        attn_implementation=attention,
        use_safetensors=True,
        trust_remote_code=False,
    )
    if role in ("text", "reranker"):
        output = "logits" if is_reranker else "last_hidden_state"
        return Network(model, "forward", _tokens(model), output)
    if role == "text_tower":
        return Network(model, "get_text_features", {"input_ids": torch.full((2, 7), 5)}, "embeds")
    pixels = {"pixel_values": torch.zeros(1, 3, size, size)}
    if hasattr(model, "get_image_features"):
        return Network(model, "get_image_features", pixels, "embeds")
    if model.config.model_type == "dinov2":
        # Only the first token is used, so the last feed-forward step skips the others.
        last = [part for name, part in model.named_modules() if name.endswith(".mlp")][-1]
        last.register_forward_pre_hook(lambda _, inputs: inputs[0][:, :1])
    # A plain ViT's pooler is missing from most checkpoints, so it would be random.
    pooled = model.config.model_type not in ("vit", "deit")
    return Network(model, "forward", pixels, "embeds" if pooled else "last_hidden_state")


def _tokens(model: Any) -> dict[str, Any]:
    ids = torch.full((2, 7), 5)
    # With nothing masked, the library would trace a shortcut that ignores the mask.
    mask = torch.ones_like(ids)
    mask[1, -2:] = 0
    inputs = {"input_ids": ids, "attention_mask": mask}
    if getattr(model.config, "type_vocab_size", 0) > 1:
        inputs["token_type_ids"] = torch.zeros_like(ids)
    return inputs
