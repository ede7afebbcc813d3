"""Saves models and their reference logits with transformers. Arguments: OUT_FOLDER REAL_MODEL.

Each OUT_FOLDER/NAME/reference.safetensors holds token `ids`, some context `lengths`, the float32
`logits` that follow each, and the `rounded` ones that transformers itself gets in bfloat16.
"""

import sys
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from transformers import LlamaConfig, LlamaForCausalLM

LENGTHS = [1, 2, 32, 33, 61, 300, 1100, 4200]


def llama3_rope(factor: float) -> dict[str, Any]:
    return {
        "rope_type": "llama3",
        "rope_theta": 500_000.0,
        "factor": factor,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 8192,
    }


def random_model(sizes: tuple[int, int, int, int, int], **settings: Any) -> Any:
    vocabulary, width, feed_forward, heads, key_value_heads = sizes
    config = LlamaConfig(
        vocab_size=vocabulary,
        hidden_size=width,
        intermediate_size=feed_forward,
        num_attention_heads=heads,
        num_key_value_heads=key_value_heads,
        num_hidden_layers=2,
        max_position_embeddings=131_072,
        # Large enough for attention to be selective, so that a wrong position shows.
        initializer_range=1.5 / width**0.5,
        **settings,
    )
    with torch.device("cuda"):
        model = LlamaForCausalLM(config)
    for name, weight in model.named_parameters():
        if "norm" in name:
            weight.uniform_(0.5, 1.5)
    return model


def save_reference(model: Any, folder: Path) -> None:
    ids = torch.randint(model.config.vocab_size, (1, max(LENGTHS)), device="cuda")
    lengths = torch.tensor(LENGTHS, device="cuda")
    tensors = {"ids": ids[0].int(), "lengths": lengths.int()}
    for name, dtype in [("logits", torch.float32), ("rounded", torch.bfloat16)]:
        for weight in model.parameters():  # not the RoPE frequencies, which stay in float32
            weight.data = weight.data.to(dtype)
        tensors[name] = model(ids, logits_to_keep=lengths - 1).logits[0].float()
    folder.mkdir(exist_ok=True)
    save_file(tensors, folder / "reference.safetensors")


def save_random(folder: Path, model: Any, dtype: torch.dtype) -> None:
    for weight in model.parameters():
        weight.data = weight.data.to(dtype)
    model.save_pretrained(folder, max_shard_size="1GB")
    save_reference(model, folder)


def main(out: Path, real: str) -> None:
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    torch.backends.cuda.enable_cudnn_sdp(False)  # it takes seconds to start
    save_reference(LlamaForCausalLM.from_pretrained(real).cuda(), out / "real")
    small = random_model(
        (128_256, 2048, 8192, 32, 8), rope_parameters=llama3_rope(32.0), tie_word_embeddings=True
    )
    save_random(out / "llama-1b", small, torch.bfloat16)
    large = random_model((16_032, 4096, 14_336, 32, 8), rope_parameters=llama3_rope(8.0))
    save_random(out / "llama-8b", large, torch.float16)
    linear = {"rope_type": "linear", "rope_theta": 10_000.0, "factor": 2.0}
    odd = random_model((1001, 80, 200, 5, 1), head_dim=128, rope_parameters=linear)
    save_random(out / "odd", odd, torch.float32)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
