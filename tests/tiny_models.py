"""Transformers with random weights, small enough to export in a test."""

WORDS = ["[PAD]", "[UNK]", "[CLS]", "oil", "prices", "rose", "cat", "sleeps", "[SEP]"]
LAYERS = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}
TEXT = LAYERS | {"vocab_size": len(WORDS), "max_position_embeddings": 16}


def save(folder, class_name, **config):
    """Returns the PyTorch model, to compare with, and its tokenizer."""
    import torch
    import transformers
    from tokenizers import Tokenizer, models, pre_tokenizers, processors

    torch.manual_seed(0)
    cls = getattr(transformers, class_name)
    model = cls(cls.config_class(**config)).eval().requires_grad_(False)
    model.save_pretrained(folder)
    tokenizer = Tokenizer(models.WordLevel({word: n for n, word in enumerate(WORDS)}, "[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 8), ("[CLS]", 2))
    tokenizer.save(str(folder / "tokenizer.json"))
    return model, tokenizer
