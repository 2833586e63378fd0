"""A Qwen3 from transformers, fused by one line."""

import torch
import transformers

import add2

device = "cuda" if torch.cuda.is_available() else "cpu"
config = transformers.Qwen3Config(
    vocab_size=1000,
    num_hidden_layers=4,
    hidden_size=256,
    intermediate_size=512,
    num_attention_heads=4,
    num_key_value_heads=2,
)
model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).to(device)
tokens = torch.randint(1000, (2, 64), device=device)

with torch.no_grad():
    expected = model(tokens).logits

    model = add2.fuse(model)

    print(model.explain(tokens))
    assert torch.equal(model(tokens).logits, expected)
    print("equal logits")
