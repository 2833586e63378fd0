"""Qwen3 and Llama from transformers, with their norm, rotary embedding and MLP fused."""

import importlib
from typing import Any

import torch
import transformers

import add2


def fuse_model_code(name: str) -> None:
    code: Any = importlib.import_module(
        f"transformers.models.{name.lower()}.modeling_{name.lower()}"
    )
    code.apply_rotary_pos_emb = add2.fuse(code.apply_rotary_pos_emb)
    for layer in (getattr(code, f"{name}RMSNorm"), getattr(code, f"{name}MLP")):
        layer.forward = add2.fuse(layer.forward)


if __name__ == "__main__":
    device = "cuda" if torch.cuda.is_available() else "cpu"
    sizes = {
        "hidden_size": 256,
        "intermediate_size": 512,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
    }
    for name in ("Qwen3", "Llama"):
        config = transformers.AutoConfig.for_model(
            name.lower(), vocab_size=1000, num_hidden_layers=2, **sizes
        )
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).to(
            device
        )
        tokens = torch.randint(1000, (2, 64), device=device)
        with torch.no_grad():
            expected = model(tokens).logits
            fuse_model_code(name)
            with add2.enabled(device):
                assert torch.equal(model(tokens).logits, expected)
        print(f"{name}: equal logits")
