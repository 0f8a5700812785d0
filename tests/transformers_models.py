"""Small random models of transformers' dense classes, saved as they are published."""

import torch
import transformers
from tokenizers.processors import TemplateProcessing

from tnl.data.tokenizer import load_tokenizer

SHAPE = {
    "vocab_size": 512, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4,
    "num_key_value_heads": 2, "max_position_embeddings": 256,
}  # fmt: skip
LLAMA3_ROPE = {
    "rope_type": "llama3", "rope_theta": 500.0, "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}  # fmt: skip
CLASSES = {
    "llama": {"rope_parameters": LLAMA3_ROPE, "tie_word_embeddings": True},
    "mistral": {"sliding_window": 20, "head_dim": 16},
    "qwen2": {"sliding_window": 20, "use_sliding_window": False, "tie_word_embeddings": True},
    "qwen3": {"head_dim": 16},
}


def save_transformer(folder, kind, tokenizer="bytes", **settings):
    """Saves a model with every weight moved from its initial value, so that a mistake shows, and returns it."""
    tokenizer = load_tokenizer(tokenizer)
    ids = {"bos_token_id": tokenizer.bos_token_id, "eos_token_id": tokenizer.eos_token_id}
    config = transformers.AutoConfig.for_model(kind, **SHAPE | CLASSES[kind] | ids | settings)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    with torch.no_grad():
        for weight in model.parameters():
            weight += 0.1 * torch.randn_like(weight)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return model


def save_tokenizer_with_bos(folder):
    """Saves the byte tokenizer with a BOS token that it puts before every text, as Llama 3's does. Returns the path."""
    tokenizer = load_tokenizer("bytes")
    tokenizer.add_special_tokens({"bos_token": "<s>"})
    special = [("<s>", tokenizer.bos_token_id)]
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing(single="<s> $A", special_tokens=special)
    tokenizer.save_pretrained(folder)
    return str(folder)
